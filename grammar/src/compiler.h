// Computes a mask for each state of a grammar.
//
// XGrammar's own compiler starts a parser for every state, which takes time in proportion to the whole grammar, and
// its cache of whole grammars does not outlast an exception from an allocation. This one uses its parser and its cache
// of single rules, but only for the few states that are not inside a fixed text, such as a tool's name or a key.
#pragma once
#include <xgrammar/xgrammar.h>

#include <map>
#include <mutex>

#include "grammar_functor.h"
#include "support/dynamic_bitset.h"

namespace rouse {

class Compiler {
 public:
  Compiler(xgrammar::TokenizerInfo vocabulary, size_t cache_bytes) : vocabulary(vocabulary), rules(cache_bytes) {}

  // All on the caller's thread, where its allowance holds.
  xgrammar::CompiledGrammar compile(const xgrammar::Grammar& grammar) const;

 private:
  xgrammar::DynamicBitset tokens_without(const std::vector<std::string>& texts) const;

  const xgrammar::TokenizerInfo vocabulary;
  const xgrammar::RuleLevelCache rules;
  mutable std::mutex lock;
  mutable std::map<std::vector<std::string>, xgrammar::DynamicBitset> known_without;
};

}  // namespace rouse
