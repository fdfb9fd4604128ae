// Attention for single tokens, which memory bounds: many lone warps, each with several blocks of KV on their way.
#include "attention.cuh"

extern "C" __global__ void __launch_bounds__(32) decode_64(
    const Tile* tiles, const unsigned* tables, const bf16* qkv, int heads, int head_dim, const bf16* kv,
    u64 block_stride, int window, const float* sinks, float scale, float* partials, bf16* out) {
    attend<64, 1, 16, 4>(tiles, tables, qkv, heads, head_dim, kv, block_stride, window, sinks, scale, partials, out);
}

extern "C" __global__ void __launch_bounds__(32) decode_128(
    const Tile* tiles, const unsigned* tables, const bf16* qkv, int heads, int head_dim, const bf16* kv,
    u64 block_stride, int window, const float* sinks, float scale, float* partials, bf16* out) {
    attend<128, 1, 16, 3>(tiles, tables, qkv, heads, head_dim, kv, block_stride, window, sinks, scale, partials, out);
}

// Joins partial results, on the grid that left them. The blocks of a tile's splits share its values among them.
extern "C" __global__ void merge_attention(const Tile* tiles, int tile_lines, int heads, int head_dim,
                                           const float* partials, bf16* out) {
    const Tile tile = tiles[blockIdx.y];
    if (tile.splits < 2) return;
    const int threads = tile.splits * blockDim.x;
    for (int index = tile.split * blockDim.x + threadIdx.x; index < tile.lines * head_dim; index += threads) {
        const int line = index / head_dim, dim = index % head_dim;
        const auto part = [&](int split) { return partials + partial_offset(tile, split, line, tile_lines, head_dim); };
        float largest = minus_infinity(), sum = 0.0f, total = 0.0f;
#pragma unroll 8
        for (int split = 0; split < tile.splits; split++) largest = fmaxf(largest, part(split)[head_dim]);
#pragma unroll 8
        for (int split = 0; split < tile.splits; split++) {
            const float weight = exp2f(part(split)[head_dim] - largest);
            sum += weight * part(split)[dim];
            total += weight * part(split)[head_dim + 1];
        }
        out[line_offset(tile, line, heads / gridDim.x, heads, head_dim) + dim] = narrow(sum / total);
    }
}
