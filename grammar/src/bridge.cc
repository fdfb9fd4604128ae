#include "bridge.h"

#include "any_order.h"
#include "rouse-grammar/src/bridge.rs.h"

namespace rouse {

void begin_allowance(int64_t nanoseconds, int64_t bytes) { begin_allowance(nanoseconds, bytes, on_spent); }

static xgrammar::Grammar parse(rust::Str structural_tag) {
  auto outcome = xgrammar::Grammar::FromStructuralTag(std::string(structural_tag));
  if (auto* error = std::get_if<xgrammar::StructuralTagError>(&outcome)) {
    std::visit([](const auto& cause) { throw cause; }, *error);
  }
  return std::get<xgrammar::Grammar>(outcome);
}

void check(rust::Str structural_tag) { parse(structural_tag); }

std::unique_ptr<Compiler> new_compiler(rust::Slice<const uint8_t> bytes, rust::Slice<const size_t> lengths,
                                       rust::Slice<const uint32_t> end_tokens, size_t cache_bytes) {
  std::vector<std::string> tokens;
  tokens.reserve(lengths.size());
  auto* next = reinterpret_cast<const char*>(bytes.data());
  for (size_t length : lengths) {
    tokens.emplace_back(next, length);
    next += length;
  }
  xgrammar::TokenizerInfo tokenizer(tokens, xgrammar::VocabType::RAW, static_cast<int>(tokens.size()),
                                    std::vector<int32_t>(end_tokens.begin(), end_tokens.end()));
  return std::make_unique<Compiler>(tokenizer, cache_bytes);
}

std::unique_ptr<CompiledGrammar> compile(const Compiler& compiler, rust::Str structural_tag) {
  return std::make_unique<CompiledGrammar>(compiler.compile(expand_any_order(parse(structural_tag))));
}

size_t memory_bytes(const CompiledGrammar& grammar) { return grammar.MemorySizeBytes(); }

std::unique_ptr<GrammarMatcher> new_matcher(const CompiledGrammar& grammar) {
  return std::make_unique<GrammarMatcher>(grammar);
}

bool accept(GrammarMatcher& matcher, uint32_t token) { return matcher.AcceptToken(static_cast<int32_t>(token)); }

void roll_back(GrammarMatcher& matcher, size_t tokens) { matcher.Rollback(static_cast<int>(tokens)); }

void fill_mask(GrammarMatcher& matcher, rust::Slice<uint32_t> mask) {
  int64_t words = static_cast<int64_t>(mask.size());
  DLTensor tensor{mask.data(), DLDevice{kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
  matcher.FillNextTokenBitmask(&tensor);
}

}  // namespace rouse
