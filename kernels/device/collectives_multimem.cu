// Collectives on hardware multicast (NVLS): the switch sums the ranks' copies, and stores to all of them at once.
#include "collective/direct.cuh"
#include "collective/pipeline.cuh"

using namespace symgpu;

SYMGPU_FN void multicast_store(u8* at, Quad quad) { multimem::store(reinterpret_cast<Quad*>(at), quad); }

template <class T>
SYMGPU_FN Quad multicast_sum(const u8* at) {
  Pack<T> sum;
  multimem::load_reduce(sum, reinterpret_cast<const Pack<T>*>(at), Operation::Sum);
  return bit_cast<Quad>(sum);
}

// Turns the switch's sum into a mean. Where the sum has overflowed, this adds up the copies itself, which lie
// at `offset` from `copies[rank]`.
template <class T>
SYMGPU_FN Quad mean_of(Quad sum, Reduction how, const Addresses& copies, u64 offset) {
  bool fits = true;
  Partial<4>{}.absorb<T>(sum, [&](float, float value) { return fits &= is_finite(value), value; });
  FloatSum<T, 4, 1> reducer;
#pragma unroll 1
  for (u32 rank = 0; rank < (fits ? 1 : how.ranks); rank++) {
    Quad quad[1] = {fits ? sum : load_whole<Quad>(copies[rank] + offset)};
    reducer.absorb(quad, rank, how);
  }
  return reducer.finish(how);
}

// The all-reduce on multicast buffers. The one target is a multicast address, and the length is whole quads. The
// sources are the ranks' copies, and `multicast_source` stands for them all.
template <class T>
struct MulticastTiles {
  static constexpr bool REDUCES = true;

  static SYMGPU_FN void run(const Direct& job, u8* const*, u8* const*) {
    constexpr u32 ROW = TILE_THREADS * sizeof(Quad);
    for_each_tile(job.tickets, gridDim.x, u32((job.bytes + COPY_TILE - 1) / COPY_TILE), [&](u32 tile) {
      u64 first = u64(tile) * COPY_TILE + threadIdx.x * sizeof(Quad);
      Quad sums[COPY_DEPTH] = {};
#pragma unroll
      for (u32 i = 0; i < COPY_DEPTH; i++) {
        if (first + i * ROW < job.bytes) sums[i] = multicast_sum<T>(job.multicast_source + first + i * ROW);
      }
      if (LIKELY(job.reduction.operation != Operation::Mean)) {
#pragma unroll
        for (u32 i = 0; i < COPY_DEPTH; i++) {
          if (first + i * ROW < job.bytes) multicast_store(job.targets.base + first + i * ROW, sums[i]);
        }
        return;
      }
#pragma unroll 1
      for (u64 at = first; at < lesser(job.bytes, first + COPY_DEPTH * ROW); at += ROW) {
        multicast_store(job.targets.base + at, mean_of<T>(sums[0], job.reduction, job.sources, at));
#pragma unroll
        for (u32 i = 1; i < COPY_DEPTH; i++) sums[i - 1] = sums[i];
      }
    });
  }
};

// All-gather and broadcast through multicast scratch memory. The cells that slices are sent to are multicast addresses.
struct MulticastCopy : UnicastCopy {
  static SYMGPU_FN void send(u8* cell, Quad quad) { multicast_store(cell, quad); }

  // The cells are used through both kinds of address.
  static SYMGPU_FN void tick_fence() { multicast_fence(); }
};

// All-reduce and reduce-scatter through multicast scratch memory. Each rank sends every slice to its own cells.
template <class T>
struct MulticastReduce : UnicastCopy {
  static constexpr bool REDUCES = true;

  static SYMGPU_FN Quad reduce(const Pipeline& job, u32 in_cell, const u8*, u32) {
    Quad sum = multicast_sum<T>(job.multicast_cell + in_cell);
    return job.reduction.operation == Operation::Mean ? mean_of<T>(sum, job.reduction, job.reduce_cells, in_cell) : sum;
  }

  static SYMGPU_FN void send_result(u8* cell, Quad quad) { multicast_store(cell, quad); }
  static SYMGPU_FN void tick_fence() { multicast_fence(); }
};

#define TILE_KERNEL SYMGPU_KERNEL void __launch_bounds__(TILE_THREADS, 2)

#define SUM_KERNELS(name, T)                                                                          \
  TILE_KERNEL multimem_sum_##name(const Direct job) { direct_collective<MulticastTiles<T>>(job); } \
  TILE_KERNEL multimem_pipeline_sum_##name(const Pipeline job) { pipeline<MulticastReduce<T>>(job); }

SUM_KERNELS(f32, float)
SUM_KERNELS(f16, F16)
SUM_KERNELS(bf16, BF16)

TILE_KERNEL multimem_pipeline_copy(const Pipeline job) { pipeline<MulticastCopy>(job); }
