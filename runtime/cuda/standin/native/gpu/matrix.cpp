// `mma.m16n8k16` and `ldmatrix`, with the fragment layouts of the PTX ISA manual. There a lane has a group, lane / 4,
// and a place in it, lane % 4. A register holds two elements, the earlier one in its low half.
#include <cstring>

#include "machine.h"

namespace standin {
namespace {

void multiply_fragments(Machine& m) {
    float a[16][16];
    alignas(16) float b[16][8], d[16][8];
    for (unsigned lane = 0; lane < LANES; ++lane) {
        const Operands& in = m.operands[lane];
        const unsigned group = lane / 4, pair = lane % 4 * 2;
#pragma GCC unroll 8
        for (unsigned i = 0; i < 8; ++i) {
            const bool is_upper = i < 2 || (4 <= i && i < 6);
            a[group + (is_upper ? 0 : 8)][pair + i % 2 + (i < 4 ? 0 : 8)] = widen_bf16(in.a[i / 2] >> i % 2 * 16);
        }
#pragma GCC unroll 4
        for (unsigned i = 0; i < 4; ++i) {
            b[pair + i % 2 + (i < 2 ? 0 : 8)][group] = widen_bf16(in.b[i / 2] >> i % 2 * 16);
            d[group + (i < 2 ? 0 : 8)][pair + i % 2] = in.c[i];
        }
    }
    const float sign = m.conditions.has_wrong_mma ? -1 : 1;
    for (unsigned row = 0; row < 16; ++row) {
        Floats left = {}, right = {};
#pragma GCC unroll 16
        for (unsigned k = 0; k < 16; ++k) {
            left += a[row][k] * reinterpret_cast<const Floats*>(b[k])[0];
            right += a[row][k] * reinterpret_cast<const Floats*>(b[k])[1];
        }
        reinterpret_cast<Floats*>(d[row])[0] += sign * left;
        reinterpret_cast<Floats*>(d[row])[1] += sign * right;
    }
    for (unsigned lane = 0; lane < LANES; ++lane) {
        const unsigned group = lane / 4, pair = lane % 4 * 2;
        m.results[lane] = Words(Floats{d[group][pair], d[group][pair + 1], d[group + 8][pair], d[group + 8][pair + 1]});
    }
}

// Lane 8 * i + r gave row r of matrix i. Register i of a lane gets two neighbours in row `group` of that matrix, or of
// its transpose.
template <bool IS_TRANSPOSED>
void spread_rows(Machine& m) {
    uint16_t rows[LANES][8];
    Thread* const last = m.current;
    // Only now have all lanes made the writes that come before the instruction.
    for (unsigned lane = 0; lane < LANES; ++lane) {
        m.current = &m.threads[m.warp * LANES + lane];  // So that a fault names the lane that gave the row.
        check_shared(m, m.operands[lane].value, 16, Access::WARP_READ, m.load_code);
        memcpy(rows[lane], reinterpret_cast<const void*>(m.operands[lane].value), 16);
    }
    m.current = last;
    const auto element = [&](unsigned matrix, unsigned row, unsigned column) -> unsigned {
        return rows[8 * matrix + row][column];
    };
    for (unsigned lane = 0; lane < LANES; ++lane) {
        const unsigned group = lane / 4, pair = lane % 4 * 2;
#pragma GCC unroll 4
        for (unsigned i = 0; i < 4; ++i) {
            m.results[lane][i] = IS_TRANSPOSED ? element(i, pair, group) | element(i, pair + 1, group) << 16
                                               : element(i, group, pair) | element(i, group, pair + 1) << 16;
        }
    }
}

constexpr Collective MMA{"mma", multiply_fragments, true};
constexpr Collective LOAD{"ldmatrix", spread_rows<false>, true};
constexpr Collective LOAD_TRANSPOSED{"ldmatrix.trans", spread_rows<true>, true};

}  // namespace

Floats multiply(Floats c, Words a, unsigned b0, unsigned b1, int line) {
    Machine& m = *machine;
    const unsigned lane = m.current->id % LANES;
    Operands& in = m.operands[lane];
    in.c = c, in.a = a, in.b[0] = b0, in.b[1] = b1;
    arrive(m, MMA, line);
    return Floats(m.results[lane]);
}

Words load_rows(const void* row, bool is_transposed, int line) {
    Machine& m = *machine;
    const unsigned lane = m.current->id % LANES;
    m.load_code = __builtin_return_address(0);
    check_alignment(row, 16, "row of ldmatrix", m.load_code);
    m.operands[lane].value = reinterpret_cast<uintptr_t>(row);
    arrive(m, is_transposed ? LOAD_TRANSPOSED : LOAD, line);
    return m.results[lane];
}

}  // namespace standin
