// The arithmetic of reductions. A reducer takes the ranks' chunks in rank order, so all ranks get the same bits.
#pragma once

#include "collective/chunk.cuh"

namespace symgpu {

enum class Type : u8 { F16, BF16, F32, F64, I8, U8, I32, U32, I64, U64 };
enum class Operation : u8 { Sum, Mean, Product, Min, Max };

struct Reduction {
  Type type;
  Operation operation;
  u16 ranks;
};

struct F16 {
  u16 bits;
};
struct BF16 {
  u16 bits;
};

// An element's bits, and the wider type that it accumulates in, so that a mean does not overflow.
template <class T, class W>
struct Integer {
  using Wide = W;
  static SYMGPU_FN W widen(u64 bits) { return W(T(bits)); }
  static SYMGPU_FN u64 narrow(W value) { return u64(value) & ~u64(0) >> (64 - 8 * sizeof(T)); }
};

template <class T>
struct Element;
template <>
struct Element<i8> : Integer<i8, i32> {};
template <>
struct Element<u8> : Integer<u8, u32> {};
template <>
struct Element<i32> : Integer<i32, i64> {};
template <>
struct Element<u32> : Integer<u32, u64> {};
template <>
struct Element<i64> : Integer<i64, i64> {};
template <>
struct Element<u64> : Integer<u64, u64> {};

template <>
struct Element<float> {
  using Wide = float;
  static SYMGPU_FN float widen(u32 bits) { return bit_cast<float>(bits); }
  static SYMGPU_FN u32 narrow(float value) { return bit_cast<u32>(value); }
};

template <>
struct Element<double> {
  using Wide = double;
  static SYMGPU_FN double widen(u64 bits) { return bit_cast<double>(bits); }
  static SYMGPU_FN u64 narrow(double value) { return bit_cast<u64>(value); }
};

template <>
struct Element<F16> {
  using Wide = float;
#if SYMGPU_HIP
  static SYMGPU_FN float widen(u32 bits) { return float(bit_cast<_Float16>(u16(bits))); }
  static SYMGPU_FN u32 narrow(float value) { return bit_cast<u16>(_Float16(value)); }
#else
  static SYMGPU_FN float widen(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
  }
  static SYMGPU_FN u32 narrow(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
#endif
};

template <>
struct Element<BF16> {
  using Wide = float;
  static SYMGPU_FN float widen(u32 bits) { return bit_cast<float>(bits << 16); }
  // To nearest, ties to even. sm_70 has no instruction for it.
  static SYMGPU_FN u32 narrow(float value) {
    u32 bits = bit_cast<u32>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// The bits of element `lane` of an array of words, in the low end of the result.
template <u32 SIZE>
SYMGPU_FN auto lane_bits(const u32* words, u32 lane) {
  if constexpr (SIZE == 8) {
    return u64(words[2 * lane + 1]) << 32 | words[2 * lane];
  } else {
    return words[lane * SIZE / 4] >> lane * SIZE % 4 * 8;
  }
}

// Lanes are set in order, so the first of a word replaces it.
template <u32 SIZE>
SYMGPU_FN void set_lane_bits(u32* words, u32 lane, u64 bits) {
  if constexpr (SIZE == 8) {
    words[2 * lane] = u32(bits);
    words[2 * lane + 1] = u32(bits >> 32);
  } else {
    u32 shift = lane * SIZE % 4 * 8;
    words[lane * SIZE / 4] = (shift == 0 ? 0 : words[lane * SIZE / 4]) | u32(bits) << shift;
  }
}

// The running result for a chunk of N words, in registers that serve every type.
template <int N>
struct Partial {
  u32 words[4 * N];

  // Replaces each lane by `combine(lane, the chunk's element)`.
  template <class T, class Combine>
  SYMGPU_FN void absorb(const Chunk<N>& chunk, Combine combine) {
    using Wide = typename Element<T>::Wide;
#pragma unroll
    for (u32 lane = 0; lane < 4 * N / sizeof(T); lane++) {
      Wide so_far = Element<Wide>::widen(lane_bits<sizeof(Wide)>(words, lane));
      Wide next = combine(so_far, Element<T>::widen(lane_bits<sizeof(T)>(chunk.word, lane)));
      set_lane_bits<sizeof(Wide)>(words, lane, Element<Wide>::narrow(next));
    }
  }

  template <class T>
  SYMGPU_FN Chunk<N> finish(Reduction how) {
    using Wide = typename Element<T>::Wide;
    Chunk<N> chunk = {};
    if (!LIKELY(how.operation != Operation::Mean)) absorb<T>(chunk, [=](Wide sum, Wide) { return sum / Wide(how.ranks); });
#pragma unroll
    for (u32 lane = 0; lane < 4 * N / sizeof(T); lane++) {
      Wide result = Element<Wide>::widen(lane_bits<sizeof(Wide)>(words, lane));
      set_lane_bits<sizeof(T)>(chunk.word, lane, Element<T>::narrow(result));
    }
    return chunk;
  }
};

// The sum or mean of f32, f16 or bf16, with nothing left to decide at run time.
template <class T, int N>
struct FloatSum {
  // How many ranks' chunks it takes at once.
  static constexpr u32 GROUP = 8;
  // The words of the chunks that pad a group: negative zero, the one float that changes nothing when added.
  static constexpr u32 ABSENT = sizeof(T) == 2 ? 0x80008000 : 0x80000000;
  Partial<N> partial;

  SYMGPU_FN FloatSum() {
#pragma unroll
    for (u32& word : partial.words) word = 0x80000000;
  }

  SYMGPU_FN void absorb(Chunk<N> (&chunks)[GROUP], u32, Reduction) {
#pragma unroll
    for (const Chunk<N>& chunk : chunks) partial.template absorb<T>(chunk, [](float a, float b) { return a + b; });
  }

  SYMGPU_FN Chunk<N> finish(Reduction how) { return partial.template finish<T>(how); }
};

// Signed overflow is undefined, so integers add and multiply as unsigned.
template <class W>
SYMGPU_FN auto wrapping(W value) {
  if constexpr (W(0.5) != W(0)) {
    return value;
  } else if constexpr (sizeof(W) == 4) {
    return u32(value);
  } else {
    return u64(value);
  }
}

// Runs `call(T)` for the element type T that `type` names.
#define SYMGPU_WITH_TYPE(type, call)     \
  switch (type) {                        \
    case Type::F16: call(F16); break;    \
    case Type::BF16: call(BF16); break;  \
    case Type::F32: call(float); break;  \
    case Type::F64: call(double); break; \
    case Type::I8: call(i8); break;      \
    case Type::U8: call(u8); break;      \
    case Type::I32: call(i32); break;    \
    case Type::U32: call(u32); break;    \
    case Type::I64: call(i64); break;    \
    default: call(u64); break;           \
  }

// Any type and operation, chosen at run time: one kernel in place of forty keeps the first call short.
template <int N>
struct AnyReduction {
  static constexpr u32 GROUP = 4;
  static constexpr u32 ABSENT = 0;
  Partial<N> partial = {};

  SYMGPU_FN void absorb(Chunk<N> (&chunks)[GROUP], u32 first_rank, Reduction how) {
#pragma unroll 1
    for (u32 rank = first_rank; rank < lesser(first_rank + GROUP, how.ranks); rank++) {
#define SYMGPU_ABSORB(T) absorb_one<T>(chunks[0], rank == 0, how.operation)
      SYMGPU_WITH_TYPE(how.type, SYMGPU_ABSORB)
      // Registers cannot be indexed at run time, so the chunks move up instead.
#pragma unroll
      for (u32 i = 1; i < GROUP; i++) chunks[i - 1] = chunks[i];
    }
  }

  SYMGPU_FN Chunk<N> finish(Reduction how) {
    Chunk<N> result;
#define SYMGPU_FINISH(T) result = partial.template finish<T>(how)
    SYMGPU_WITH_TYPE(how.type, SYMGPU_FINISH)
    return result;
  }

  // Min and max give NaN if any rank has one.
  template <class T>
  SYMGPU_FN void absorb_one(const Chunk<N>& chunk, bool first, Operation operation) {
    using W = typename Element<T>::Wide;
    if (first) {
      partial.template absorb<T>(chunk, [](W, W b) { return b; });
    } else if (operation <= Operation::Mean) {
      partial.template absorb<T>(chunk, [](W a, W b) { return W(wrapping(a) + wrapping(b)); });
    } else if (operation == Operation::Product) {
      partial.template absorb<T>(chunk, [](W a, W b) { return W(wrapping(a) * wrapping(b)); });
    } else if (operation == Operation::Min) {
      partial.template absorb<T>(chunk, [](W a, W b) { return b < a || b != b ? b : a; });
    } else {
      partial.template absorb<T>(chunk, [](W a, W b) { return b > a || b != b ? b : a; });
    }
  }
};

}  // namespace symgpu
