// Writes out the marked sequences that `any_order` in any_order.rs makes.
#pragma once
#include <xgrammar/xgrammar.h>

namespace rouse {

xgrammar::Grammar expand_any_order(const xgrammar::Grammar& grammar);

}  // namespace rouse
