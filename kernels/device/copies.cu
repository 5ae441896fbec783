// Copies that a driver lacks or runs slowly: strided, with the axes permuted, and many at once.
#include "symgpu/platform.cuh"

using namespace symgpu;

namespace {

constexpr u32 THREADS = 256;
constexpr u32 WORDS_PER_THREAD = 4;

#if SYMGPU_HIP
// hiprtc would keep an array of structs in scratch memory, and wait for each load in turn.
using Wide = u32 __attribute__((ext_vector_type(4)));
#else
struct alignas(16) Wide {
  u64 low, high;
};
#endif

}  // namespace

struct Axis {
  // Strides in bytes.
  u64 to, from;
  u32 extent;
  // For dividing an index below 2^31 by the steps along this axis.
  u32 steps, multiplier, shift;

  // Removes this axis from `index`, and returns the position along it.
  SYMGPU_FN u32 take(u32& index) const {
    u32 rest = u32(u64(index) * multiplier >> shift);
    u32 position = index - rest * steps;
    index = rest;
    return position;
  }
};

// The fastest axis comes first.
struct Axes {
  Axis axis[4];
};

// A thread for each few words, in the destination's order.
template <class Word>
SYMGPU_FN void copy_rows(u8* to, const u8* from, const Axes& axes, u32 count) {
  Word words[WORDS_PER_THREAD];
  u64 targets[WORDS_PER_THREAD];
  u32 first = blockIdx.x * (THREADS * WORDS_PER_THREAD) + threadIdx.x;
#pragma unroll
  for (u32 turn = 0; turn < WORDS_PER_THREAD; turn++) {
    u32 index = first + turn * THREADS;
    if (index >= count) break;
    u64 source = 0, target = 0;
#pragma unroll
    for (u32 at = 0; at < 4; at++) {
      u32 position = at == 3 ? index : axes.axis[at].take(index);
      source += position * axes.axis[at].from;
      target += position * axes.axis[at].to;
    }
    words[turn] = *reinterpret_cast<const Word*>(from + source);
    targets[turn] = target;
  }
#pragma unroll
  for (u32 turn = 0; turn < WORDS_PER_THREAD; turn++) {
    if (first + turn * THREADS < count) *reinterpret_cast<Word*>(to + targets[turn]) = words[turn];
  }
}

// A block for each tile of SIDE by SIDE elements, which turns in shared memory so that reads and writes are both
// consecutive. Axis 0 is consecutive in the source, and axis 1 in the destination. A word holds PACK elements.
template <class Word, u32 PACK, u32 SIDE>
SYMGPU_FN void copy_tile(u8* to, const u8* from, const Axes& axes) {
  constexpr u32 WIDTH = SIDE / PACK, ROWS_AT_ONCE = THREADS / WIDTH, TURNS = SIDE / ROWS_AT_ONCE;
  constexpr u32 ELEMENT = sizeof(Word) / PACK;
  // The extra column, and keeping the rows that share an output word apart, avoid bank conflicts.
  __shared__ Word tile[PACK][WIDTH][WIDTH + 1];

  const Axis &x = axes.axis[0], &y = axes.axis[1];
  u32 index = blockIdx.x;
  // Neighbouring tiles share cache lines, so the shorter axis goes first, which keeps both near in time.
  u32 x_start, y_start;
  if (x.steps <= y.steps) {
    x_start = x.take(index) * SIDE;
    y_start = y.take(index) * SIDE;
  } else {
    y_start = y.take(index) * SIDE;
    x_start = x.take(index) * SIDE;
  }
  u32 z = axes.axis[2].take(index);
  u32 column = threadIdx.x % WIDTH, first_row = threadIdx.x / WIDTH;
  u32 x_left = x.extent - x_start, y_left = y.extent - y_start;
  from += z * axes.axis[2].from + index * axes.axis[3].from + (y_start + first_row) * y.from;
  from += u64(x_start + column * PACK) * ELEMENT;
  to += z * axes.axis[2].to + index * axes.axis[3].to + (x_start + first_row) * x.to;
  to += u64(y_start + column * PACK) * ELEMENT;

  Word words[TURNS] = {};
#pragma unroll
  for (u32 turn = 0; turn < TURNS; turn++) {
    if (column * PACK < x_left && first_row + turn * ROWS_AT_ONCE < y_left) {
      words[turn] = *reinterpret_cast<const Word*>(from + turn * ROWS_AT_ONCE * y.from);
    }
  }
#pragma unroll
  for (u32 turn = 0; turn < TURNS; turn++) {
    u32 row = first_row + turn * ROWS_AT_ONCE;
    tile[row % PACK][row / PACK][column] = words[turn];
  }
  __syncthreads();
#pragma unroll
  for (u32 turn = 0; turn < TURNS; turn++) {
    u32 row = first_row + turn * ROWS_AT_ONCE;
    Word word = {};
    if constexpr (PACK == 1) {
      word = tile[0][column][row];
    } else {
      constexpr u32 BITS = 8 * ELEMENT;
#pragma unroll
      for (u32 part = 0; part < PACK; part++) {
        word |= (tile[part][column][row / PACK] >> row % PACK * BITS & ((1u << BITS) - 1)) << part * BITS;
      }
    }
    if (column * PACK < y_left && row < x_left) *reinterpret_cast<Word*>(to + turn * ROWS_AT_ONCE * x.to) = word;
  }
}

#define ROWS(name, Word)                                                                               \
  SYMGPU_KERNEL void __launch_bounds__(THREADS) name(u8* to, const u8* from, Axes axes, u32 count) { \
    copy_rows<Word>(to, from, axes, count);                                                            \
  }
#define TILES(name, Word, pack, side)                                                       \
  SYMGPU_KERNEL void __launch_bounds__(THREADS) name(u8* to, const u8* from, Axes axes) { \
    copy_tile<Word, pack, side>(to, from, axes);                                            \
  }

ROWS(rows_1, u8)
ROWS(rows_2, u16)
ROWS(rows_4, u32)
ROWS(rows_8, u64)
ROWS(rows_16, Wide)
TILES(tiles_1, u8, 1, 64)
TILES(tiles_2, u16, 1, 64)
TILES(tiles_4, u32, 1, 64)
TILES(tiles_8, u64, 1, 32)
TILES(tiles_16, Wide, 1, 32)
TILES(packed_tiles_1, u32, 4, 128)
TILES(packed_tiles_2, u32, 2, 64)

// The whole block copies one range, whose two ends are equally far from a multiple of the word's size.
template <class Word>
SYMGPU_FN void copy_range(u64 to_address, u64 from_address, u64 bytes) {
  u8* to = reinterpret_cast<u8*>(to_address);
  const u8* from = reinterpret_cast<const u8*>(from_address);
  u64 head = lesser((0 - to_address) % sizeof(Word), bytes);
  u64 words = (bytes - head) / sizeof(Word), tail = head + words * sizeof(Word);
  Word* targets = reinterpret_cast<Word*>(to + head);
  const Word* sources = reinterpret_cast<const Word*>(from + head);
#pragma unroll 1
  for (u64 first = threadIdx.x; first < words; first += THREADS * WORDS_PER_THREAD) {
    Word held[WORDS_PER_THREAD];
#pragma unroll
    for (u32 turn = 0; turn < WORDS_PER_THREAD; turn++) {
      if (first + turn * THREADS < words) held[turn] = sources[first + turn * THREADS];
    }
#pragma unroll
    for (u32 turn = 0; turn < WORDS_PER_THREAD; turn++) {
      if (first + turn * THREADS < words) targets[first + turn * THREADS] = held[turn];
    }
  }
  if (threadIdx.x < head) to[threadIdx.x] = from[threadIdx.x];
  if (tail + threadIdx.x < bytes) to[tail + threadIdx.x] = from[tail + threadIdx.x];
}

SYMGPU_FN void copy_any_range(u64 to, u64 from, u64 bytes) {
  if ((to ^ from) % 16 == 0) {
    copy_range<Wide>(to, from, bytes);
  } else if ((to ^ from) % 4 == 0) {
    copy_range<u32>(to, from, bytes);
  } else if ((to ^ from) % 2 == 0) {
    copy_range<u16>(to, from, bytes);
  } else {
    copy_range<u8>(to, from, bytes);
  }
}

// A block for each row of the table: destination, source and bytes.
SYMGPU_KERNEL void __launch_bounds__(THREADS) many(const u64* table) {
  // The table is in host memory, so it crosses the bus once.
  __shared__ u64 row[3];
  if (threadIdx.x < 3) row[threadIdx.x] = table[u64(blockIdx.x) * 3 + threadIdx.x];
  __syncthreads();
  copy_any_range(row[0], row[1], row[2]);
}

// A short table travels with the launch. Its rows hold offsets from two addresses.
template <u32 ROWS>
struct Offsets {
  u64 to, from;
  u32 rows[ROWS][3];
};

#define FEW(name, count)                                                       \
  SYMGPU_KERNEL void __launch_bounds__(THREADS) name(const Offsets<count> table) { \
    const u32* row = table.rows[blockIdx.x];                                   \
    copy_any_range(table.to + row[0], table.from + row[1], row[2]);            \
  }

FEW(few_32, 32)
FEW(few_320, 320)
