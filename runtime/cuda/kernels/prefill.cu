// Attention for prompts, which arithmetic bounds: four warps share each chunk of keys.
#include "attention.cuh"

extern "C" __global__ void __launch_bounds__(128) prefill_64(
    const Tile* tiles, const unsigned* tables, const bf16* qkv, int heads, int head_dim, const bf16* kv,
    u64 block_stride, int window, const float* sinks, float scale, float* partials, bf16* out) {
    attend<64, 4, 64, 2>(tiles, tables, qkv, heads, head_dim, kv, block_stride, window, sinks, scale, partials, out);
}

extern "C" __global__ void __launch_bounds__(128) prefill_128(
    const Tile* tiles, const unsigned* tables, const bf16* qkv, int heads, int head_dim, const bf16* kv,
    u64 block_stride, int window, const float* sinks, float scale, float* partials, bf16* out) {
    attend<128, 4, 32, 2>(tiles, tables, qkv, heads, head_dim, kv, block_stride, window, sinks, scale, partials, out);
}
