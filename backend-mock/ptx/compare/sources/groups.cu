// Cooperative groups and libcu++.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>

#include <cuda/atomic>
#include <cuda/barrier>

#include "common.cuh"

namespace cg = cooperative_groups;

KERNEL(grid_sync, u32, u32) { // cooperative=true block=64
  cg::grid_group grid = cg::this_grid();
  u32 x = a[me()];
  for (u32 step = 0; step < 3; ++step) {
    out[me()] = x;
    grid.sync();
    x = x * 3 + out[(me() + 100) % grid.size()];
    grid.sync();
  }
  out[me()] = x;
}

EACH(tile_reduce, int, int, cg::reduce(cg::tiled_partition<8>(cg::this_thread_block()), x, cg::greater<int>()))
EACH(tile_scan, u32, u32, cg::inclusive_scan(cg::tiled_partition<16>(cg::this_thread_block()), x))

KERNEL(tile_of_two_warps, u32, u32) {
#if __CUDA_ARCH__ >= 800
  cg::thread_block block = cg::this_thread_block();
#else
  __shared__ cg::block_tile_memory<256> memory;
  cg::thread_block block = cg::this_thread_block(memory);
#endif
  out[me()] = cg::reduce(cg::tiled_partition<64>(block), a[me()], cg::plus<u32>());
}

KERNEL(labeled_groups, u32, u32) {
  auto group = cg::labeled_partition(cg::tiled_partition<32>(cg::this_thread_block()), int(a[me()] % 3));
  out[me()] = cg::reduce(group, b[me()], cg::plus<u32>()) + group.thread_rank() + group.shfl(c[me()], 0);
}

KERNEL(aggregated_count, u32, u32) {
  if (a[me()] % 3 == 0) return;
  auto group = cg::coalesced_threads();
  if (group.thread_rank() == 0) atomicAdd(out, group.size());
}

KERNEL(copy_async, u32, u32) {
  alignas(16) __shared__ u32 tile[512];
  auto block = cg::this_thread_block();
  cg::memcpy_async(block, tile, a + 512 * blockIdx.x, cuda::aligned_size_t<16>(sizeof tile));
  cg::wait(block);
  out[me()] = tile[threadIdx.x] + tile[511 - threadIdx.x];
}

KERNEL(scoped_atomics, u32, u32) { // block=32
  cuda::atomic_ref<u32, cuda::thread_scope_device> turn(out[0]);
  cuda::atomic_ref<u32, cuda::thread_scope_system>(out[1]).fetch_max(a[me()], cuda::memory_order_acq_rel);
  if (threadIdx.x != 0) return;
  for (u32 tries = 0; tries < 10000000 && turn.load(cuda::memory_order_acquire) != blockIdx.x; ++tries) {
  }
  out[2] = out[2] * 5 + b[blockIdx.x];
  turn.store(blockIdx.x + 1);
}

KERNEL(split_barrier, u32, u32) { // block=96
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  __shared__ u32 tile[96];
  if (threadIdx.x == 0) init(&barrier, 96);
  __syncthreads();
  u32 x = a[me()];
  for (u32 step = 0; step < 3; ++step) {
    tile[threadIdx.x] = x;
    auto token = barrier.arrive();
    x *= 7;
    barrier.wait(cuda::std::move(token));
    x += tile[95 - threadIdx.x];
    barrier.arrive_and_wait();
  }
  out[me()] = x;
}
