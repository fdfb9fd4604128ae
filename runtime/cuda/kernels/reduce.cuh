// Reductions in a fixed order. Every thread must take part, and each gets the result.
#ifndef ROUSE_REDUCE_CUH
#define ROUSE_REDUCE_CUH

#include "common.cuh"

struct Sum {
    template <class T>
    __device__ __forceinline__ T operator()(T a, T b) const { return a + b; }
};

struct Largest {
    template <class T>
    __device__ __forceinline__ T operator()(T a, T b) const { return a > b ? a : b; }
};

// Over each run of `LANES` lanes.
template <int LANES = WARP, class T, class Operation>
__device__ __forceinline__ T warp_reduce(T value, Operation operation) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = operation(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// The block is whole warps, and zero is neutral for `operation`.
template <class T, class Operation>
__device__ __forceinline__ T block_reduce(T value, Operation operation) {
    __shared__ T of_warps[WARP];
    const unsigned lane = threadIdx.x % WARP;
    value = warp_reduce(value, operation);
    if (blockDim.x == WARP) return value;
    // Others may still be reading the last reduction.
    __syncthreads();
    if (lane == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_reduce(lane < blockDim.x / WARP ? of_warps[lane] : T(0), operation);
}

#endif
