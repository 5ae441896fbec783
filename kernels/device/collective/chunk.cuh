// Moving bytes of any length and alignment, 16 at a time where they allow it.
#pragma once

#include "collective/call.cuh"

namespace symgpu {

// What one thread moves with one instruction: N words of 32 bits.
template <int N>
struct alignas(4 * N) Chunk {
  u32 word[N];
};

using Pair = Chunk<2>;
using Quad = Chunk<4>;

// The pointers below come out of tables, so the compiler cannot tell that they are global.
template <class T>
SYMGPU_FN T* global(T* at) {
#if !SYMGPU_HIP
  __builtin_assume(__isGlobal(at));
#endif
  return at;
}

template <class C>
SYMGPU_FN C load_whole(const u8* at) {
  return *global(reinterpret_cast<const C*>(at));
}

template <class C>
SYMGPU_FN void store_whole(u8* at, C chunk) {
  *global(reinterpret_cast<C*>(at)) = chunk;
}

template <class C>
SYMGPU_FN bool is_whole(const u8* at, u32 bytes) {
  return bytes >= sizeof(C) && reinterpret_cast<u64>(at) % sizeof(C) == 0;
}

// The first `bytes` bytes of a chunk, followed by zeros.
template <int N>
SYMGPU_FN Chunk<N> load_bytes(const u8* at, u32 bytes) {
  Chunk<N> chunk = {};
#pragma unroll 1
  for (u32 left = lesser(bytes, 4 * N); left-- > 0;) {
#pragma unroll
    for (int i = N - 1; i > 0; i--) chunk.word[i] = chunk.word[i] << 8 | chunk.word[i - 1] >> 24;
    chunk.word[0] = chunk.word[0] << 8 | global(at)[left];
  }
  return chunk;
}

template <int N>
SYMGPU_FN Chunk<N> load_chunk(const u8* at, u32 bytes) {
  return is_whole<Chunk<N>>(at, bytes) ? load_whole<Chunk<N>>(at) : load_bytes<N>(at, bytes);
}

template <int N>
SYMGPU_FN void store_chunk(u8* at, u32 bytes, Chunk<N> chunk) {
  if (LIKELY(is_whole<Chunk<N>>(at, bytes))) return store_whole(at, chunk);
#pragma unroll 1
  for (u32 done = 0; done < lesser(bytes, 4 * N); done++) {
    global(at)[done] = u8(chunk.word[0]);
#pragma unroll
    for (int i = 0; i < N - 1; i++) chunk.word[i] = chunk.word[i] >> 8 | chunk.word[i + 1] << 24;
    chunk.word[N - 1] >>= 8;
  }
}

constexpr u32 CACHE_LINE = 128;

// Starts to fetch a line into the device's cache.
SYMGPU_FN void prefetch(const u8* at) {
#if !SYMGPU_HIP
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
#endif
}

constexpr u32 BULK_THREADS = 512;

// A thread has this many loads in flight while it copies.
constexpr u32 COPY_DEPTH = 4;
constexpr u32 COPY_TILE = BULK_THREADS * COPY_DEPTH * sizeof(Quad);

// Copies the units of bytes `begin` to `end` of a tile.
template <class Unit, class Targets>
SYMGPU_FN void copy_units(const u8* from, Targets to, u32 count, u32 begin, u32 end) {
  constexpr u32 ROW = BULK_THREADS * sizeof(Unit);
#pragma unroll 1
  for (u32 at = begin + threadIdx.x * sizeof(Unit); at < end; at += COPY_DEPTH * ROW) {
    Unit units[COPY_DEPTH];
#pragma unroll
    for (u32 i = 0; i < COPY_DEPTH; i++) {
      if (at + i * ROW < end) units[i] = load_whole<Unit>(from + at + i * ROW);
    }
#pragma unroll 1
    for (u32 target = 0; target < count; target++) {
      u8* into = to(target) + at;
#pragma unroll
      for (u32 i = 0; i < COPY_DEPTH; i++) {
        if (at + i * ROW < end) store_whole(into + i * ROW, units[i]);
      }
    }
  }
}

// A block copies at most COPY_TILE bytes to `to(0)` up to `to(count - 1)`, which are aligned alike.
template <class Targets>
SYMGPU_FN void copy_tile(const u8* from, Targets to, u32 count, u32 bytes) {
  u32 address_bits = u32(reinterpret_cast<u64>(from) | reinterpret_cast<u64>(to(0)));
  u32 quads_end = address_bits % 16 == 0 ? bytes & ~15u : 0;
  copy_units<Quad>(from, to, count, 0, quads_end);
  if (quads_end == bytes) return;
  u32 words_end = address_bits % 4 == 0 ? bytes & ~3u : 0;
  copy_units<u32>(from, to, count, quads_end, words_end);
  copy_units<u8>(from, to, count, words_end, bytes);
}

// Calls `work` for each tile. Blocks draw tiles in order as they become free: with fixed shares they drift apart,
// which costs the memory its open rows, and the slowest block then finishes alone.
template <class Work>
SYMGPU_FN void for_each_tile(u32* tickets, u32 blocks, u32 tiles, Work work) {
  __shared__ u32 drawn[2];
  bool draws = tiles > blocks;
#pragma unroll 1
  for (u32 tile = blockIdx.x, turn = 0; tile < tiles; turn ^= 1) {
    // One ticket is drawn for each tile, so the last wraps the word back to zero.
    u32 ticket = 0;
    if (draws && threadIdx.x == 0) ticket = atomicInc(tickets, tiles - 1);
    work(tile);
    if (!draws) return;
    if (threadIdx.x == 0) drawn[turn] = blocks + ticket;
    __syncthreads();
    tile = drawn[turn];
  }
}

}  // namespace symgpu
