// A mixture of experts. Each token makes `active` choices, best first, and a choice has an expert, a weight, and a place
// among the grouped rows. `tokens` has the token of each grouped row, and `starts` where each expert's begin and the last end.
#include "reduce.cuh"
#include "weights.cuh"

// Larger for a higher score, and of equal ones for the first expert. It is never 0, and orders what is no number too.
__device__ __forceinline__ u64 rank_of(float score, int expert) {
    const unsigned bits = __float_as_uint(score);
    return u64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~unsigned(expert);
}

// A warp for each token. Lane `i` keeps choice `i`.
extern "C" __global__ void choose_experts(const float* all_scores, int stride, int count, int active, int normalises,
                                          int* experts, float* weights) {
    const float* scores = all_scores + u64(blockIdx.x) * stride;
    const int lane = threadIdx.x;
    u64 last = 0;
    int own = 0;
    for (int choice = 0; choice < active; choice++) {
        u64 best = 0;
        for (int expert = lane; expert < count; expert += WARP) {
            const u64 rank = rank_of(scores[expert], expert);
            if (choice == 0 || rank < last) best = max(best, rank);
        }
        last = warp_reduce(best, Largest());
        if (lane == choice) own = ~unsigned(last);
    }
    const float top = scores[__shfl_sync(ALL_LANES, own, 0)];
    const float share = lane < active ? expf(scores[own] - top) : 0.0f;
    float total = normalises ? share : 0.0f;
    for (int expert = lane; expert < count && !normalises; expert += WARP) total += expf(scores[expert] - top);
    total = warp_reduce(total, Sum());
    if (lane >= active) return;
    experts[blockIdx.x * active + lane] = own;
    weights[blockIdx.x * active + lane] = share / total;
}

// A warp for each expert, which reads all choices twice: to count those of earlier experts, and to place its own.
extern "C" __global__ void group_choices(const int* experts, int choices, int active, int* places, int* tokens,
                                         int* starts) {
    const int expert = blockIdx.x, lane = threadIdx.x;
    int next = 0;
    for (int choice = lane; choice < choices; choice += WARP) next += experts[choice] < expert;
    next = warp_reduce(next, Sum());
    if (lane == 0) starts[expert] = next;
    if (lane == 0 && expert == 0) starts[gridDim.x] = choices;
    for (int first = 0; first < choices; first += WARP) {
        const int choice = first + lane;
        const bool is_own = choice < choices && experts[choice] == expert;
        const unsigned owners = __ballot_sync(ALL_LANES, is_own);
        if (is_own) {
            const int place = next + __popc(owners & ((1u << lane) - 1));
            places[choice] = place;
            tokens[place] = choice / active;
        }
        next += __popc(owners);
    }
}

__device__ __forceinline__ uint4 load_or_zeros(const bf16* row, int column, bool is_valid) {
    return is_valid ? *reinterpret_cast<const uint4*>(row + column) : make_uint4(0, 0, 0, 0);
}

// A row of the grid for each share, and a warp for 16 of its outputs, which takes 32 of its rows at a time. `tokens` is
// null if the input is grouped. A product may take its columns in any order that both sides agree on, so each lane loads 8
// neighbours straight into its fragments.
template <int FORMAT>
__device__ __forceinline__ void project_shares(const bf16* input, const int* tokens, const int* starts, int all_rows,
                                               const unsigned char* matrix, const float* bias, int columns, int outputs,
                                               bf16* out) {
    constexpr int TILES = 4, TILE_ROWS = 8;
    const int lane = threadIdx.x % WARP, line = lane / 4, part = lane % 4;
    const Share share = own_share(starts, all_rows, outputs);
    const int output = (blockIdx.x * blockDim.x + threadIdx.x) / WARP * 16 + line, end = share.end;
    if (output >= outputs) return;
    const WeightRow upper_row = weight_row(FORMAT, matrix, share.first_output + output, columns);
    const WeightRow lower_row = weight_row(FORMAT, matrix, share.first_output + output + 8, columns);
    for (int first = share.first; first < end; first += TILES * TILE_ROWS) {
        float sums[TILES][4];
        const bf16* rows[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            // Past the end it repeats the last row, whose sums are not stored.
            const int row = min(first + tile * TILE_ROWS + line, end - 1);
            rows[tile] = input + u64(tokens ? tokens[row] : row) * columns;
            sums[tile][0] = sums[tile][1] = sums[tile][2] = sums[tile][3] = 0.0f;
        }
#pragma unroll 4
        for (int start = 0; start < columns; start += 32) {
            const int column = start + 8 * part;
            const uint4 upper = column < columns ? eight_weights(FORMAT, upper_row, column) : make_uint4(0, 0, 0, 0);
            const uint4 lower = column < columns ? eight_weights(FORMAT, lower_row, column) : make_uint4(0, 0, 0, 0);
            const unsigned left[4] = {upper.x, lower.x, upper.y, lower.y}, right[4] = {upper.z, lower.z, upper.w, lower.w};
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                if (first + tile * TILE_ROWS >= end) continue;
                const uint4 values = load_or_zeros(rows[tile], column, column < columns);
                mma_16x8x16(sums[tile], left, values.x, values.y);
                mma_16x8x16(sums[tile], right, values.z, values.w);
            }
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int row = first + tile * TILE_ROWS + 2 * part + i % 2, own = output + i / 2 * 8;
                if (row >= end || own >= outputs) continue;
                out[u64(row) * outputs + own] = narrow(sums[tile][i] + (bias ? bias[share.first_output + own] : 0.0f));
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(128) project_bf16(
    const bf16* input, const int* tokens, const int* starts, int rows, const unsigned char* matrix, const float* bias,
    int columns, int outputs, bf16* out) {
    project_shares<BF16>(input, tokens, starts, rows, matrix, bias, columns, outputs, out);
}

extern "C" __global__ void __launch_bounds__(128) project_fp8(
    const bf16* input, const int* tokens, const int* starts, int rows, const unsigned char* matrix, const float* bias,
    int columns, int outputs, bf16* out) {
    project_shares<FP8>(input, tokens, starts, rows, matrix, bias, columns, outputs, out);
}

extern "C" __global__ void __launch_bounds__(128) project_mxfp4(
    const bf16* input, const int* tokens, const int* starts, int rows, const unsigned char* matrix, const float* bias,
    int columns, int outputs, bf16* out) {
    project_shares<MXFP4>(input, tokens, starts, rows, matrix, bias, columns, outputs, out);
}

// A thread for each value.
extern "C" __global__ void mix_experts(const bf16* grouped, const int* places, const float* weights, int active, int width,
                                       bf16* out) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, first = blockIdx.y * active;
    if (column >= width) return;
    float sum = 0.0f;
    for (int choice = first; choice < first + active; choice++) {
        sum += weights[choice] * widen(grouped[u64(places[choice]) * width + column]);
    }
    out[u64(blockIdx.y) * width + column] = narrow(sum);
}
