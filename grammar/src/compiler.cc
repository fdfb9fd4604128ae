#include "compiler.h"

#include "allowance.h"
#include "cpp/grammar_compiler.cc"

namespace rouse {
namespace {

using namespace xgrammar;
using SortedTokens = std::vector<std::pair<int32_t, std::string>>;

// Tokens that run past a fixed text are tried one by one for each mask. Beyond this many, a parser sorts them first.
constexpr ptrdiff_t MAX_UNCERTAIN = 4096;
// A dialect has one or two such sets, but a hand-written grammar may bring its own.
constexpr size_t MAX_KNOWN_SETS = 64;

// The mask of a state from which only one text can follow: the tokens within that text are allowed, and those that
// run past it are uncertain.
std::optional<AdaptiveTokenMask> fixed_text_mask(const CompactFSMWithStartEnd& rule, int state,
                                                 const TokenizerInfo& vocabulary) {
  const SortedTokens& all = vocabulary.GetSortedDecodedVocab();
  auto first = all.begin(), last = all.end();
  std::vector<int32_t> accepted, uncertain;
  size_t length = 0;
  for (; first != last && (length == 0 || !rule.IsEndState(state)); ++length) {
    const auto& edges = rule.GetFsm().GetEdges(state);
    if (edges.size() != 1 || !edges[0].IsCharRange() || edges[0].min != edges[0].max) break;
    auto next_byte = [&](const auto& token) { return static_cast<uint8_t>(token.second[length]); };
    first = std::partition_point(first, last, [&](const auto& token) { return next_byte(token) < edges[0].min; });
    last = std::partition_point(first, last, [&](const auto& token) { return next_byte(token) == edges[0].min; });
    for (; first != last && first->second.size() == length + 1; ++first) accepted.push_back(first - all.begin());
    state = edges[0].target;
  }
  if (length == 0 || last - first > MAX_UNCERTAIN) return std::nullopt;
  for (; first != last; ++first) uncertain.push_back(first - all.begin());
  return AdaptiveTokenMask(vocabulary.GetVocabSize(), all, accepted, uncertain);
}

}  // namespace

// By their places in the sorted vocabulary, those that have none of `texts` after their first byte.
DynamicBitset Compiler::tokens_without(const std::vector<std::string>& texts) const {
  {
    std::lock_guard<std::mutex> guard(lock);
    if (auto known = known_without.find(texts); known != known_without.end()) return known->second;
  }
  const SortedTokens& all = vocabulary.GetSortedDecodedVocab();
  DynamicBitset found(all.size());
  for (size_t index = 0; index < all.size(); ++index) {
    auto is_inside = [&](const std::string& text) {
      checkpoint();
      return all[index].second.find(text, 1) != std::string::npos;
    };
    found.Set(index, std::none_of(texts.begin(), texts.end(), is_inside));
  }
  std::lock_guard<std::mutex> guard(lock);
  if (known_without.size() == MAX_KNOWN_SETS) known_without.clear();
  return known_without.emplace(texts, found).first->second;
}

CompiledGrammar Compiler::compile(const Grammar& written) const {
  auto compiled = std::make_shared<CompiledGrammar::Impl>();
  compiled->tokenizer_info = vocabulary;
  Grammar& grammar = compiled->grammar = GrammarOptimizer::Apply(written);
  CheckTokenIdsInVocab(grammar, vocabulary.GetVocabSize());
  std::optional<RuleLevelCache> cache = rules;
  try {
    GrammarFSMHasher().Apply(&grammar);
  } catch (const std::runtime_error&) {
    // It cannot hash a pattern that repeats more than 128 times.
    cache.reset();
  }

  std::unordered_map<int32_t, DynamicBitset> free_of_triggers;
  for (int32_t id = 0; id < grammar->NumRules(); ++id) {
    const int32_t body = grammar->GetRule(id).body_expr_id;
    if (grammar->GetGrammarExpr(body).type == Grammar::Impl::GrammarExprType::kTagDispatch) {
      auto dispatch = grammar->GetTagDispatch(body);
      for (const auto& tag : dispatch.tag_rule_pairs) dispatch.excludes.push_back(tag.first);
      free_of_triggers[id] = tokens_without(dispatch.excludes);
    }

    const auto& rule = grammar->per_rule_fsms[id]->GetFsm();
    std::unordered_set<int> states;
    rule.GetReachableStates(&states);
    for (int state : states) {
      if (!rule.IsScanableState(state)) continue;
      const ParserState place(id, body, state, ParserState::kNoPrevInputPos, 0);
      auto mask = fixed_text_mask(rule, state, vocabulary);
      if (!mask) {
        GrammarMatcherForTokenMaskCache parser(grammar, place, free_of_triggers, vocabulary, cache);
        mask = parser.GetAdaptiveTokenMask(id == grammar->GetRootRuleId());
      }
      compiled->adaptive_token_mask_cache.emplace(place, std::move(*mask));
    }
  }
  return CompiledGrammar(compiled);
}

}  // namespace rouse
