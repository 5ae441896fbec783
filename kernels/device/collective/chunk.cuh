// Loads, stores and copies of any length and alignment, 16 bytes at a time where the addresses allow it.
#pragma once

#include "symgpu.cuh"

#define LIKELY SYMGPU_LIKELY

namespace symgpu {

using namespace detail;

template <class C>
SYMGPU_FN C load_whole(const u8* at) {
  return *global(reinterpret_cast<const C*>(at));
}

template <class C>
SYMGPU_FN void store_whole(u8* at, C chunk) {
  *global(reinterpret_cast<C*>(at)) = chunk;
}

// The streaming forms mark the line as the first to evict, so that a long message does not push the scratch memory
// out of the L2 cache.
SYMGPU_FN Quad load_streaming(const u8* at) {
#if SYMGPU_HIP
  return load_whole<Quad>(at);
#else
  Quad quad;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(quad.word[0]), "=r"(quad.word[1]), "=r"(quad.word[2]), "=r"(quad.word[3])
               : "l"(at)
               : "memory");
  return quad;
#endif
}

SYMGPU_FN void store_streaming(u8* at, Quad quad) {
#if SYMGPU_HIP
  store_whole(at, quad);
#else
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(quad.word[0]), "r"(quad.word[1]),
               "r"(quad.word[2]), "r"(quad.word[3])
               : "memory");
#endif
}

template <class C>
SYMGPU_FN bool is_aligned(const u8* at) {
  return reinterpret_cast<u64>(at) % sizeof(C) == 0;
}

template <class C>
SYMGPU_FN bool is_whole(const u8* at, u32 bytes) {
  return bytes >= sizeof(C) && is_aligned<C>(at);
}

// How many of a quad's bytes at `offset` lie before `end`.
SYMGPU_FN u32 bytes_before(u64 end, u64 offset) { return offset < end ? u32(lesser(end - offset, sizeof(Quad))) : 0; }

// The first `bytes` bytes of a chunk, followed by zeros.
template <int N>
SYMGPU_FN Chunk<N> load_chunk(const u8* at, u32 bytes) {
  if (is_whole<Chunk<N>>(at, bytes)) return load_whole<Chunk<N>>(at);
  Chunk<N> chunk = {};
  if (N > 2 && bytes >= sizeof(chunk) && is_aligned<u32>(at)) {
#pragma unroll
    for (int i = 0; i < N; i++) chunk.word[i] = load_whole<u32>(at + 4 * i);
    return chunk;
  }
#pragma unroll 1
  for (u32 left = lesser(bytes, 4 * N); left-- > 0;) {
#pragma unroll
    for (int i = N - 1; i > 0; i--) chunk.word[i] = chunk.word[i] << 8 | chunk.word[i - 1] >> 24;
    chunk.word[0] = chunk.word[0] << 8 | global(at)[left];
  }
  return chunk;
}

// Stores the first `bytes` bytes of a chunk.
template <int N>
SYMGPU_FN void store_chunk(u8* at, u32 bytes, Chunk<N> chunk) {
  if (LIKELY(is_whole<Chunk<N>>(at, bytes))) return store_whole(at, chunk);
  if (N > 2 && bytes >= sizeof(chunk) && is_aligned<u32>(at)) {
#pragma unroll
    for (int i = 0; i < N; i++) store_whole(at + 4 * i, chunk.word[i]);
    return;
  }
#pragma unroll 1
  for (u32 done = 0; done < lesser(bytes, 4 * N); done++) {
    global(at)[done] = u8(chunk.word[0]);
#pragma unroll
    for (int i = 0; i < N - 1; i++) chunk.word[i] = chunk.word[i] >> 8 | chunk.word[i + 1] << 24;
    chunk.word[N - 1] >>= 8;
  }
}

// Sets `chunks[i] = load(i)` for the first `count`, with only one copy of `load` in the code. It is for rare cases.
// Registers cannot be indexed at run time, so the chunks shift up by one for each load.
template <u32 N, class Load>
SYMGPU_FN void load_one_by_one(Quad (&chunks)[N], u32 count, Load load) {
#pragma unroll 1
  for (u32 index = lesser(count, N); index-- > 0;) {
#pragma unroll
    for (u32 i = N - 1; i > 0; i--) chunks[i] = chunks[i - 1];
    chunks[0] = load(index);
  }
}

// Fills a range with POISON. Each of `threads` threads calls it with its own number.
SYMGPU_FN void poison(u8* at, u64 bytes, u32 thread, u32 threads) {
  u64 head = lesser(-reinterpret_cast<u64>(at) % sizeof(Quad), bytes), quads = (bytes - head) / sizeof(Quad);
#pragma unroll 1
  for (u64 quad = thread; quad < quads; quad += threads) store_whole(at + head + quad * sizeof(Quad), quad_of(POISON));
#pragma unroll 1
  for (u64 byte = thread; byte < bytes - quads * sizeof(Quad); byte += threads) {
    global(at)[byte < head ? byte : byte + quads * sizeof(Quad)] = u8(POISON);
  }
}

constexpr u32 CACHE_LINE = 128;

// Starts to fetch a line into the L2 cache.
SYMGPU_FN void prefetch(const u8* at) {
#if !SYMGPU_HIP
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
#endif
}

// The size of a block that works on tiles.
constexpr u32 TILE_THREADS = 512;

// A thread has this many loads in flight while it copies.
constexpr u32 COPY_DEPTH = 4;
constexpr u32 COPY_TILE = TILE_THREADS * COPY_DEPTH * sizeof(Quad);

// Which ends of a copy take the streaming forms, where it moves quads.
struct Streaming {
  bool source;
  bool targets;
};

template <class Unit>
SYMGPU_FN Unit load_unit(const u8* at, bool streams) {
  if constexpr (sizeof(Unit) == sizeof(Quad)) {
    if (streams) return load_streaming(at);
  }
  return load_whole<Unit>(at);
}

template <class Unit>
SYMGPU_FN void store_unit(u8* at, Unit unit, bool streams) {
  if constexpr (sizeof(Unit) == sizeof(Quad)) {
    if (streams) return store_streaming(at, unit);
  }
  store_whole(at, unit);
}

// Copies the units of bytes `begin` to `end` of a tile.
template <class Unit, class Targets>
SYMGPU_FN void copy_units(const u8* from, Targets to, u32 count, u32 begin, u32 end, Streaming streaming = {}) {
  constexpr u32 ROW = TILE_THREADS * sizeof(Unit);
#pragma unroll 1
  for (u32 at = begin + threadIdx.x * sizeof(Unit); at < end; at += COPY_DEPTH * ROW) {
    Unit units[COPY_DEPTH];
    // Left undefined, a skipped load's registers may seem busy to the assembler, which then makes one load wait for the rest.
#pragma unroll
    for (u32 i = 0; sizeof(Unit) == sizeof(Quad) && i < COPY_DEPTH; i++) units[i] = {};
    auto load = [&](bool streams) {
#pragma unroll
      for (u32 i = 0; i < COPY_DEPTH; i++) {
        if (at + i * ROW < end) units[i] = load_unit<Unit>(from + at + i * ROW, streams);
      }
    };
    // With a choice for each load, every one would wait for the one before.
    streaming.source ? load(true) : load(false);
#pragma unroll 1
    for (u32 target = 0; target < count; target++) {
      u8* into = to(target) + at;
#pragma unroll
      for (u32 i = 0; i < COPY_DEPTH; i++) {
        if (at + i * ROW < end) store_unit(into + i * ROW, units[i], streaming.targets);
      }
    }
  }
}

// A block copies at most COPY_TILE bytes to `to(0)` up to `to(count - 1)`, which are aligned alike.
template <class Targets>
SYMGPU_FN void copy_tile(const u8* from, Targets to, u32 count, u32 bytes, Streaming streaming = {}) {
  u32 address_bits = u32(reinterpret_cast<u64>(from) | reinterpret_cast<u64>(to(0)));
  u32 quads_end = address_bits % 16 == 0 ? bytes & ~15u : 0;
  copy_units<Quad>(from, to, count, 0, quads_end, streaming);
  if (quads_end == bytes) return;
  u32 words_end = address_bits % 4 == 0 ? bytes & ~3u : 0;
  copy_units<u32>(from, to, count, quads_end, words_end);
  copy_units<u8>(from, to, count, words_end, bytes);
}

// Calls `work` for each tile. Blocks claim tiles in order from the counter `tickets`, which is zero between launches.
// With fixed shares the blocks drift apart, which costs DRAM row hits, and the slowest block then finishes alone.
template <class Work>
SYMGPU_FN void for_each_tile(u32* tickets, u32 blocks, u32 tiles, Work work) {
  __shared__ u32 claimed[2];
  bool claims = tiles > blocks;
#pragma unroll 1
  for (u32 tile = blockIdx.x, turn = 0; tile < tiles; turn ^= 1) {
    // One ticket is taken for each tile, so the last wraps the word back to zero.
    u32 ticket = 0;
    if (claims && threadIdx.x == 0) ticket = atomicInc(tickets, tiles - 1);
    work(tile);
    if (!claims) return;
    if (threadIdx.x == 0) claimed[turn] = blocks + ticket;
    __syncthreads();
    tile = claimed[turn];
  }
}

}  // namespace symgpu
