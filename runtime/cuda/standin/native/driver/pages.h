// The host pages behind device memory. A device address is the host address of its bytes, and only the pages that were
// written cost the host anything.
#pragma once

#include <cstddef>
#include <cstdint>

namespace standin::pages {

// Zero if the host has no such range.
uintptr_t reserve(size_t size, size_t alignment);
void unreserve(uintptr_t start, size_t size);
// Makes the range usable, with every byte 0xFF: NaN in each floating-point format, and -1 as an index.
void commit(uintptr_t start, size_t size);
void decommit(uintptr_t start, size_t size);
// Whether the process has mapped all of the range.
bool exist(uintptr_t start, size_t size);

}  // namespace standin::pages
