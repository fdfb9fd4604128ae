#include "product.h"

#include <vector>

#include "../gpu/abi.h"

namespace standin {
namespace {

// Vectors in flight: enough to hide the latency of an addition.
constexpr size_t SUMS = 4;

// Widens a column of the matrix as it is stored, or a row.
void widen(uintptr_t matrix, const Layout& layout, bool is_column, size_t index, Floats* vectors) {
    const auto* __restrict from = reinterpret_cast<const uint16_t*>(matrix);
    auto* __restrict to = reinterpret_cast<float*>(vectors);
    if (is_column) {
        for (size_t k = 0, count = layout.rows; k < count; ++k) to[k] = widen_bf16(from[index * layout.stride + k]);
    } else {
        for (size_t k = 0; k < layout.columns; ++k) to[k] = widen_bf16(from[k * layout.stride + index]);
    }
}

float dot(const Floats* a, const Floats* b, size_t count) {
    Floats sums[SUMS] = {};
    for (size_t k = 0; k < count; k += SUMS) {
#pragma GCC unroll 4
        for (size_t i = 0; i < SUMS; ++i) sums[i] += a[k + i] * b[k + i];
    }
    const Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

float load(uintptr_t matrix, const Layout& layout, size_t row, size_t column) {
    const size_t index = column * layout.stride + row;
    if (layout.type == F32) return reinterpret_cast<const float*>(matrix)[index];
    return widen_bf16(reinterpret_cast<const uint16_t*>(matrix)[index]);
}

void store(uintptr_t matrix, const Layout& layout, size_t row, size_t column, float value) {
    const size_t index = column * layout.stride + row;
    if (layout.type == F32) {
        reinterpret_cast<float*>(matrix)[index] = value;
    } else {
        reinterpret_cast<uint16_t*>(matrix)[index] = round_to_bf16(value);
    }
}

}  // namespace

void compute(const Product& product) {
    const Problem& problem = product.problem;
    const size_t depth = problem.transposes_a ? problem.a.rows : problem.a.columns;
    // Padded with zeros to whole rounds of `dot`.
    const size_t vectors = (depth + 4 * SUMS - 1) / (4 * SUMS) * SUMS;
    std::vector<Floats> a(vectors), b(vectors * problem.d.columns);
    for (size_t column = 0; column < problem.d.columns; ++column) {
        widen(product.b, problem.b, !problem.transposes_b, column, &b[column * vectors]);
    }
    for (size_t row = 0; row < problem.d.rows; ++row) {
        widen(product.a, problem.a, problem.transposes_a, row, a.data());
        for (size_t column = 0; column < problem.d.columns; ++column) {
            float value = product.alpha * dot(a.data(), &b[column * vectors], vectors);
            if (product.beta != 0) value += product.beta * load(product.c, problem.c, row, column);
            store(product.d, problem.d, row, column, value);
        }
    }
}

}  // namespace standin
