// A marked sequence is a mark, two separators, and then a mark and a rule for each member. It becomes a rule for each
// set of members that may have been written. Those rules only refer to others, so they have no masks to compile.
#include "any_order.h"

#include <vector>

#include "grammar_builder.h"
#include "rouse-grammar/src/bridge.rs.h"

namespace rouse {
namespace {

using xgrammar::GrammarBuilder;
using Type = GrammarBuilder::GrammarExprType;

// Only a hand-written grammar could have more. It keeps its marks, and is refused for them.
constexpr size_t MAX_COUNTED = 8;

// Of a rule that is a single sequence.
std::vector<int32_t> elements(GrammarBuilder& builder, int32_t rule) {
  auto body = builder.GetGrammarExpr(builder.GetRule(rule).body_expr_id);
  if (body.type != Type::kChoices || body.size() != 1) return {};
  auto sequence = builder.GetGrammarExpr(body[0]);
  if (sequence.type != Type::kSequence) return {};
  return {sequence.begin(), sequence.end()};
}

bool is_mark(GrammarBuilder& builder, int32_t element, Mark mark) {
  auto reference = builder.GetGrammarExpr(element);
  if (reference.type != Type::kRuleRef) return false;
  auto inner = elements(builder, reference[0]);
  if (inner.size() != 1) return false;
  auto tokens = builder.GetGrammarExpr(inner[0]);
  return tokens.type == Type::kToken && tokens.size() == 1 && tokens[0] == static_cast<int32_t>(mark);
}

struct Member {
  // With the separator that comes before the first member, and before a later one.
  int32_t as_first, as_later;
  // Its place in a set, or 0 if it may be repeated.
  unsigned bit;
};

void expand(GrammarBuilder& builder, int32_t rule, const std::vector<int32_t>& marked) {
  auto joined = [&](int32_t separator, int32_t member) {
    auto body = builder.AddChoices({builder.AddSequence({separator, member})});
    return builder.AddRuleRef(builder.AddRuleWithHint("member", body));
  };
  std::vector<Member> members;
  unsigned sets = 1, required = 0;
  for (size_t index = 3; index + 1 < marked.size(); index += 2) {
    const unsigned bit = is_mark(builder, marked[index], Mark::Repeatable) ? 0 : sets;
    if (is_mark(builder, marked[index], Mark::Required)) required |= bit;
    if ((sets += bit) > 1u << MAX_COUNTED) return;
    const int32_t as_first = joined(marked[1], marked[index + 1]);
    members.push_back({as_first, joined(marked[2], marked[index + 1]), bit});
  }

  std::vector<int32_t> after(sets);
  for (auto& rest : after) rest = builder.AddEmptyRuleWithHint("rest");
  auto body = [&](unsigned written, bool is_first) {
    std::vector<int32_t> choices;
    if ((written & required) == required) choices.push_back(builder.AddEmptyStr());
    for (const Member& member : members) {
      if (written & member.bit) continue;
      const int32_t rest = builder.AddRuleRef(after[written | member.bit]);
      choices.push_back(builder.AddSequence({is_first ? member.as_first : member.as_later, rest}));
    }
    return builder.AddChoices(choices);
  };
  for (unsigned written = 0; written < sets; ++written) builder.UpdateRuleBody(after[written], body(written, false));
  builder.UpdateRuleBody(rule, body(0, true));
}

}  // namespace

xgrammar::Grammar expand_any_order(const xgrammar::Grammar& grammar) {
  GrammarBuilder builder(grammar);
  for (int32_t rule = 0; rule < grammar->NumRules(); ++rule) {
    auto marked = elements(builder, rule);
    if (marked.size() >= 3 && is_mark(builder, marked[0], Mark::AnyOrder)) expand(builder, rule, marked);
  }
  return builder.Get(grammar->GetRootRuleId());
}

}  // namespace rouse
