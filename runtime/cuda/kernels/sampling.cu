// Picks a token from each row of scores, with a block for each row and no sorting.
//
// A token's rank is one number that orders by value and then by lowest id. Top-k and top-p both keep the ranks from
// some threshold up, which is found by bisection.
#include "reduce.cuh"

constexpr float SMALLEST_WEIGHT = 1.17549435e-38f;

__device__ __forceinline__ u64 rank_of(float value, int token) {
    // Adding zero makes the two zeros equal.
    const unsigned bits = __float_as_uint(value + 0.0f);
    return u64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~unsigned(token);
}

__device__ __forceinline__ int token_of(u64 rank) { return ~unsigned(rank); }

__device__ __forceinline__ float value_of(u64 rank) {
    const unsigned bits = rank >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

// Visits four tokens from `first`, and again after every `step`.
template <class Visit>
__device__ __forceinline__ void walk(const float* row, int first, int end, int step, Visit visit) {
#pragma unroll 4
    for (int token = first; token < end; token += step) {
        const float4 four = *reinterpret_cast<const float4*>(row + token);
        visit(token, four.x), visit(token + 1, four.y), visit(token + 2, four.z), visit(token + 3, four.w);
    }
}

// This thread's share of a row.
template <class Visit>
__device__ __forceinline__ void walk_own(const float* row, int stride, Visit visit) {
    walk(row, 4 * threadIdx.x, stride, 4 * blockDim.x, visit);
}

// The tokens from a rank up.
struct Kept {
    u64 threshold;
    int count;
    float mass;
};

// A row of weights, and the three best of this thread's. Few tokens weigh much, so these mostly spare it the memory.
struct Weights {
    const float* row;
    int stride;
    u64 first, second, third;

    __device__ __forceinline__ void note(u64 rank) {
        if (rank <= third) return;
        third = rank > second ? second : rank;
        second = rank > first ? first : rank > second ? rank : second;
        first = rank > first ? rank : first;
    }

    __device__ __forceinline__ Kept from(u64 threshold) const {
        int count = 0;
        float mass = 0.0f;
        const auto add = [&](u64 rank) {
            if (rank >= threshold) count++, mass += value_of(rank);
        };
        if (third >= threshold) {
            walk_own(row, stride, [&](int token, float weight) { add(rank_of(weight, token)); });
        } else {
            add(first), add(second);
        }
        return {threshold, block_reduce(count, Sum()), block_reduce(mass, Sum())};
    }

    // The fewest of `kept` that are enough, or else all of them.
    template <class IsEnough>
    __device__ __forceinline__ Kept cut(Kept kept, IsEnough is_enough) const {
        if (!is_enough(kept)) return kept;
        Kept too_few = {rank_of(1.0f, 0) + 1, 0, 0.0f};
        while (kept.count - too_few.count > 1 && too_few.threshold - kept.threshold > 1) {
            const Kept middle = from(kept.threshold + (too_few.threshold - kept.threshold) / 2);
            if (is_enough(middle)) {
                kept = middle;
            } else {
                too_few = middle;
            }
        }
        return kept;
    }
};

// The sum of `value` over the threads before this one, and over all.
__device__ __forceinline__ float2 scan(float value) {
    __shared__ float of_warps[WARP];
    const unsigned lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
#pragma unroll
    for (unsigned distance = 1; distance < WARP; distance *= 2) {
        const float earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane >= distance) value += earlier;
    }
    if (lane == WARP - 1) of_warps[warp] = value;
    const float in_warp = __shfl_up_sync(ALL_LANES, value, 1);
    __syncthreads();
    float before = lane == 0 ? 0.0f : in_warp, total = 0.0f;
    for (unsigned other = 0; other < blockDim.x / WARP; other++) {
        if (other < warp) before += of_warps[other];
        total += of_warps[other];
    }
    return make_float2(before, total);
}

// Lays the kept weights end to end in order of id, and picks the token at `draw` of their length.
__device__ __forceinline__ void draw_token(const float* row, int stride, u64 threshold, float draw, Pick& pick) {
    // Threads now read what others have written.
    __syncthreads();
    const int share = (stride / 4 + blockDim.x - 1) / blockDim.x * 4;
    const int first = threadIdx.x * share, end = min(first + share, stride);
    float own = 0.0f;
    walk(row, first, end, 4, [&](int token, float weight) { own += rank_of(weight, token) >= threshold ? weight : 0; });
    const float2 sums = scan(own);
    const float target = draw * sums.y;
    if (block_reduce(own > 0.0f && sums.x <= target ? threadIdx.x : 0u, Largest()) != threadIdx.x) return;
    float reached = sums.x;
    int picked = -1;
    walk(row, first, end, 4, [&](int token, float weight) {
        if (rank_of(weight, token) >= threshold && reached <= target) picked = token, reached += weight;
    });
    pick.token = picked;
}

// It overwrites the scores, whose rows are a multiple of four long.
extern "C" __global__ void __launch_bounds__(1024) pick(float* scores, int stride, const Spec* specs, Pick* picks) {
    const Spec spec = specs[blockIdx.x];
    float* row = scores + u64(blockIdx.x) * stride;
    u64 best = 0;
    walk_own(row, stride, [&](int token, float score) { best = Largest()(best, rank_of(score, token)); });
    best = block_reduce(best, Largest());
    const float top = value_of(best);
    if (!is_finite(top) || spec.inverse_temperature == 0.0f) {
        if (threadIdx.x == 0) picks[blockIdx.x].token = is_finite(top) ? token_of(best) : -1;
        return;
    }

    Weights weights = {row, stride, 0, 0, 0};
    const auto weigh = [&](int token, float score) {
        const float weight = expf((score - top) * spec.inverse_temperature);
        weights.note(rank_of(weight, token));
        return weight;
    };
#pragma unroll 4
    for (int token = 4 * threadIdx.x; token < stride; token += 4 * blockDim.x) {
        float4& four = *reinterpret_cast<float4*>(row + token);
        const float4 s = four;
        four = make_float4(weigh(token, s.x), weigh(token + 1, s.y), weigh(token + 2, s.z), weigh(token + 3, s.w));
    }
    Kept kept = {rank_of(fminf(fmaxf(spec.min_p, SMALLEST_WEIGHT), 1.0f), stride), 0, 0.0f};
    if (spec.top_k > 0 || spec.top_p < 1.0f) kept = weights.from(kept.threshold);
    if (spec.top_k > 0) kept = weights.cut(kept, [&](const Kept& some) { return some.count >= spec.top_k; });
    if (spec.top_p < 1.0f) {
        const float wanted = fmaxf(spec.top_p, 0.0f) * kept.mass;
        kept = weights.cut(kept, [&](const Kept& some) { return some.mass > wanted; });
    }
    draw_token(row, stride, kept.threshold, spec.draw, picks[blockIdx.x]);
}

// Of the model's own logits: the picked token's log probability, and the likeliest tokens, best first.
extern "C" __global__ void __launch_bounds__(1024) logprobs(
    const float* logits, int stride, int vocabulary, float scale, const Spec* specs, Pick* picks, Pick* alternatives) {
    const Spec spec = specs[blockIdx.x];
    const int picked = picks[blockIdx.x].token;
    if (spec.alternatives < 0 || picked < 0) return;
    const float* row = logits + u64(blockIdx.x) * stride;
    const auto own_best = [&](u64 below) {
        u64 best = 0;
        walk_own(row, stride, [&](int token, float logit) {
            const u64 rank = rank_of(scale * logit, token);
            if (token < vocabulary && rank < below && rank > best) best = rank;
        });
        return best;
    };
    u64 own = own_best(~u64(0));
    const float top = value_of(block_reduce(own, Largest()));
    float total = 0.0f;
    walk_own(row, stride, [&](int token, float logit) { total += token < vocabulary ? expf(scale * logit - top) : 0; });
    const float log_total = logf(block_reduce(total, Sum()));
    // By way of its rank, so that it is rounded as it is among the alternatives.
    if (threadIdx.x == 0) picks[blockIdx.x].logprob = value_of(rank_of(scale * row[picked], 0)) - top - log_total;
    for (int place = 0; place < spec.alternatives; place++) {
        if (block_reduce(own, Largest()) != own || own == 0) continue;
        alternatives[spec.first_alternative + place] = {token_of(own), value_of(own) - top - log_total};
        own = own_best(own);
    }
}
