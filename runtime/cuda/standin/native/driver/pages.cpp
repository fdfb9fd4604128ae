#include "pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

namespace standin::pages {
namespace {

// Large ranges are private mappings of one file of this size. Small ones are filled, as a mapping each would soon
// exhaust the kernel's count of them.
constexpr size_t POISON_BYTES = 8 << 20;
constexpr size_t MIN_LAZY_BYTES = 256 << 10;
// Freed reservations stay out of use for a while, so that a stale pointer faults and does not find a new owner.
constexpr size_t QUARANTINED = 32;

const size_t PAGE = sysconf(_SC_PAGESIZE);

uintptr_t round_down(uintptr_t value, size_t unit) { return value & ~(unit - 1); }
uintptr_t round_up(uintptr_t value, size_t unit) { return round_down(value + unit - 1, unit); }
void* at(uintptr_t address) { return reinterpret_cast<void*>(address); }

void expect(bool has_worked) {
    if (!has_worked) perror("stand-in: cannot map memory"), abort();
}

void* map_nothing(uintptr_t start, size_t size, int flags) {
    return mmap(at(start), size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

int make_poison_file() {
    const int file = memfd_create("stand-in poison", MFD_CLOEXEC);
    expect(file >= 0 && ftruncate(file, POISON_BYTES) == 0);
    void* bytes = mmap(nullptr, POISON_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    expect(bytes != MAP_FAILED);
    memset(bytes, 0xff, POISON_BYTES);
    munmap(bytes, POISON_BYTES);
    return file;
}

// A reservation ends in a page of nobody's, so that an overrun does not land in the next one.
size_t with_gap(size_t size) { return round_up(size, PAGE) + PAGE; }

void fill(uintptr_t start, uintptr_t end) {
    const uintptr_t first = round_down(start, PAGE);
    expect(mprotect(at(first), round_up(end, PAGE) - first, PROT_READ | PROT_WRITE) == 0);
    memset(at(start), 0xff, end - start);
}

}  // namespace

uintptr_t reserve(size_t size, size_t alignment) {
    alignment = std::max(alignment, PAGE);
    if ((size | alignment) >> 56) return 0;
    const size_t kept = with_gap(size), mapped = kept + alignment;
    void* range = map_nothing(0, mapped, 0);
    if (range == MAP_FAILED) return 0;
    const uintptr_t first = reinterpret_cast<uintptr_t>(range), start = round_up(first, alignment);
    if (start > first) munmap(range, start - first);
    munmap(at(start + kept), first + mapped - (start + kept));
    return start;
}

void unreserve(uintptr_t start, size_t size) {
    static std::mutex lock;
    static std::pair<uintptr_t, size_t> quarantine[QUARANTINED];
    static size_t count;
    expect(map_nothing(start, with_gap(size), MAP_FIXED) != MAP_FAILED);
    const std::lock_guard guard(lock);
    auto& oldest = quarantine[count++ % QUARANTINED];
    if (oldest.first) munmap(at(oldest.first), oldest.second);
    oldest = {start, with_gap(size)};
}

void commit(uintptr_t start, size_t size) {
    if (size < MIN_LAZY_BYTES) return fill(start, start + size);
    static const int poison = make_poison_file();
    // A page at either end may be shared with a neighbouring mapping.
    const uintptr_t first = round_up(start, PAGE), last = round_down(start + size, PAGE);
    fill(start, first);
    fill(last, start + size);
    for (uintptr_t piece = first; piece < last; piece += POISON_BYTES) {
        expect(mmap(at(piece), std::min(POISON_BYTES, last - piece), PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, poison, 0) != MAP_FAILED);
    }
}

void decommit(uintptr_t start, size_t size) {
    const uintptr_t first = round_up(start, PAGE), last = round_down(start + size, PAGE);
    if (first < last) expect(map_nothing(first, last - first, MAP_FIXED) != MAP_FAILED);
}

bool exist(uintptr_t start, size_t size) {
    const uintptr_t first = round_down(start, PAGE);
    return msync(at(first), start + size - first, MS_ASYNC) == 0;
}

}  // namespace standin::pages
