// The arithmetic of reductions. A reducer takes the ranks' chunks in rank order, so all ranks get the same bits.
#pragma once

#include "collective/chunk.cuh"

namespace symgpu {

struct Reduction {
  Type type;
  Operation operation;
  u16 ranks;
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

  // Replaces each lane by `step(lane, the chunk's element)`.
  template <class T, class Step>
  SYMGPU_FN void absorb(const Chunk<N>& chunk, Step step) {
    using Wide = typename Element<T>::Wide;
#pragma unroll
    for (u32 lane = 0; lane < 4 * N / sizeof(T); lane++) {
      Wide so_far = Element<Wide>::widen(lane_bits<sizeof(Wide)>(words, lane));
      Wide next = step(so_far, Element<T>::widen(lane_bits<sizeof(T)>(chunk.word, lane)));
      set_lane_bits<sizeof(Wide)>(words, lane, Element<Wide>::narrow(next));
    }
  }

  template <class T>
  SYMGPU_FN Chunk<N> finish(Reduction how) {
    using Wide = typename Element<T>::Wide;
    Chunk<N> chunk = {};
    if (!LIKELY(how.operation != Operation::Mean)) {
      absorb<T>(chunk, [=](Wide sum, Wide) { return sum / Wide(how.ranks); });
    }
#pragma unroll
    for (u32 lane = 0; lane < 4 * N / sizeof(T); lane++) {
      Wide result = Element<Wide>::widen(lane_bits<sizeof(Wide)>(words, lane));
      set_lane_bits<sizeof(T)>(chunk.word, lane, Element<T>::narrow(result));
    }
    narrow_faster(chunk, static_cast<T*>(nullptr));
    return chunk;
  }

  SYMGPU_FN void narrow_faster(Chunk<N>&, void*) const {}

  // Where the CUDA backend wakes this instruction, it gives the same bits, and the assembler drops the long way.
  SYMGPU_FN void narrow_faster(Chunk<N>& chunk, BF16*) const {
#if !SYMGPU_HIP
#pragma unroll
    for (u32 i = 0; i < N; i++) {
      asm("// from sm_90 on: cvt.rn.bf16x2.f32 %0, %2, %1;"
          : "+r"(chunk.word[i])
          : "f"(bit_cast<float>(words[2 * i])), "f"(bit_cast<float>(words[2 * i + 1])));
    }
#endif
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

  template <class T>
  SYMGPU_FN void absorb_one(const Chunk<N>& chunk, bool first, Operation operation) {
    using W = typename Element<T>::Wide;
    if (first) {
      partial.template absorb<T>(chunk, [](W, W b) { return b; });
    } else if (operation <= Operation::Mean) {
      partial.template absorb<T>(chunk, [](W a, W b) { return combine(Operation::Sum, a, b); });
    } else if (operation == Operation::Product) {
      partial.template absorb<T>(chunk, [](W a, W b) { return combine(Operation::Product, a, b); });
    } else if (operation == Operation::Min) {
      partial.template absorb<T>(chunk, [](W a, W b) { return combine(Operation::Min, a, b); });
    } else {
      partial.template absorb<T>(chunk, [](W a, W b) { return combine(Operation::Max, a, b); });
    }
  }
};

}  // namespace symgpu
