#include "bridge.h"

namespace rouse {

void check(rust::Str structural_tag) {
  auto outcome = xgrammar::Grammar::FromStructuralTag(std::string(structural_tag));
  if (auto* error = std::get_if<xgrammar::StructuralTagError>(&outcome)) {
    std::visit([](const auto& cause) { throw cause; }, *error);
  }
}

std::unique_ptr<Compilers> new_compiler(rust::Slice<const uint8_t> bytes, rust::Slice<const size_t> lengths,
                                        rust::Slice<const uint32_t> end_tokens, int64_t cache_bytes) {
  std::vector<std::string> tokens;
  tokens.reserve(lengths.size());
  auto* next = reinterpret_cast<const char*>(bytes.data());
  for (size_t length : lengths) {
    tokens.emplace_back(next, length);
    next += length;
  }
  xgrammar::TokenizerInfo tokenizer(tokens, xgrammar::VocabType::RAW, static_cast<int>(tokens.size()),
                                    std::vector<int32_t>(end_tokens.begin(), end_tokens.end()));
  // One thread per compile: the caller decides how many run at once.
  return std::make_unique<Compilers>(
      Compilers{GrammarCompiler(tokenizer, 1, true, cache_bytes), GrammarCompiler(tokenizer, 1, false)});
}

std::unique_ptr<CompiledGrammar> compile(const Compilers& compilers, rust::Str structural_tag) {
  // A copy is another handle on the same compilers, whose caches have their own locks.
  Compilers handles = compilers;
  std::string json(structural_tag);
  try {
    return std::make_unique<CompiledGrammar>(handles.caching.CompileStructuralTag(json));
  } catch (const std::runtime_error&) {
    // The cache of rules cannot hash a pattern that repeats more than 128 times.
    return std::make_unique<CompiledGrammar>(handles.plain.CompileStructuralTag(json));
  }
}

std::unique_ptr<GrammarMatcher> new_matcher(const CompiledGrammar& grammar) {
  return std::make_unique<GrammarMatcher>(grammar);
}

bool accept(GrammarMatcher& matcher, uint32_t token) { return matcher.AcceptToken(static_cast<int32_t>(token)); }

void fill_mask(GrammarMatcher& matcher, rust::Slice<uint32_t> mask) {
  int64_t words = static_cast<int64_t>(mask.size());
  DLTensor tensor{mask.data(), DLDevice{kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
  matcher.FillNextTokenBitmask(&tensor);
}

}  // namespace rouse
