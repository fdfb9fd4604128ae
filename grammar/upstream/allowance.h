// Stops XGrammar's work on this thread once it has taken too much time or memory.
//
// XGrammar cannot be cancelled, but all its long work either allocates or runs its Earley parser. Both pass a
// checkpoint here, which throws once the allowance is spent and from then on, so the stack unwinds and frees it all.
#pragma once
#include <cstdint>

namespace rouse {

// `nanoseconds` are of this thread's processor time, and `bytes` are beyond what it has now. `on_spent` is told what
// `end_allowance` will return, before anything unwinds.
void begin_allowance(int64_t nanoseconds, int64_t bytes, void (*on_spent)(uint8_t));
// Returns 0, or 1 if the time ran out, or 2 if the memory did.
uint8_t end_allowance();
void checkpoint();

}  // namespace rouse
