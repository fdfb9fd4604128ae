// The C++ half of the bridge: XGrammar's calls, in types that cxx can pass.
#pragma once
#include <xgrammar/xgrammar.h>

#include <memory>

#include "allowance.h"
#include "compiler.h"
#include "rust/cxx.h"

namespace rouse {

using xgrammar::CompiledGrammar;
using xgrammar::GrammarMatcher;

void begin_allowance(int64_t nanoseconds, int64_t bytes);

void check(rust::Str structural_tag);

std::unique_ptr<Compiler> new_compiler(rust::Slice<const uint8_t> bytes, rust::Slice<const size_t> lengths,
                                       rust::Slice<const uint32_t> end_tokens, size_t cache_bytes);
std::unique_ptr<CompiledGrammar> compile(const Compiler& compiler, rust::Str structural_tag);
size_t memory_bytes(const CompiledGrammar& grammar);

std::unique_ptr<GrammarMatcher> new_matcher(const CompiledGrammar& grammar);
bool accept(GrammarMatcher& matcher, uint32_t token);
void roll_back(GrammarMatcher& matcher, size_t tokens);
void fill_mask(GrammarMatcher& matcher, rust::Slice<uint32_t> mask);

}  // namespace rouse
