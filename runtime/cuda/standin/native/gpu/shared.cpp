// Bounds and races in shared memory. Two accesses to the same bytes, at least one a write, must come from one thread,
// or have a `__syncthreads` between them, or a `__syncwarp` if they come from one warp. A shuffle orders nothing.
#include <cstdio>
#include <cstring>

#include "library.h"
#include "machine.h"

namespace standin {
namespace {

constexpr size_t MAX_STATIC_SHARED_BYTES = 48 << 10;

// A `Visit` is by a thread, named by its id, or by one of these. The first two carry the id of a thread in the warp.
constexpr uint32_t SEVERAL_LANES = 1 << 10;
constexpr uint32_t WHOLE_WARP = 1 << 11;  // `ldmatrix`, which no lane leaves before all have read.
constexpr uint32_t SEVERAL_WARPS = 1 << 12;
constexpr uint32_t COPY_IN_FLIGHT = 1 << 13;

bool is_in_running_warp(const Machine& m, uint32_t by) {
    return by < SEVERAL_WARPS && by % MAX_THREADS / LANES == m.warp;
}

bool came_before(const Machine& m, Visit visit, uint32_t me) {
    if (visit.time < m.block_epoch || visit.by == me) return true;
    return is_in_running_warp(m, visit.by) && (visit.time < m.warps[m.warp].epoch || visit.by & WHOLE_WARP);
}

[[noreturn]] void report_race(size_t slot, size_t offset, bool is_write, Visit other, const char* did,
                              const void* code) {
    char who[96];
    const unsigned thread = other.by % MAX_THREADS;
    if (other.by & COPY_IN_FLIGHT) {
        snprintf(who, sizeof who, "thread %u has not waited for its cp.async to", thread);
    } else if (other.by & SEVERAL_WARPS) {
        snprintf(who, sizeof who, "no barrier since several warps %s", did);
    } else if (other.by & (SEVERAL_LANES | WHOLE_WARP)) {
        snprintf(who, sizeof who, "no barrier since warp %u %s", thread / LANES, did);
    } else {
        snprintf(who, sizeof who, "no barrier since thread %u %s", thread, did);
    }
    fail(FaultKind::LAUNCH_FAILED, code, "race: %s shared `%s` at byte %zu, but %s it", is_write ? "writes" : "reads",
         KernelLibrary::get().arrays[slot].name.c_str(), offset, who);
}

// Filling an array at a block's first access spares knowing which arrays belong to which kernel.
void begin_use(Machine& m, size_t slot, const void* code) {
    SharedArray& array = m.shared[slot];
    const size_t size = array.size = KernelLibrary::get().arrays[slot].size;
    m.shared_bytes_used += size;
    if (m.shared_bytes_used > MAX_STATIC_SHARED_BYTES) {
        fail(FaultKind::LAUNCH_FAILED, code, "uses %zu bytes of static shared memory; the limit is %zu",
             m.shared_bytes_used, MAX_STATIC_SHARED_BYTES);
    }
    array.block = m.block_serial;
    memset(reinterpret_cast<void*>(m.shared_base + slot * SHARED_SPACING), 0xff, size);
    array.cells.assign((size >> array.shift) + 1, Cell{});
}

void halve_cells(SharedArray& array) {
    array.cells.resize(array.cells.size() * 2);
    for (size_t index = array.cells.size(); index--;) array.cells[index] = array.cells[index / 2];
    --array.shift;
}

}  // namespace

void check_shared(Machine& m, uintptr_t address, size_t size, Access access, const void* code) {
    const size_t slot = (address - m.shared_base) / SHARED_SPACING, offset = (address - m.shared_base) % SHARED_SPACING;
    if (slot >= m.shared.size()) fail(FaultKind::ILLEGAL_ADDRESS, code, "0x%zx is not in shared memory", address);
    SharedArray& array = m.shared[slot];
    if (array.block != m.block_serial) begin_use(m, slot, code);
    if (offset + size > array.size) {
        fail(FaultKind::ILLEGAL_ADDRESS, code, "%zu bytes at 0x%zx are outside every shared array: byte %zu of `%s`, "
             "which has %zu", size, address, offset, KernelLibrary::get().arrays[slot].name.c_str(), array.size);
    }
    while ((offset | size) & ((1u << array.shift) - 1)) halve_cells(array);

    const uint32_t me = access == Access::WARP_READ ? WHOLE_WARP | m.warp * LANES : m.current->id;
    const uint32_t now = m.warps[m.warp].epoch;
    const bool is_write = access != Access::READ && access != Access::WARP_READ;
    for (size_t index = offset >> array.shift; index < (offset + size) >> array.shift; ++index) {
        Cell& cell = array.cells[index];
        if (access != Access::COPY_END && !came_before(m, cell.write, me)) {
            report_race(slot, offset, is_write, cell.write, "wrote", code);
        }
        const bool follows_reads = came_before(m, cell.read, me);
        if (is_write) {
            if (!follows_reads) report_race(slot, offset, is_write, cell.read, "read", code);
            // No barrier completes a copy, so its time lies in the far future.
            cell.write = access == Access::COPY_START ? Visit{UINT32_MAX, COPY_IN_FLIGHT | me} : Visit{now, me};
        } else if (follows_reads) {
            cell.read = {now, me};
        } else {
            cell.read = {now, is_in_running_warp(m, cell.read.by) ? SEVERAL_LANES | m.warp * LANES : SEVERAL_WARPS};
        }
    }
}

}  // namespace standin
