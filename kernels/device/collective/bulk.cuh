// Collectives for large messages: between two meetings, each rank reads and writes its peers' buffers directly.
#pragma once

#include "collective/reduce.cuh"

namespace symgpu {

// A list of `count` addresses, `stride` bytes apart. With `peer_offsets`, address i lies on rank `first + i`.
struct Places {
  u8* base;
  const u64* peer_offsets;
  u64 stride;
  u32 first;
  u32 count;

  // Thread `first_thread + i` puts address i into the block's table.
  SYMGPU_FN void list(u8** table, u32 first_thread) const {
    u32 i = threadIdx.x - first_thread;
    if (i < count) table[i] = displaced(base + i * stride, peer_offsets ? peer_offsets[first + i] : 0);
  }
};

struct Bulk {
  Call call;
  Places sources;
  Places targets;
  // The length at each place.
  u64 bytes;
  // A word that is zero between launches.
  u32* tickets;
  Reduction reduction;
  // How much of each of this rank's pieces to fetch into its cache, for the peers, while the ranks meet.
  u32 warm_bytes;
  const u8* warm_base;
  u64 warm_stride;
};

// Memory would idle during the first meeting, which is a few percent of a call of some megabytes.
SYMGPU_FN void warm_cache(const Bulk& job, u32 first_thread) {
  if (threadIdx.x < first_thread) return;
  u32 threads = BULK_THREADS - first_thread;
#pragma unroll 1
  for (u32 at = (blockIdx.x * threads + threadIdx.x - first_thread) * CACHE_LINE; at < job.warm_bytes;
       at += gridDim.x * threads * CACHE_LINE) {
#pragma unroll 1
    for (u32 piece = 0; piece < job.call.team.size; piece++) prefetch(job.warm_base + piece * job.warm_stride + at);
  }
}

constexpr u32 REDUCE_TILE = BULK_THREADS * sizeof(Quad);

// Reduces the chunk at `offset` of all sources, which are aligned, and stores it in all targets.
template <class Reducer>
SYMGPU_FN void reduce_chunk(const Bulk& job, u8* const* sources, u8* const* targets, u64 offset) {
  u32 bytes = u32(lesser(job.bytes - offset, sizeof(Quad))), ranks = job.reduction.ranks;
  Reducer reducer;
#pragma unroll 1
  for (u32 first = 0; first < ranks; first += Reducer::GROUP) {
    Quad chunks[Reducer::GROUP];
#pragma unroll
    for (Quad& chunk : chunks) chunk = {{Reducer::ABSENT, Reducer::ABSENT, Reducer::ABSENT, Reducer::ABSENT}};
    if (LIKELY(bytes == sizeof(Quad))) {
#pragma unroll
      for (u32 i = 0; i < Reducer::GROUP; i++) {
        if (first + i < ranks) chunks[i] = load_whole<Quad>(sources[first + i] + offset);
      }
    } else {
#pragma unroll 1
      for (u32 rank = lesser(first + Reducer::GROUP, ranks); rank-- > first;) {
#pragma unroll
        for (u32 i = Reducer::GROUP - 1; i > 0; i--) chunks[i] = chunks[i - 1];
        chunks[0] = load_bytes<4>(sources[rank] + offset, bytes);
      }
    }
    reducer.absorb(chunks, first, job.reduction);
  }
  Quad result = reducer.finish(job.reduction);
  if (LIKELY(is_whole<Quad>(job.targets.base, bytes))) {
#pragma unroll 4
    for (u32 i = 0; i < job.targets.count; i++) store_whole(targets[i] + offset, result);
  } else {
#pragma unroll 1
    for (u32 i = 0; i < job.targets.count; i++) store_chunk(targets[i] + offset, bytes, result);
  }
}

template <class Reducer>
struct ReduceTiles {
  static SYMGPU_FN void run(const Bulk& job, u8* const* sources, u8* const* targets) {
    for_each_tile(job.tickets, gridDim.x, u32((job.bytes + REDUCE_TILE - 1) / REDUCE_TILE), [&](u32 tile) {
      u64 offset = u64(tile) * REDUCE_TILE + threadIdx.x * sizeof(Quad);
      if (offset < job.bytes) reduce_chunk<Reducer>(job, sources, targets, offset);
    });
  }
};

// Copies one source to all targets, or each of several sources to a target of its own.
struct CopyTiles {
  static SYMGPU_FN void run(const Bulk& job, u8* const* sources, u8* const* targets) {
    u32 pieces = job.sources.count;
    for_each_tile(job.tickets, gridDim.x, u32((job.bytes + COPY_TILE - 1) / COPY_TILE) * pieces, [&](u32 tile) {
      // Ranks start at different peers, so that they do not all crowd one link.
      u32 piece = (tile + job.call.team.rank) % pieces;
      u64 offset = u64(tile / pieces) * COPY_TILE;
      auto to = [&](u32 i) { return targets[piece + i] + offset; };
      u32 bytes = u32(lesser(job.bytes - offset, COPY_TILE));
      copy_tile(sources[piece] + offset, to, pieces == 1 ? job.targets.count : 1, bytes);
    });
  }
};

// With no steps, it works on this rank's memory alone and meets nobody.
template <class Tiles>
SYMGPU_FN void bulk_collective(const Bulk& job) {
  __shared__ u8* sources[MAX_RANKS];
  __shared__ u8* targets[MAX_RANKS];
  await_previous_kernel();
  Meeting meeting(job.call);
  job.sources.list(sources, 2 * MAX_RANKS);
  job.targets.list(targets, 3 * MAX_RANKS);
  warm_cache(job, 4 * MAX_RANKS);
  if (!meeting.enter()) return;
  Tiles::run(job, sources, targets);
  meeting.leave();
}

}  // namespace symgpu
