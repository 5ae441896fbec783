// CUB's block primitives.
#include <cub/block/block_adjacent_difference.cuh>
#include <cub/block/block_discontinuity.cuh>
#include <cub/block/block_exchange.cuh>
#include <cub/block/block_histogram.cuh>
#include <cub/block/block_load.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_shuffle.cuh>
#include <cub/block/block_store.cuh>

#include "common.cuh"

template <class Primitive>
__device__ Primitive in_block() {
  __shared__ typename Primitive::TempStorage storage;
  return Primitive(storage);
}

// Gives each thread four consecutive items to change.
template <class T, class Change>
__device__ void with_items(const T* in, T* out, Change change) {
  T items[4];
  for (int k = 0; k < 4; ++k) items[k] = in[4 * me() + k];
  change(items);
  for (int k = 0; k < 4; ++k) out[4 * me() + k] = items[k];
}

template <class T, cub::BlockReduceAlgorithm Algorithm, int Threads = 256>
__device__ T sum(T x) {
  T total = in_block<cub::BlockReduce<T, Threads, Algorithm>>().Sum(x);
  return threadIdx.x ? T() : total;
}

EACH(block_sum_by_warps, float, float, sum<float, cub::BLOCK_REDUCE_WARP_REDUCTIONS>(x)) // in=f32.moderate out=f32
EACH(block_sum_raking, double, double, sum<double, cub::BLOCK_REDUCE_RAKING>(x)) // in=f64.moderate out=f64
EACH(block_sum_commutative, u32, u32, sum<u32, cub::BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY>(x))
EACH(block_sum_ragged, u64, u64, sum<u64, cub::BLOCK_REDUCE_WARP_REDUCTIONS, 100>(x)) // in=u64 out=u64 block=100

KERNEL(block_scan_raking, u32, u32) {
  with_items(a, out, [](auto& v) { in_block<cub::BlockScan<u32, 256>>().ExclusiveSum(v, v); });
}

KERNEL(block_scan_memoized, u64, u64) { // in=u64 out=u64
  using Scan = cub::BlockScan<u64, 256, cub::BLOCK_SCAN_RAKING_MEMOIZE>;
  with_items(a, out, [](auto& v) { in_block<Scan>().InclusiveSum(v, v); });
}

KERNEL(block_scan_by_warps, float, float) { // in=f32.moderate out=f32
  using Scan = cub::BlockScan<float, 256, cub::BLOCK_SCAN_WARP_SCANS>;
  with_items(a, out, [](auto& v) { in_block<Scan>().InclusiveSum(v, v); });
}

KERNEL(block_radix_sort, int, int) {
  with_items(a, out, [](auto& v) { in_block<cub::BlockRadixSort<int, 256, 4>>().Sort(v); });
}

KERNEL(block_radix_sort_pairs, float, float) { // in=f32 out=f32 block=64
  with_items(a, out, [&](auto& keys) {
    with_items(b, out + 4096, [&](auto& values) {
      in_block<cub::BlockRadixSort<float, 64, 4, float>>().SortDescending(keys, values);
    });
  });
}

KERNEL(block_merge_sort, u64, u64) { // in=u64 out=u64 block=128
  auto less = [](u64 x, u64 y) { return x < y; };
  with_items(a, out, [&](auto& v) { in_block<cub::BlockMergeSort<u64, 128, 4>>().Sort(v, less); });
}

KERNEL(block_exchange, u16, u16) { // in=u16 out=u16
  with_items(a, out, [](auto& v) { in_block<cub::BlockExchange<u16, 256, 4>>().StripedToBlocked(v, v); });
}

KERNEL(block_load_store, u32, u32) {
  u32 items[5], first = blockIdx.x * 1280;
  in_block<cub::BlockLoad<u32, 256, 5, cub::BLOCK_LOAD_WARP_TRANSPOSE>>().Load(a + first, items, 1001, 9u);
  items[1] += items[4];
  in_block<cub::BlockStore<u32, 256, 5, cub::BLOCK_STORE_TRANSPOSE>>().Store(out + first, items, 1200);
}

KERNEL(block_histogram_by_sort, u8, u32) { // in=u8
  u8 samples[2] = {a[me()], b[me()]};
  in_block<cub::BlockHistogram<u8, 256, 2, 256, cub::BLOCK_HISTO_SORT>>().Histogram(samples, out + 256 * blockIdx.x);
}

KERNEL(block_discontinuity, u32, u32) {
  with_items(a, out, [](auto& v) {
    u32 heads[4];
    in_block<cub::BlockDiscontinuity<u32, 256>>().FlagHeads(heads, v, [](u32 x, u32 y) { return (x ^ y) & 1; });
    for (int k = 0; k < 4; ++k) v[k] = heads[k];
  });
}

KERNEL(block_differences, u32, u32) {
  auto minus = [](u32 x, u32 y) { return x - y; };
  with_items(a, out, [&](auto& v) { in_block<cub::BlockAdjacentDifference<u32, 256>>().SubtractLeft(v, v, minus); });
}

KERNEL(block_rotate, u32, u32) {
  in_block<cub::BlockShuffle<u32, 256>>().Rotate(a[me()], out[me()], 37);
}
