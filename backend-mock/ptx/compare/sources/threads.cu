// Threads that work together: shared memory, barriers, warp collectives, atomics and locks.
#include "common.cuh"

constexpr u32 ALL = 0xffffffff;

KERNEL(tree_sum, float, float) { // in=f32.moderate out=f32
  __shared__ float tile[256];
  tile[threadIdx.x] = a[me()];
  for (u32 step = 128; step; step /= 2) {
    __syncthreads();
    if (threadIdx.x < step) tile[threadIdx.x] += tile[threadIdx.x + step];
  }
  if (threadIdx.x == 0) out[blockIdx.x] = tile[0];
}

KERNEL(transpose_tile, u32, u32) { // grid=2,2 block=16,16
  __shared__ u32 tile[16][17];
  tile[threadIdx.y][threadIdx.x] = a[(blockIdx.y * 16 + threadIdx.y) * 32 + blockIdx.x * 16 + threadIdx.x];
  __syncthreads();
  out[(blockIdx.x * 16 + threadIdx.y) * 32 + blockIdx.y * 16 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}

KERNEL(tiled_matmul, float, float) { // in=f32.moderate out=f32 grid=2,2 block=16,16
  __shared__ float left[16][16], right[16][16];
  u32 x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
  float sum = 0;
  for (u32 k = 0; k < 64; k += 16) {
    left[y][x] = a[row * 64 + k + x];
    right[y][x] = b[(k + y) * 32 + column];
    __syncthreads();
    for (u32 j = 0; j < 16; ++j) sum = fmaf(left[y][j], right[j][x], sum);
    __syncthreads();
  }
  out[row * 32 + column] = sum;
}

KERNEL(bitonic_sort, int, int) { // shared=1024
  extern __shared__ int keys[];
  __shared__ char marker[3];
  u32 t = threadIdx.x;
  keys[t] = a[me()];
  if (t < 3) marker[t] = t;
  for (u32 size = 2; size <= 256; size *= 2) {
    for (u32 stride = size / 2; stride; stride /= 2) {
      __syncthreads();
      int mine = keys[t], other = keys[t ^ stride];
      __syncthreads();
      keys[t] = !(t & size) == !(t & stride) ? min(mine, other) : max(mine, other);
    }
  }
  out[me()] = keys[t] ^ marker[t % 3];
}

KERNEL(histogram, u32, u32) {
  __shared__ u32 bins[64];
  if (threadIdx.x < 64) bins[threadIdx.x] = 0;
  __syncthreads();
  for (u32 i = me(); i < 5000; i += 1024) atomicAdd(&bins[a[i] % 61], 1);
  __syncthreads();
  if (threadIdx.x < 64) atomicAdd(&out[threadIdx.x], bins[threadIdx.x]);
}

EACH(block_votes, u32, u32, __syncthreads_count(x & 1) + 1000 * __syncthreads_and(y != 3) + 2000 * __syncthreads_or(z == 7)) // block=200

KERNEL(warp_scan, u64, u64) { // in=u64 out=u64
  u64 sum = a[me()];
  for (u32 step = 1; step < 32; step *= 2) {
    u64 below = __shfl_up_sync(ALL, sum, step);
    if (threadIdx.x % 32 >= step) sum += below;
  }
  out[me()] = sum;
}

EACH(segment_shuffles, u32, u32, __shfl_sync(ALL, x, y, 8) + __shfl_down_sync(ALL, y, 3, 16) * __shfl_xor_sync(ALL, z, 5, 4))

KERNEL(compact_warp, u32, u32) {
  u32 x = a[me()], kept = __ballot_sync(ALL, x % 3 == 0), lane = threadIdx.x % 32;
  if (x % 3 == 0) out[me() - lane + __popc(kept & ((1u << lane) - 1))] = x + __shfl_sync(kept, x, __ffs(kept) - 1);
}

KERNEL(shuffle_across_branches, u32, u32) {
  u32 x = a[me()];
  if (x & 1) {
    out[me()] = __shfl_xor_sync(ALL, x * 3, 1) + b[me()];
  } else {
    out[me() + 1024] = __shfl_xor_sync(ALL, x + 9, 1);
  }
}

EACH(match_keys, u32, u32, __match_any_sync(ALL, x % 5) + __any_sync(ALL, y == 1) + 2 * __all_sync(ALL, z != 2))

KERNEL(warp_exchange, u32, u32) { // block=48
  __shared__ u32 tile[48];
  u32 mask = threadIdx.x < 32 ? ALL : 0xffff;
  tile[threadIdx.x] = a[me()];
  __syncwarp(mask);
  out[me()] = tile[threadIdx.x ^ 7];
}

KERNEL(integer_atomics, u32, u32) {
  u32 x = a[me()];
  atomicMin(reinterpret_cast<int*>(out), int(x));
  atomicMax(out + 1, x);
  atomicXor(out + 2, x);
  atomicOr(out + 3 + x % 4, 1u << (b[me()] & 31));
  atomicInc(out + 8, 100);
  atomicDec(out + 9, 77);
  atomicSub(out + 10, x);
  atomicAdd_system(out + 11, x);
  atomicAdd_block(out + 16 + blockIdx.x, x);
  atomicAdd(reinterpret_cast<u64*>(out + 12), u64(x) << 7);
}

KERNEL(float_atomics, float, float) { // in=f32.small out=f32
  atomicAdd(out + threadIdx.x % 5, a[me()]);
  atomicAdd(reinterpret_cast<double*>(out + 8), double(b[me()]));
}

KERNEL(swap_loop, u32, u32) { // grid=2 block=64
  u32 seen = 0, expected;
  do {
    expected = seen;
    seen = atomicCAS(out, expected, expected * (a[me()] | 1) + (a[me()] | 1) - 1);
  } while (seen != expected);
}

KERNEL(spin_lock, u32, u32) { // grid=2 block=40
  for (u32 tries = 0; tries < 10000000; ++tries) {
    if (atomicCAS(out, 0, 1) != 0) continue;
    __threadfence();
    volatile u32* total = out + 1;
    *total = *total + a[me()];
    __threadfence();
    atomicExch(out, 0);
    break;
  }
}

KERNEL(last_block_sums, u32, u32) {
  __shared__ bool last;
  out[8 + me()] = a[me()] ^ b[me()];
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) last = atomicAdd(out, 1) == gridDim.x - 1;
  __syncthreads();
  for (u32 i = threadIdx.x; last && i < 1024; i += 256) atomicAdd(out + 1, const_cast<volatile u32*>(out)[8 + i]);
}

KERNEL(chain_of_blocks, u32, u32) { // block=32
  volatile u32* cells = out;
  u32 block = gridDim.x - 1 - blockIdx.x;
  for (u32 tries = 0; tries < 10000000 && cells[0] != block; ++tries) __nanosleep(20);
  __threadfence();
  cells[32 + threadIdx.x] = cells[32 + threadIdx.x] * 31 + a[me()];
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) cells[0] = block + 1;
}

KERNEL(named_barriers, u32, u32) { // block=96
  __shared__ u32 tile[32];
  u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (warp == 0) {
    tile[lane] = a[me()];
    asm volatile("bar.arrive 1, 64;" ::: "memory");
  } else if (warp == 2) {
    asm volatile("bar.sync 1, 64;" ::: "memory");
    out[me()] = tile[31 - lane];
  }
}
