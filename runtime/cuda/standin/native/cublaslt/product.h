// D = alpha * op(A) * op(B) + beta * C, on column-major matrices.
#pragma once

#include <cstddef>
#include <cstdint>

namespace standin {

enum DataType { F32 = 0, BF16 = 14 };

struct Layout {
    int type;
    uint64_t rows, columns, stride;

    size_t element_bytes() const { return type == F32 ? 4 : 2; }
    size_t bytes() const { return ((columns - 1) * stride + rows) * element_bytes(); }
};

struct Problem {
    bool transposes_a, transposes_b;
    Layout a, b, c, d;
};

struct Product {
    Problem problem;
    float alpha, beta;
    uintptr_t a, b, c, d;
};

// C is not read if beta is zero.
void compute(const Product& product);

}  // namespace standin
