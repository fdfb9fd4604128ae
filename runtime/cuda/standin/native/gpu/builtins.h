// CUDA C++'s keywords, types and built-in functions, for a kernel file compiled by the host's compiler.
#pragma once

#include "abi.h"

#define __global__ __attribute__((flatten))
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
// With it the optimiser could move an access across a barrier, and report a race that the source does not have.
#define __restrict__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ __attribute__((used, aligned(standin::SHARED_SPACING))) static thread_local

using size_t = decltype(sizeof 0);

struct uint3 { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

#define STANDIN_AXES(query) (uint3{standin::query(0), standin::query(1), standin::query(2)})
#define threadIdx STANDIN_AXES(thread_index)
#define blockIdx STANDIN_AXES(block_index)
#define blockDim STANDIN_AXES(block_size)
#define gridDim STANDIN_AXES(grid_size)

__forceinline__ uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
__forceinline__ uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
__forceinline__ float2 make_float2(float x, float y) { return {x, y}; }
__forceinline__ float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

__forceinline__ void __syncthreads(int line = __builtin_LINE()) { standin::sync_block(line); }
__forceinline__ void __syncwarp(unsigned mask = ~0u) { standin::sync_warp(mask); }
__forceinline__ unsigned __ballot_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
    return standin::ballot(mask, predicate, line);
}

#define STANDIN_SHUFFLE(name, kind)                                                                            \
    template <class T>                                                                                         \
    __forceinline__ T name(unsigned mask, T value, int operand, int width = 32, int line = __builtin_LINE()) { \
        static_assert(sizeof(T) == 4 || sizeof(T) == 8);                                                       \
        standin::Bits bits = 0;                                                                                \
        __builtin_memcpy(&bits, &value, sizeof(T));                                                            \
        bits = standin::shuffle(standin::Shuffle::kind, mask, bits, operand, width, line);                     \
        __builtin_memcpy(&value, &bits, sizeof(T));                                                            \
        return value;                                                                                          \
    }
STANDIN_SHUFFLE(__shfl_sync, INDEX)
STANDIN_SHUFFLE(__shfl_xor_sync, XOR)
STANDIN_SHUFFLE(__shfl_up_sync, UP)
STANDIN_SHUFFLE(__shfl_down_sync, DOWN)

__forceinline__ int __ffs(int x) { return __builtin_ffs(x); }
__forceinline__ int __clz(int x) { return x ? __builtin_clz(x) : 32; }
__forceinline__ int __popc(unsigned x) { return __builtin_popcount(x); }
__forceinline__ unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
__forceinline__ float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
__forceinline__ int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
__forceinline__ float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

// A NaN loses to a number.
__forceinline__ float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
__forceinline__ float fminf(float a, float b) { return a < b || b != b ? a : b; }
__forceinline__ float fabsf(float x) { return __builtin_fabsf(x); }
__forceinline__ float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
__forceinline__ float erff(float x) { return __builtin_erff(x); }
__forceinline__ float expf(float x) { return __builtin_expf(x); }
__forceinline__ float exp2f(float x) { return __builtin_exp2f(x); }
__forceinline__ float logf(float x) { return __builtin_logf(x); }
__forceinline__ float log2f(float x) { return __builtin_log2f(x); }
__forceinline__ float sqrtf(float x) { return __builtin_sqrtf(x); }
__forceinline__ float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
__forceinline__ void sincosf(float x, float* sine, float* cosine) {
    *sine = __builtin_sinf(x);
    *cosine = __builtin_cosf(x);
}

// Overloads and no template, as in CUDA: operands of different widths are ambiguous, and mixed signs are unsigned.
#define STANDIN_MIN_MAX(Result, A, B)                                                              \
    __forceinline__ Result min(A a, B b) { return (Result)a < (Result)b ? (Result)a : (Result)b; } \
    __forceinline__ Result max(A a, B b) { return (Result)a > (Result)b ? (Result)a : (Result)b; }
#define STANDIN_WIDTH(Signed, Unsigned)         \
    STANDIN_MIN_MAX(Signed, Signed, Signed)     \
    STANDIN_MIN_MAX(Unsigned, Signed, Unsigned) \
    STANDIN_MIN_MAX(Unsigned, Unsigned, Signed) \
    STANDIN_MIN_MAX(Unsigned, Unsigned, Unsigned)
STANDIN_WIDTH(int, unsigned)
STANDIN_WIDTH(long, unsigned long)
STANDIN_WIDTH(long long, unsigned long long)
__forceinline__ float min(float a, float b) { return fminf(a, b); }
__forceinline__ float max(float a, float b) { return fmaxf(a, b); }
__forceinline__ double min(double a, double b) { return __builtin_fmin(a, b); }
__forceinline__ double max(double a, double b) { return __builtin_fmax(a, b); }
