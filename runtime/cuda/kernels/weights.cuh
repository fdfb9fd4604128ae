// Weights in any format, read as BF16. A panel has the values of 16 rows, row by row, and then their scales.
#ifndef ROUSE_WEIGHTS_CUH
#define ROUSE_WEIGHTS_CUH

#include "common.cuh"

constexpr int BF16 = 0, FP8 = 1, MXFP4 = 2;
constexpr int PANEL_ROWS = 16;

// A small float of `WIDTH` bits, of which `FRACTION` are its fraction.
template <int WIDTH, int FRACTION>
__device__ __forceinline__ float small_float(unsigned code) {
    constexpr int BIAS = (1 << (WIDTH - FRACTION - 2)) - 1;
    const unsigned size = code & ((1u << (WIDTH - 1)) - 1);
    const float value = size >> FRACTION ? __uint_as_float((size << (23 - FRACTION)) + ((127u - BIAS) << 23))
                                         : size * __uint_as_float((128u - BIAS - FRACTION) << 23);
    return code >> (WIDTH - 1) & 1 ? -value : value;
}

// Of the two in the lowest bits.
template <int WIDTH, int FRACTION>
__device__ __forceinline__ unsigned scaled_pair(unsigned codes, float scale) {
    return pack_bf16(small_float<WIDTH, FRACTION>(codes) * scale, small_float<WIDTH, FRACTION>(codes >> WIDTH) * scale);
}

struct WeightRow {
    const unsigned char *values, *scales;
};

__device__ __forceinline__ WeightRow weight_row(int format, const unsigned char* matrix, u64 row, int columns) {
    const int values = format == BF16 ? 2 * columns : format == FP8 ? columns : columns / 2;
    const int scales = format == BF16 ? 0 : format == FP8 ? (columns + 127) / 128 * 4 : columns / 32;
    const unsigned char* panel = matrix + row / PANEL_ROWS * PANEL_ROWS * (values + scales);
    const int own = row % PANEL_ROWS;
    return {panel + own * values, panel + PANEL_ROWS * values + own * scales};
}

// `column` is a multiple of 8.
__device__ __forceinline__ uint4 eight_weights(int format, WeightRow row, int column) {
    if (format == BF16) return *reinterpret_cast<const uint4*>(row.values + 2 * column);
    if (format == FP8) {
        const uint2 codes = *reinterpret_cast<const uint2*>(row.values + column);
        const float scale = reinterpret_cast<const float*>(row.scales)[column / 128];
        return make_uint4(scaled_pair<8, 3>(codes.x, scale), scaled_pair<8, 3>(codes.x >> 16, scale),
                          scaled_pair<8, 3>(codes.y, scale), scaled_pair<8, 3>(codes.y >> 16, scale));
    }
    const unsigned codes = *reinterpret_cast<const unsigned*>(row.values + column / 2);
    const float scale = __uint_as_float(unsigned(row.scales[column / 32]) << 23);
    return make_uint4(scaled_pair<4, 1>(codes, scale), scaled_pair<4, 1>(codes >> 8, scale),
                      scaled_pair<4, 1>(codes >> 16, scale), scaled_pair<4, 1>(codes >> 24, scale));
}

// What a row of the grid projects: an expert's rows by its part of the matrix, or without `starts`, 32 of all `rows`.
struct Share {
    int first, end;
    u64 first_output;
};

__device__ __forceinline__ Share own_share(const int* starts, int rows, int outputs) {
    if (starts) return {starts[blockIdx.y], starts[blockIdx.y + 1], u64(blockIdx.y) * outputs};
    return {int(blockIdx.y) * 32, min(int(blockIdx.y) * 32 + 32, rows), 0};
}

#endif
