// CUB's warp primitives.
#include <cub/warp/warp_exchange.cuh>
#include <cub/warp/warp_load.cuh>
#include <cub/warp/warp_merge_sort.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>
#include <cub/warp/warp_store.cuh>

#include "common.cuh"

template <class Primitive, int Lanes>
__device__ Primitive in_warp() {
  __shared__ typename Primitive::TempStorage storage[256 / Lanes];
  return Primitive(storage[threadIdx.x / Lanes]);
}

struct Larger {
  template <class T>
  __device__ T operator()(T x, T y) const { return x < y ? y : x; }
};
struct Less {
  __device__ bool operator()(int x, int y) const { return x < y; }
};

template <class T, int Lanes>
__device__ T sum(T x) {
  T total = in_warp<cub::WarpReduce<T, Lanes>, Lanes>().Sum(x);
  return threadIdx.x % Lanes ? T() : total;
}

EACH(warp_sum_words, u32, u32, sum<u32, 32>(x))
EACH(warp_sum_singles, float, float, sum<float, 32>(x)) // in=f32.moderate out=f32
EACH(warp_sum_doubles, double, double, sum<double, 8>(x)) // in=f64.moderate out=f64
EACH(warp_sum_longs, u64, u64, sum<u64, 16>(x)) // in=u64 out=u64
EACH(warp_sum_odd_width, u32, u32, sum<u32, 7>(x)) // block=7

KERNEL(warp_partial_maximum, int, int) {
  int largest = in_warp<cub::WarpReduce<int>, 32>().Reduce(a[me()], Larger(), 19);
  if (threadIdx.x % 32 == 0) out[me()] = largest;
}

KERNEL(warp_segmented_sum, u32, u32) {
  bool head = b[me()] % 5 == 0;
  u32 total = in_warp<cub::WarpReduce<u32>, 32>().HeadSegmentedSum(a[me()], head);
  if (head) out[me()] = total;
}

KERNEL(warp_inclusive_sum, float, float) { // in=f32.moderate out=f32
  in_warp<cub::WarpScan<float>, 32>().InclusiveSum(a[me()], out[me()]);
}

KERNEL(warp_exclusive_maximum, i64, i64) { // in=u64 out=u64
  in_warp<cub::WarpScan<i64, 16>, 16>().ExclusiveScan(a[me()], out[me()], i64(-5), Larger());
}

KERNEL(warp_merge_sort, int, int) {
  int keys[3] = {a[me()], b[me()], c[me()]};
  in_warp<cub::WarpMergeSort<int, 3, 16>, 16>().Sort(keys, Less());
  for (int k = 0; k < 3; ++k) out[3 * me() + k] = keys[k];
}

KERNEL(warp_transpose, u32, u32) {
  u32 items[4], striped[4], first = me() / 32 * 128;
  in_warp<cub::WarpLoad<u32, 4, cub::WARP_LOAD_VECTORIZE>, 32>().Load(a + first, items);
  in_warp<cub::WarpExchange<u32, 4>, 32>().BlockedToStriped(items, striped);
  in_warp<cub::WarpStore<u32, 4, cub::WARP_STORE_TRANSPOSE>, 32>().Store(out + first, striped);
}
