// The all-reduce on hardware multicast: the switch sums each rank's slice, and stores it in every copy.
#include "collective/bulk.cuh"

using namespace symgpu;

// The one source and the one target are multicast addresses, and the length is whole packs.
template <class T>
struct MultimemTiles {
  static SYMGPU_FN void run(const Bulk& job, u8* const* sources, u8* const* targets) {
    for_each_tile(job.tickets, gridDim.x, u32((job.bytes + COPY_TILE - 1) / COPY_TILE), [&](u32 tile) {
      u64 first = u64(tile) * (COPY_TILE / sizeof(Pack<T>)) + threadIdx.x, end = job.bytes / sizeof(Pack<T>);
      const Pack<T>* from = reinterpret_cast<const Pack<T>*>(sources[0]) + first;
      Pack<T>* to = reinterpret_cast<Pack<T>*>(targets[0]) + first;
      Pack<T> sums[COPY_DEPTH] = {};
#pragma unroll
      for (u32 i = 0; i < COPY_DEPTH; i++) {
        if (first + i * BULK_THREADS < end) multimem::load_reduce(sums[i], from + i * BULK_THREADS, Operation::Sum);
      }
#pragma unroll
      for (u32 i = 0; i < COPY_DEPTH; i++) {
        if (job.reduction.operation == Operation::Mean) sums[i] = mean(sums[i], job.reduction);
        if (first + i * BULK_THREADS < end) multimem::store(to + i * BULK_THREADS, sums[i]);
      }
    });
  }

  static SYMGPU_FN Pack<T> mean(Pack<T> sum, Reduction how) {
    Partial<4> partial = {};
    partial.absorb<T>(bit_cast<Quad>(sum), [](float, float value) { return value; });
    return bit_cast<Pack<T>>(partial.finish<T>(how));
  }
};

#define BULK_KERNEL SYMGPU_KERNEL void __launch_bounds__(BULK_THREADS, 2)

BULK_KERNEL multimem_sum_f32(const Bulk job) { bulk_collective<MultimemTiles<float>>(job); }
BULK_KERNEL multimem_sum_f16(const Bulk job) { bulk_collective<MultimemTiles<F16>>(job); }
BULK_KERNEL multimem_sum_bf16(const Bulk job) { bulk_collective<MultimemTiles<BF16>>(job); }
