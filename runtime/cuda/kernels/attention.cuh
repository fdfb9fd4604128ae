// Paged attention on tensor cores, with an online softmax.
//
// A line is one query head of one token. The lines of a sequence that share a KV head are numbered token by token,
// and a block takes a tile of them, 16 to a warp. So grouped heads share their reads of the KV. A long context is
// split between several blocks, which leave partial results for `merge_attention`.
#ifndef ROUSE_ATTENTION_CUH
#define ROUSE_ATTENTION_CUH

#include "reduce.cuh"

constexpr float LOG2_E = 1.44269504f;

// One block's work, for each KV head.
struct Tile {
    // Of the sequence's first token in this step.
    int row;
    int position;
    int first_line;
    // 0 in a tile that only fills a graph's grid.
    int lines;
    int table;
    int split;
    int splits;
    // The place of the first split's partial results.
    int partial;
};

// Where a line lies in rows that have `row_heads` heads.
__device__ __forceinline__ u64 line_offset(const Tile& tile, int line, int group, int row_heads, int head_dim) {
    const int own = tile.first_line + line;
    return (u64(tile.row + own / group) * row_heads + blockIdx.x * group + own % group) * head_dim;
}

// A line's partial result is its weighted values, its largest score and the sum of its weights.
__device__ __forceinline__ u64 partial_offset(const Tile& tile, int split, int line, int tile_lines, int head_dim) {
    return ((u64(tile.partial + split) * gridDim.x + blockIdx.x) * tile_lines + line) * (head_dim + 2);
}

// `KEYS` keys and their values. The padding puts the eight rows of a matrix in different banks.
template <int DIM, int KEYS>
struct Chunk {
    bf16 keys[KEYS][DIM + 8];
    bf16 values[KEYS][DIM + 8];
};

// Zeros stand for whatever lies past `end` or `head_dim`: a masked value that is no number would still spoil a sum.
template <int DIM, int KEYS, int THREADS>
__device__ __forceinline__ void fetch(Chunk<DIM, KEYS>& chunk, int first_key, int end, const unsigned* table,
                                      const bf16* kv, u64 block_stride, int head_dim) {
    constexpr int ACROSS = DIM / 8, DOWN = THREADS / ACROSS;
    static_assert(BLOCK_TOKENS % DOWN == 0, "the threads cover a block in whole rounds");
    const int dim = threadIdx.x % ACROSS * 8;
#pragma unroll
    for (int start = 0; start < KEYS; start += BLOCK_TOKENS) {
        const unsigned block = table[min(first_key + start, end - 1) / BLOCK_TOKENS];
        const bf16* keys = kv + kv_offset(block, block_stride, blockIdx.x, head_dim);
#pragma unroll
        for (int round = 0; round < BLOCK_TOKENS; round += DOWN) {
            const int slot = round + threadIdx.x / ACROSS;
            const bool is_valid = first_key + start + slot < end && dim < head_dim;
            const bf16* key = keys + (is_valid ? slot * head_dim + dim : 0);
            copy_async(&chunk.keys[start + slot][dim], key, is_valid);
            copy_async(&chunk.values[start + slot][dim], key + BLOCK_TOKENS * head_dim, is_valid);
        }
    }
}

// A warp's 16 lines. A lane has two of them, 8 apart, and of every 8 columns the two from `2 * (lane % 4)`.
template <int DIM>
struct Lines {
    unsigned queries[DIM / 16][4];
    float sums[DIM / 8][4];
    float largest[2];
    // This lane's part.
    float total[2];
    // Negative for a line that is not in the tile.
    int position[2];

    template <int KEYS>
    __device__ __forceinline__ void take_in(const Chunk<DIM, KEYS>& chunk, int first_key, int window, float scale) {
        const int lane = threadIdx.x % WARP;
        float scores[KEYS / 8][4] = {};
#pragma unroll
        for (int d = 0; d < DIM / 16; d++) {
#pragma unroll
            for (int k = 0; k < KEYS / 16; k++) {
                unsigned keys[4];
                load_matrices(keys, &chunk.keys[16 * k + lane / 16 * 8 + lane % 8][16 * d + lane / 8 % 2 * 8]);
                mma_16x8x16(scores[2 * k], queries[d], keys[0], keys[1]);
                mma_16x8x16(scores[2 * k + 1], queries[d], keys[2], keys[3]);
            }
        }
#pragma unroll
        for (int line = 0; line < 2; line++) {
            float best = largest[line];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][2 * line + i % 2];
                const int age = position[line] - (first_key + i / 2 * 8 + lane % 4 * 2 + i % 2);
                score = age >= 0 && age < window ? score * scale : minus_infinity();
                best = fmaxf(best, score);
            }
            best = warp_reduce<4>(best, Largest());
            const float base = best == minus_infinity() ? 0.0f : best, decay = exp2f(largest[line] - base);
            largest[line] = best;
            total[line] *= decay;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][2 * line + i % 2];
                score = exp2f(score - base);
                total[line] += score;
            }
#pragma unroll
            for (int d = 0; d < DIM / 8; d++) sums[d][2 * line] *= decay, sums[d][2 * line + 1] *= decay;
        }
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            const float(&near)[4] = scores[2 * k], (&far)[4] = scores[2 * k + 1];
            const unsigned weights[4] = {pack_bf16(near[0], near[1]), pack_bf16(near[2], near[3]),
                                         pack_bf16(far[0], far[1]), pack_bf16(far[2], far[3])};
#pragma unroll
            for (int d = 0; d < DIM / 16; d++) {
                unsigned values[4];
                load_matrices_transposed(values, &chunk.values[16 * k + lane % 16][16 * d + lane / 16 * 8]);
                mma_16x8x16(sums[2 * d], weights, values[0], values[1]);
                mma_16x8x16(sums[2 * d + 1], weights, values[2], values[3]);
            }
        }
    }
};

// The grid is KV heads by tiles. `head_dim` is a multiple of 8 up to `DIM`, and `scale` gives powers of two.
template <int DIM, int WARPS, int KEYS, int STAGES>
__device__ __forceinline__ void attend(const Tile* tiles, const unsigned* tables, const bf16* qkv, int heads,
                                       int head_dim, const bf16* kv, u64 block_stride, int window, const float* sinks,
                                       float scale, float* partials, bf16* out) {
    __shared__ __align__(16) Chunk<DIM, KEYS> chunks[STAGES];
    const Tile tile = tiles[blockIdx.y];
    if (tile.lines == 0) return;
    const int group = heads / gridDim.x, lane = threadIdx.x % WARP, warp_line = threadIdx.x / WARP * 16;
    const int column = lane % 4 * 2;

    const int end = tile.position + (tile.first_line + tile.lines - 1) / group + 1;
    const int oldest = max(tile.position + tile.first_line / group + 1 - window, 0) / KEYS;
    const int all_chunks = (end + KEYS - 1) / KEYS - oldest;
    const int first = oldest + all_chunks * tile.split / tile.splits;
    const int count = oldest + all_chunks * (tile.split + 1) / tile.splits - first;
    const auto start_fetch = [&](int index) {
        if (index < count) {
            fetch<DIM, KEYS, WARPS * WARP>(chunks[index % STAGES], (first + index) * KEYS, end, tables + tile.table, kv,
                                           block_stride, head_dim);
        }
        copy_commit();
    };
#pragma unroll
    for (int index = 0; index < STAGES - 1; index++) start_fetch(index);

    Lines<DIM> lines = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int line = warp_line + 8 * half + lane / 4;
        lines.largest[half] = minus_infinity();
        lines.position[half] = line < tile.lines ? tile.position + (tile.first_line + line) / group : -1;
        if (line >= tile.lines) continue;
        if (sinks && tile.split == 0) {
            // It counts as a first key, of one lane.
            lines.largest[half] = sinks[blockIdx.x * group + (tile.first_line + line) % group] * LOG2_E;
            lines.total[half] = column == 0 ? 1.0f : 0.0f;
        }
        const bf16* query = qkv + line_offset(tile, line, group, heads + 2 * gridDim.x, head_dim) + column;
#pragma unroll
        for (int d = 0; d < DIM / 8; d++) {
            if (8 * d < head_dim) {
                lines.queries[d / 2][d % 2 * 2 + half] = *reinterpret_cast<const unsigned*>(query + 8 * d);
            }
        }
    }

    for (int index = 0; index < count; index++) {
        copy_wait<STAGES - 2>();
        // Now every thread's part of this chunk has come, and nobody reads the last one any more.
        __syncthreads();
        start_fetch(index + STAGES - 1);
        if (warp_line < tile.lines) lines.take_in(chunks[index % STAGES], (first + index) * KEYS, window, scale);
    }

#pragma unroll
    for (int half = 0; half < 2; half++) lines.total[half] = warp_reduce<4>(lines.total[half], Sum());
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int line = warp_line + 8 * half + lane / 4;
        if (line >= tile.lines) continue;
        bf16* whole = out + line_offset(tile, line, group, heads, head_dim) + column;
        float* part = partials + partial_offset(tile, tile.split, line, 16 * WARPS, head_dim);
        const float factor = 1.0f / lines.total[half];
#pragma unroll
        for (int d = 0; d < DIM / 8; d++) {
            const float low = lines.sums[d][2 * half], high = lines.sums[d][2 * half + 1];
            if (8 * d >= head_dim) continue;
            if (tile.splits == 1) {
                *reinterpret_cast<unsigned*>(whole + 8 * d) = pack_bf16(low * factor, high * factor);
            } else {
                *reinterpret_cast<float2*>(part + 8 * d + column) = make_float2(low, high);
            }
        }
        if (tile.splits > 1 && column == 0) {
            *reinterpret_cast<float2*>(part + head_dim) = make_float2(lines.largest[half], lines.total[half]);
        }
    }
}

#endif
