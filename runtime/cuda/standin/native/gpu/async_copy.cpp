// `cp.async`, at its least helpful: the destination is garbage from the start, and the data lands only when the thread
// that asked for it waits.
#include <cstring>

#include "machine.h"

namespace standin {

constexpr size_t COPY_BYTES = 16;

void start_copy(void* shared, const void* global, bool is_valid) {
    Machine& m = *machine;
    const void* code = __builtin_return_address(0);
    check_alignment(shared, COPY_BYTES, "destination of cp.async", code);
    check_alignment(global, COPY_BYTES, "source of cp.async", code);
    if (is_valid) check_global(m, reinterpret_cast<uintptr_t>(global), COPY_BYTES, false, code);
    check_shared(m, reinterpret_cast<uintptr_t>(shared), COPY_BYTES, Access::COPY_START, code);
    memset(shared, 0xff, COPY_BYTES);
    m.current->copies.push_back({shared, is_valid ? global : nullptr, m.current->committed_groups});
}

// An empty group counts too.
void commit_copies() { ++machine->current->committed_groups; }

// Copies that were never committed belong to no group, and no wait completes them.
void wait_for_copies(unsigned pending) {
    Machine& m = *machine;
    std::vector<AsyncCopy>& copies = m.current->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group + pending < m.current->committed_groups; ++copy) {
        check_shared(m, reinterpret_cast<uintptr_t>(copy->shared), COPY_BYTES, Access::COPY_END, nullptr);
        if (copy->global) {
            memcpy(copy->shared, copy->global, COPY_BYTES);
        } else {
            memset(copy->shared, 0, COPY_BYTES);
        }
    }
    copies.erase(copies.begin(), copy);
}

}  // namespace standin
