// What an encoder needs beyond a decoder's operations. A block takes a row, and its threads every so many columns.
#include "reduce.cuh"

extern "C" __global__ void add_positions(const Row* rows, const bf16* positions, const bf16* token_types, int width,
                                         float* out) {
    const bf16* own = positions + u64(rows[blockIdx.x].position) * width;
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        out[u64(blockIdx.x) * width + column] += widen(token_types[column]) + widen(own[column]);
    }
}

// `branch` may be null.
extern "C" __global__ void add_layer_norm(float* residual, const bf16* branch, const float* weight, const float* bias,
                                          float epsilon, int width, bf16* out) {
    const u64 row = u64(blockIdx.x) * width;
    float sum = 0.0f, squares = 0.0f;
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        if (branch) residual[row + column] += widen(branch[row + column]);
        sum += residual[row + column];
    }
    const float mean = block_reduce(sum, Sum()) / width;
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        const float centred = residual[row + column] - mean;
        squares += centred * centred;
    }
    const float scale = rsqrtf(block_reduce(squares, Sum()) / width + epsilon);
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        const float value = (residual[row + column] - mean) * scale * weight[column] + bias[column];
        residual[row + column] = value;
        out[row + column] = narrow(value);
    }
}

extern "C" __global__ void gelu(bf16* values, int width) {
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        bf16& own = values[u64(blockIdx.x) * width + column];
        const float value = widen(own);
        own = narrow(0.5f * value * (1.0f + erff(value * 0.70710678f)));
    }
}
