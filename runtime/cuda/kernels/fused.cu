// The light operations between a layer's projections, each in one pass over memory.
#include "reduce.cuh"

// The BF16 values in one 16-byte access.
constexpr int VECTOR = 8;

__device__ __forceinline__ void load(const bf16* from, float (&values)[VECTOR]) {
    const uint4 loaded = *reinterpret_cast<const uint4*>(from);
    const unsigned pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < 4; i++) values[2 * i] = low_half(pairs[i]), values[2 * i + 1] = high_half(pairs[i]);
}

__device__ __forceinline__ void load(const float* from, float (&values)[VECTOR]) {
#pragma unroll
    for (int i = 0; i < VECTOR; i += 4) {
        const float4 loaded = *reinterpret_cast<const float4*>(from + i);
        values[i] = loaded.x, values[i + 1] = loaded.y, values[i + 2] = loaded.z, values[i + 3] = loaded.w;
    }
}

__device__ __forceinline__ void store(bf16* to, const float (&v)[VECTOR]) {
    *reinterpret_cast<uint4*>(to) =
        make_uint4(pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7]));
}

__device__ __forceinline__ void store(float* to, const float (&v)[VECTOR]) {
    *reinterpret_cast<float4*>(to) = make_float4(v[0], v[1], v[2], v[3]);
    *reinterpret_cast<float4*>(to + 4) = make_float4(v[4], v[5], v[6], v[7]);
}

// A block for each row, which stays in registers: a thread holds up to two vectors. `branch` may be null.
extern "C" __global__ void __launch_bounds__(1024) add_norm(float* residual, const bf16* branch, float branch_scale,
                                                            const float* weight, float epsilon, int width, bf16* out) {
    constexpr int HELD = 2;
    const u64 row = u64(blockIdx.x) * width;
    float values[HELD][VECTOR], weights[HELD][VECTOR], squares = 0.0f;
#pragma unroll
    for (int held = 0; held < HELD; held++) {
        const int column = (held * blockDim.x + threadIdx.x) * VECTOR;
        if (column >= width) continue;
        load(residual + row + column, values[held]);
        load(weight + column, weights[held]);
        if (branch) {
            float added[VECTOR];
            load(branch + row + column, added);
#pragma unroll
            for (int i = 0; i < VECTOR; i++) values[held][i] += branch_scale * added[i];
            store(residual + row + column, values[held]);
        }
#pragma unroll
        for (int i = 0; i < VECTOR; i++) squares += values[held][i] * values[held][i];
    }
    const float factor = rsqrtf(block_reduce(squares, Sum()) / width + epsilon);
#pragma unroll
    for (int held = 0; held < HELD; held++) {
        const int column = (held * blockDim.x + threadIdx.x) * VECTOR;
        if (column >= width) continue;
#pragma unroll
        for (int i = 0; i < VECTOR; i++) values[held][i] *= factor * weights[held][i];
        store(out + row + column, values[held]);
    }
}

// A thread for each vector of the output.
extern "C" __global__ void gate(const bf16* gate_up, int width, bf16* out) {
    const int column = (blockIdx.x * blockDim.x + threadIdx.x) * VECTOR;
    if (column >= width) return;
    const u64 row = u64(blockIdx.y) * width;
    float gates[VECTOR], values[VECTOR];
    load(gate_up + 2 * row + column, gates);
    load(gate_up + 2 * row + width + column, values);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[i] *= gates[i] / (1.0f + expf(-gates[i]));
    store(out + row + column, values);
}

// A warp for each query, key or value head of at most 128 dimensions. A lane has two neighbours from the head's
// first half, and their partners from the second. The norms' weights may be null.
extern "C" __global__ void rope_store(const Row* rows, bf16* qkv, int heads, int kv_heads, int head_dim,
                                      const float* frequencies, const float* query_weight, const float* key_weight,
                                      float epsilon, bf16* kv, u64 block_stride) {
    const int head = (blockIdx.x * blockDim.x + threadIdx.x) / WARP, all_heads = heads + 2 * kv_heads;
    const Row row = rows[blockIdx.y];
    if (head >= all_heads || row.position < 0) return;
    const int half = head_dim / 2, dim = 2 * (threadIdx.x % WARP);
    const bool is_value = head >= heads + kv_heads, has_part = dim < half;
    bf16* own = qkv + (u64(blockIdx.y) * all_heads + head) * head_dim;
    const unsigned first = has_part ? *reinterpret_cast<const unsigned*>(own + dim) : 0;
    const unsigned second = has_part ? *reinterpret_cast<const unsigned*>(own + half + dim) : 0;
    float x[2] = {low_half(first), high_half(first)}, y[2] = {low_half(second), high_half(second)};

    const float* weight = is_value ? nullptr : head < heads ? query_weight : key_weight;
    float factor = 1.0f;
    if (weight) {
        const float squares = warp_reduce(x[0] * x[0] + x[1] * x[1] + y[0] * y[0] + y[1] * y[1], Sum());
        factor = rsqrtf(squares / head_dim + epsilon);
    }
    if (!has_part) return;
    if (!is_value) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float a = weight ? x[i] * factor * weight[dim + i] : x[i];
            const float b = weight ? y[i] * factor * weight[half + dim + i] : y[i];
            float sine, cosine;
            sincosf(row.position * frequencies[dim + i], &sine, &cosine);
            x[i] = a * cosine - b * sine, y[i] = b * cosine + a * sine;
        }
    }
    if (head >= heads) {
        const int line = (is_value ? BLOCK_TOKENS : 0) + row.position % BLOCK_TOKENS;
        own = kv + kv_offset(row.block, block_stride, (head - heads) % kv_heads, head_dim) + line * head_dim;
    }
    *reinterpret_cast<unsigned*>(own + dim) = pack_bf16(x[0], x[1]);
    *reinterpret_cast<unsigned*>(own + half + dim) = pack_bf16(y[0], y[1]);
}
