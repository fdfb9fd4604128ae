// Kernels that test the stand-in. Most are correct when `flaw` is 0, so that a test sees both sides of a check.
// `data` is 1024 bytes of device memory.

extern "C" __global__ void __launch_bounds__(2 * (64 + 64)) number(unsigned* data, int flaw) {
    const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    data[index + flaw] = index;
}

extern "C" __global__ void read_vector(unsigned* data, int flaw) {
    const uint4 four = *reinterpret_cast<const uint4*>(data + 4 + flaw);
    if (threadIdx.x == 0) data[0] = four.y;
}

extern "C" __global__ void fill_shared(unsigned* data, int flaw) {
    __shared__ unsigned first[64], second[64];
    unsigned* volatile opaque = first;
    opaque[threadIdx.x + flaw] = second[threadIdx.x] = 1;
    data[threadIdx.x] = opaque[threadIdx.x + flaw] + second[threadIdx.x];
}

extern "C" __global__ void read_fresh(unsigned* data, int) {
    __shared__ unsigned values[64];
    data[blockIdx.x * 64 + threadIdx.x] = values[threadIdx.x] & data[255];
    values[threadIdx.x] = 0;
}

// Flaw 1 drops the barrier after the writes, 2 the one after the reads, and 3 makes do with the warp's.
extern "C" __global__ void reverse(unsigned* data, int flaw) {
    __shared__ unsigned short values[64];
    for (int round = 0; round < 2; round++) {
        values[threadIdx.x] = threadIdx.x;
        if (flaw == 3) __syncwarp();
        if (flaw != 1 && flaw != 3) __syncthreads();
        data[threadIdx.x] = values[63 - threadIdx.x];
        if (flaw != 2) __syncthreads();
    }
}

extern "C" __global__ void swap_in_warp(unsigned* data, int flaw) {
    __shared__ unsigned values[64];
    values[threadIdx.x] = threadIdx.x;
    if (!flaw) __syncwarp();
    data[threadIdx.x] = values[threadIdx.x ^ 1];
}

// Flaw 1 waits for one group too few, 2 does not commit, and 3 drops the barrier.
extern "C" __global__ void stage(unsigned* data, int flaw) {
    __shared__ uint4 staged[64];
    copy_async(&staged[threadIdx.x], data + 4 * threadIdx.x, threadIdx.x % 2);
    if (flaw != 2) copy_commit();
    flaw == 1 ? copy_wait<1>() : copy_wait<0>();
    if (flaw != 3) __syncthreads();
    data[threadIdx.x] = staged[63 - threadIdx.x].x;
}

// The threads below `flaw` take another way.
extern "C" __global__ void split_barrier(unsigned*, int flaw) {
    if (int(threadIdx.x) < flaw) {
        __syncthreads();
    } else {
        __syncthreads();
    }
}

extern "C" __global__ void split_shuffle(unsigned* data, int flaw) {
    if (int(threadIdx.x) >= flaw) data[threadIdx.x] = __shfl_xor_sync(~0u, threadIdx.x, 1);
    __syncthreads();
}

extern "C" __global__ void short_warp(unsigned* data, int flaw) {
    if (int(threadIdx.x) < flaw) return;
    float d[4] = {};
    const unsigned a[4] = {};
    mma_16x8x16(d, a, 0, 0);
    data[threadIdx.x] = d[0];
}

extern "C" __global__ void exchange(unsigned* data, int) {
    const unsigned lane = threadIdx.x;
    data[lane] = __shfl_sync(~0u, lane, 37);
    data[32 + lane] = __shfl_xor_sync(~0u, (unsigned long long)lane << 32, 5) >> 32;
    data[64 + lane] = __shfl_up_sync(~0u, double(lane), 3);
    data[96 + lane] = __ballot_sync(~0u, lane % 4 == 1);
    data[128 + lane] = pack_bf16(1.0f + lane / 256.0f, -2.0f);
}

// Multiplies two row-major 16x16 matrices, `rounds` times over, and adds up the products.
extern "C" __global__ void multiply(const uint4* a, const uint4* b, int rounds, float* product) {
    __shared__ uint4 tiles[2][32];
    const int lane = threadIdx.x;
    tiles[0][lane] = a[lane], tiles[1][lane] = b[lane];
    __syncwarp();
    float d[2][4] = {};
    for (int round = 0; round < rounds; round++) {
        unsigned left[4], right[4];
        load_matrices(left, &tiles[0][lane % 16 * 2 + lane / 16]);
        load_matrices_transposed(right, &tiles[1][lane % 16 * 2 + lane / 16]);
        mma_16x8x16(d[0], left, right[0], right[1]);
        mma_16x8x16(d[1], left, right[2], right[3]);
    }
    for (int i = 0; i < 8; i++) {
        product[(lane / 4 + i % 4 / 2 * 8) * 16 + i / 4 * 8 + lane % 4 * 2 + i % 2] = d[i / 4][i % 4];
    }
}
