// Shuffles, votes and `__syncwarp`.
#include "machine.h"

namespace standin {
namespace {

void require_full(unsigned mask, int line) {
    if (mask != ~0u) fail(FaultKind::LAUNCH_FAILED, nullptr, "mask 0x%08x at line %d is not emulated", mask, line);
}

void order_lanes(Machine& m) { m.warps[m.warp].epoch = ++m.clock; }

void exchange(Machine& m) {
    for (unsigned lane = 0; lane < LANES; ++lane) {
        const unsigned source = m.conditions.has_wrong_shuffle ? lane : m.operands[lane].source;
        // What a lane that has ended gives is undefined.
        const Bits value = m.warps[m.warp].live >> source & 1 ? m.operands[source].value : ~Bits{0};
        m.results[lane] = Words{static_cast<unsigned>(value), static_cast<unsigned>(value >> 32)};
    }
}

void count_votes(Machine& m) {
    unsigned votes = 0;
    for (unsigned lane = 0; lane < LANES; ++lane) votes |= (m.operands[lane].value & 1) << lane;
    m.results[0][0] = votes & m.warps[m.warp].live;
}

// The warp is split into segments of `width` lanes. A lane whose source is out of reach keeps its own value.
unsigned source_lane(Shuffle kind, unsigned lane, unsigned operand, unsigned width) {
    const unsigned first = lane & ~(width - 1), last = first + width - 1;
    switch (kind) {
        case Shuffle::INDEX: return first | (operand & (width - 1));
        case Shuffle::XOR: return (lane ^ operand) <= last ? lane ^ operand : lane;
        case Shuffle::UP: return lane >= first + operand ? lane - operand : lane;
        case Shuffle::DOWN: return lane + operand <= last ? lane + operand : lane;
    }
    return lane;
}

constexpr Collective SYNC{"__syncwarp", order_lanes, false};
constexpr Collective SHUFFLE{"a shuffle", exchange, false};
constexpr Collective BALLOT{"__ballot_sync", count_votes, false};

}  // namespace

// Lanes may meet in different calls of it, so it has no line.
void sync_warp(unsigned mask) {
    require_full(mask, 0);
    arrive(*machine, SYNC, 0);
}

Bits shuffle(Shuffle kind, unsigned mask, Bits value, unsigned operand, int width, int line) {
    require_full(mask, line);
    if (width < 1 || width > 32 || width & (width - 1)) {
        fail(FaultKind::LAUNCH_FAILED, nullptr, "a shuffle of width %d at line %d", width, line);
    }
    Machine& m = *machine;
    const unsigned lane = m.current->id % LANES;
    m.operands[lane].value = value;
    m.operands[lane].source = source_lane(kind, lane, operand % LANES, width);
    arrive(m, SHUFFLE, line);
    return m.results[lane][0] | Bits{m.results[lane][1]} << 32;
}

unsigned ballot(unsigned mask, bool predicate, int line) {
    require_full(mask, line);
    Machine& m = *machine;
    m.operands[m.current->id % LANES].value = predicate;
    arrive(m, BALLOT, line);
    return m.results[0][0];
}

}  // namespace standin
