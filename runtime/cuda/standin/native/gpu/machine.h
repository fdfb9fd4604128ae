// The state of the emulator on one host thread. It runs one block at a time, and of that block one warp at a time,
// until the warp reaches a barrier or ends.
#pragma once

#include "fiber.h"
#include "gpu.h"

#pragma GCC visibility push(hidden)
namespace standin {

constexpr unsigned LANES = 32;
constexpr unsigned MAX_THREADS = 1024;
constexpr unsigned MAX_WARPS = MAX_THREADS / LANES;
// The build refuses a kernel whose frame exceeds half of it. The odd part spreads the stacks' tops over cache sets.
constexpr size_t STACK_BYTES = (128 << 10) + 448;
// Mappings begin and end on multiples of this, so an answer for one byte holds for its whole line.
constexpr size_t LINE_BYTES = 256;
constexpr size_t CACHED_LINES = 1024;

// The last access of one kind to a piece of shared memory.
struct Visit {
    uint32_t time = 0;
    uint32_t by = 0;
};

struct Cell {
    Visit write, read;
};

struct SharedArray {
    uint64_t block = 0;  // The serial number of the block that last used it.
    size_t size = 0;
    unsigned shift = 4;  // A cell covers 2^shift bytes: as many as the narrowest access so far.
    std::vector<Cell> cells;
};

struct AsyncCopy {
    void* shared;
    const void* global;  // Null for a fill with zeros.
    unsigned group;
};

struct Thread {
    Fiber fiber;
    char* stack = nullptr;  // Null unless the thread has started and not ended.
    unsigned id;
    unsigned committed_groups;
    std::vector<AsyncCopy> copies;
};

struct Warp {
    unsigned live;   // The lanes that have not ended.
    uint32_t epoch;  // When its lanes last synchronised.
};

struct Machine;

// What the lanes of a warp wait for together.
struct Collective {
    const char* name;
    void (*perform)(Machine&);  // Null for the block's barrier.
    bool needs_every_lane;
};

// What a lane brings to a collective.
struct Operands {
    Floats c;
    Words a;
    unsigned b[2];
    Bits value;
    unsigned source;
};

struct Machine {
    Thread* current;
    unsigned warp;     // The running one.
    unsigned pending;  // Its lanes that have yet to reach the next collective.
    bool runs_lanes_downward;
    const Collective* collective;
    int collective_line;

    const Launch* launch;
    Conditions conditions;
    Fault fault;
    Fiber host;

    uint64_t blocks_started;
    bool runs_blocks_downward;
    uint64_t block_serial = 0;
    unsigned block_index[3];
    unsigned thread_count, warp_count;
    unsigned warps_started, first_warp;
    bool runs_warps_downward;
    int barrier_line;  // Zero until a warp waits there.
    uint32_t clock, block_epoch;

    uintptr_t shared_base;
    size_t shared_span;
    size_t shared_bytes_used;
    std::vector<SharedArray> shared;

    char* stacks;
    unsigned stacks_used;
    std::vector<char*> spare_stacks;

    uint64_t granted_version = 0;
    uintptr_t granted[2][CACHED_LINES];  // Lines of global memory known to be readable, and writable.

    Operands operands[LANES];
    Words results[LANES];
    const void* load_code;  // Where the kernel called `ldmatrix`.
    Warp warps[MAX_WARPS];
    Thread threads[MAX_THREADS];
};

// Read on every memory access of a kernel, hence the fastest model.
extern __thread Machine* machine __attribute__((tls_model("initial-exec")));

// Ends the launch. `code` is an address in the kernel, or null. The fibers are dropped without unwinding.
[[noreturn, gnu::cold, gnu::format(printf, 3, 4)]] void fail(FaultKind kind, const void* code, const char* format, ...);

// Returns once every live lane has arrived and the collective has been performed.
void arrive(Machine& m, const Collective& collective, int line);

enum class Access { READ, WRITE, WARP_READ, COPY_START, COPY_END };

void check_global(Machine& m, uintptr_t address, size_t size, bool is_write, const void* code);
void check_shared(Machine& m, uintptr_t address, size_t size, Access access, const void* code);
void check_alignment(const void* address, size_t bytes, const char* what, const void* code);

}  // namespace standin
#pragma GCC visibility pop
