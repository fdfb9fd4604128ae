// The kernels are compiled with sanitizers but linked without their libraries. These are the functions that the
// instrumented code calls: ThreadSanitizer's before every access, UndefinedBehaviorSanitizer's when a check fails.
#include "library.h"
#include "machine.h"

namespace standin {

static bool is_granted(const Machine& m, uintptr_t address, size_t size, bool is_write) {
    const uintptr_t line = address / LINE_BYTES;
    return m.granted[is_write][line % CACHED_LINES] == line && address % LINE_BYTES + size <= LINE_BYTES;
}

void check_global(Machine& m, uintptr_t address, size_t size, bool is_write, const void* code) {
    if (is_granted(m, address, size, is_write)) return;
    if (!m.conditions.memory->allows(address, size, is_write)) {
        fail(FaultKind::ILLEGAL_ADDRESS, code, "%s of %zu bytes at 0x%zx, outside accessible device memory",
             is_write ? "write" : "read", size, address);
    }
    m.granted[is_write][address / LINE_BYTES % CACHED_LINES] = address / LINE_BYTES;
}

void check_alignment(const void* address, size_t bytes, const char* what, const void* code) {
    if (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) {
        fail(FaultKind::MISALIGNED_ADDRESS, code, "misaligned %s: %p is no multiple of %zu", what, address, bytes);
    }
}

namespace {

[[gnu::noinline]] void check_uncached(Machine& m, uintptr_t address, size_t size, bool is_write, const void* code) {
    if (is_write || !KernelLibrary::get().holds(address)) check_global(m, address, size, is_write, code);
}

[[gnu::always_inline]] inline void check(uintptr_t address, size_t size, bool is_write, const void* code) {
    Machine& m = *machine;
    if (is_granted(m, address, size, is_write)) return;
    if (address - reinterpret_cast<uintptr_t>(m.current->stack) < STACK_BYTES) return;
    if (address - m.shared_base < m.shared_span) {
        return check_shared(m, address, size, is_write ? Access::WRITE : Access::READ, code);
    }
    check_uncached(m, address, size, is_write, code);
}

// How every report of undefined behaviour begins.
struct Place {
    const char* file;
    unsigned line, column;
};

struct TypeMismatch {
    Place place;
    const void* type;
    unsigned char alignment_log2;
};

[[noreturn]] void undefined(const Place& place, const char* what) {
    fail(FaultKind::LAUNCH_FAILED, nullptr, "%s at %s:%u", what, place.file, place.line);
}

}  // namespace

#define CALLER __builtin_return_address(0)
#define SIZED_HOOKS(size)                                                                           \
    void __tsan_read##size(uintptr_t address) { check(address, size, false, CALLER); }              \
    void __tsan_write##size(uintptr_t address) { check(address, size, true, CALLER); }              \
    void __tsan_unaligned_read##size(uintptr_t address) { check(address, size, false, CALLER); }    \
    void __tsan_unaligned_write##size(uintptr_t address) { check(address, size, true, CALLER); }

extern "C" {

SIZED_HOOKS(1)
SIZED_HOOKS(2)
SIZED_HOOKS(4)
SIZED_HOOKS(8)
SIZED_HOOKS(16)
void __tsan_read_range(uintptr_t address, size_t size) { check(address, size, false, CALLER); }
void __tsan_write_range(uintptr_t address, size_t size) { check(address, size, true, CALLER); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

// Alignment is checked by the source's types. The hooks above come too late for that: they see a vector after the
// optimiser has taken it apart.
void __ubsan_handle_type_mismatch_v1_abort(const TypeMismatch* data, uintptr_t address) {
    fail(FaultKind::MISALIGNED_ADDRESS, nullptr, "misaligned access at %s:%u: 0x%zx is no multiple of %u",
         data->place.file, data->place.line, address, 1u << data->alignment_log2);
}

void __ubsan_handle_out_of_bounds_abort(const Place* place, uintptr_t index) {
    fail(FaultKind::ILLEGAL_ADDRESS, nullptr, "index %d is outside its array at %s:%u", static_cast<int>(index),
         place->file, place->line);
}

void __ubsan_handle_add_overflow_abort(const Place* place) { undefined(*place, "signed overflow"); }
void __ubsan_handle_sub_overflow_abort(const Place* place) { undefined(*place, "signed overflow"); }
void __ubsan_handle_mul_overflow_abort(const Place* place) { undefined(*place, "signed overflow"); }
void __ubsan_handle_negate_overflow_abort(const Place* place) { undefined(*place, "signed overflow"); }
void __ubsan_handle_divrem_overflow_abort(const Place* place) { undefined(*place, "division by zero, or overflow"); }
void __ubsan_handle_shift_out_of_bounds_abort(const Place* place) { undefined(*place, "shift out of range"); }

}  // extern "C"

}  // namespace standin
