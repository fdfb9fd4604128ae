// Runs the threads of a grid. Whichever thread stops picks its successor and switches to it directly, and one that ends
// hands its stack to the next, so a kernel that never synchronises runs without any switch.
#include <sys/mman.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "library.h"
#include "machine.h"

namespace standin {

__thread Machine* machine;

namespace {

constexpr Collective BARRIER{"__syncthreads", nullptr, false};

unsigned random_bits(Machine& m) {
    m.conditions.seed = m.conditions.seed * 6364136223846793005 + 1442695040888963407;
    return m.conditions.seed >> 40;
}

// Orders all earlier accesses before all later ones, and draws a new order for the warps.
void start_phase(Machine& m) {
    m.block_epoch = ++m.clock;
    for (unsigned warp = 0; warp < m.warp_count; ++warp) m.warps[warp].epoch = m.clock;
    const unsigned bits = random_bits(m);
    m.runs_warps_downward = bits & 1;
    m.runs_lanes_downward = bits & 2;
    m.first_warp = (bits >> 2) % m.warp_count;
    m.warps_started = 0;
    m.barrier_line = 0;
}

bool start_block(Machine& m) {
    const unsigned* grid = m.launch->grid;
    const uint64_t count = uint64_t{grid[0]} * grid[1] * grid[2];
    if (m.blocks_started == count) return false;
    const uint64_t index = m.runs_blocks_downward ? count - 1 - m.blocks_started : m.blocks_started;
    m.block_index[0] = index % grid[0];
    m.block_index[1] = index / grid[0] % grid[1];
    m.block_index[2] = index / grid[0] / grid[1];
    ++m.blocks_started;
    ++m.block_serial;
    m.shared_bytes_used = 0;
    m.clock = 0;
    for (unsigned warp = 0; warp < m.warp_count; ++warp) {
        m.warps[warp].live = ~0u >> (LANES - std::min(LANES, m.thread_count - warp * LANES));
    }
    return true;
}

// Called when no lane of the running warp can go on. False once the grid has ended.
bool refill(Machine& m) {
    if (const Collective* collective = m.collective) {
        const unsigned live = m.warps[m.warp].live;
        m.collective = nullptr;
        if (collective->needs_every_lane && live != ~0u) {
            fail(FaultKind::LAUNCH_FAILED, nullptr, "%s at line %d needs all 32 lanes, but only 0x%08x reach it",
                 collective->name, m.collective_line, live);
        }
        if (collective->perform) {
            collective->perform(m);
            m.pending = live;
            return true;
        }
        if (m.barrier_line && m.barrier_line != m.collective_line) {
            fail(FaultKind::LAUNCH_FAILED, nullptr, "divergent barrier: waits at line %d, and another warp at line %d",
                 m.collective_line, m.barrier_line);
        }
        m.barrier_line = m.collective_line;
    }
    while (!m.pending) {
        if (m.warps_started == m.warp_count) {
            if (!m.barrier_line && !start_block(m)) return false;
            start_phase(m);
        }
        const unsigned step = m.runs_warps_downward ? m.warp_count - m.warps_started : m.warps_started;
        m.warp = (m.first_warp + step) % m.warp_count;
        m.pending = m.warps[m.warp].live;
        ++m.warps_started;
    }
    return true;
}

inline Thread* next_thread(Machine& m) {
    if (!m.pending && !refill(m)) return nullptr;
    const unsigned lane = m.runs_lanes_downward ? 31 - __builtin_clz(m.pending) : __builtin_ctz(m.pending);
    m.pending ^= 1u << lane;
    return &m.threads[m.warp * LANES + lane];
}

void run_threads();

void give_stack(Machine& m, Thread& thread) {
    if (m.spare_stacks.empty()) m.spare_stacks.push_back(m.stacks + m.stacks_used++ * STACK_BYTES);
    thread.stack = m.spare_stacks.back();
    m.spare_stacks.pop_back();
    thread.fiber.prepare(thread.stack, STACK_BYTES, run_threads);
}

inline void resume(Machine& m, Fiber& from, Thread& thread) {
    if (!thread.stack) give_stack(m, thread);
    m.current = &thread;
    from.switch_to(thread.fiber);
}

void run_threads() {
    Machine& m = *machine;
    for (;;) {
        Thread& thread = *m.current;
        thread.copies.clear();
        thread.committed_groups = 0;
        m.launch->kernel->run();
        // As on the hardware, a thread that has ended holds up no barrier.
        m.warps[m.warp].live ^= 1u << thread.id % LANES;
        char* stack = thread.stack;
        thread.stack = nullptr;
        Thread* next = next_thread(m);
        if (!next) thread.fiber.switch_to(m.host);
        if (next->stack) {
            m.spare_stacks.push_back(stack);
            resume(m, thread.fiber, *next);
        }
        next->stack = stack;
        m.current = next;
    }
}

struct OwnedMachine : Machine {
    OwnedMachine() : Machine() {
        void* memory = mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
        if (memory == MAP_FAILED) perror("stand-in: no room for stacks"), abort();
        // Huge pages would make all of it resident, though only the top of each stack is touched.
        madvise(memory, MAX_THREADS * STACK_BYTES, MADV_NOHUGEPAGE);
        stacks = static_cast<char*>(memory);
        for (unsigned id = 0; id < MAX_THREADS; ++id) threads[id].id = id;
        const KernelLibrary& library = KernelLibrary::get();
        shared.resize(library.arrays.size());
        shared_base = library.shared_base();
        // No gap follows the last array, so device memory may lie there.
        shared_span = shared.size() * SHARED_SPACING;
    }
    ~OwnedMachine() { munmap(stacks, MAX_THREADS * STACK_BYTES); }
};

}  // namespace

void arrive(Machine& m, const Collective& collective, int line) {
    if (m.collective && (m.collective != &collective || m.collective_line != line)) {
        fail(FaultKind::LAUNCH_FAILED, nullptr, "divergent warp: reaches %s at line %d, and another lane %s at line %d",
             collective.name, line, m.collective->name, m.collective_line);
    }
    m.collective = &collective;
    m.collective_line = line;
    Thread& thread = *m.current;
    Thread& next = *next_thread(m);
    if (&next != &thread) resume(m, thread.fiber, next);
}

void sync_block(int line) { arrive(*machine, BARRIER, line); }

void fail(FaultKind kind, const void* code, const char* format, ...) {
    Machine& m = *machine;
    char text[2048];
    snprintf(text, sizeof text, "kernel %s, block (%u, %u, %u), thread %u: ", m.launch->kernel->name, m.block_index[0],
             m.block_index[1], m.block_index[2], m.current->id);
    m.fault.message = text;
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    m.fault.message += text;
    if (code) {
        const KernelLibrary& library = KernelLibrary::get();
        snprintf(text, sizeof text, " (for the line: addr2line -ie %s 0x%zx)", library.path.c_str(),
                 reinterpret_cast<uintptr_t>(code) - 1 - library.image);
        m.fault.message += text;
    }
    m.fault.kind = kind;
    for (Thread& thread : m.threads) thread.stack = nullptr;
    m.current->fiber.switch_to(m.host);
    abort();
}

Fault run_grid(const Launch& launch, const Conditions& conditions) {
    static thread_local const auto owned = std::make_unique<OwnedMachine>();
    Machine& m = *(machine = owned.get());
    m.launch = &launch;
    m.conditions = conditions;
    m.fault = {};
    if (m.granted_version != conditions.memory->version) {
        m.granted_version = conditions.memory->version;
        memset(m.granted, 0xff, sizeof m.granted);
    }
    m.thread_count = launch.block[0] * launch.block[1] * launch.block[2];
    m.warps_started = m.warp_count = (m.thread_count + LANES - 1) / LANES;
    m.runs_blocks_downward = random_bits(m) & 1;
    m.blocks_started = m.pending = m.barrier_line = m.stacks_used = 0;
    m.collective = nullptr;
    m.spare_stacks.clear();
    resume(m, m.host, *next_thread(m));
    return m.fault;
}

Bits argument(unsigned position) { return machine->launch->arguments[position]; }
unsigned block_index(int axis) { return machine->block_index[axis]; }
unsigned block_size(int axis) { return machine->launch->block[axis]; }
unsigned grid_size(int axis) { return machine->launch->grid[axis]; }

unsigned thread_index(int axis) {
    const unsigned id = machine->current->id, *size = machine->launch->block;
    if (axis == 0) return id < size[0] ? id : id % size[0];
    return axis == 1 ? id / size[0] % size[1] : id / size[0] / size[1];
}

}  // namespace standin
