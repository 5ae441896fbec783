// Writes and waits for 64-bit words, in order, on one thread. The layout is that of `Batch` in words.rs.
struct Operation {
  unsigned long long kind;
  unsigned long long* word;
  unsigned long long value;
};

struct Batch {
  unsigned long long count;
  Operation operations[8];
};

extern "C" __global__ void symgpu_word_ops(Batch batch) {
#pragma unroll
  for (unsigned index = 0; index < 8; ++index) {
    if (index == batch.count) return;
    const Operation op = batch.operations[index];
    if (op.kind == 0) {
      __hip_atomic_store(op.word, op.value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);
      continue;
    }
    for (;;) {
      const long long ahead = __hip_atomic_load(op.word, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM) - op.value;
      if (op.kind == 1 ? ahead == 0 : ahead >= 0) break;
      // An acquire drops cached lines that other kernels use, so it should not come too often.
      __builtin_amdgcn_s_sleep(8);
    }
  }
}

// `to` is aligned to the value that `repeated` repeats, so a byte's address says which byte of it goes there.
struct Fill {
  unsigned long long to;
  unsigned long long bytes;
  unsigned long long repeated;
};

struct alignas(16) Wide {
  unsigned long long halves[2];
};

extern "C" __global__ void symgpu_fill(Fill fill) {
  using u64 = unsigned long long;
  const u64 first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x, end = fill.to + fill.bytes;
  const u64 aligned = (fill.to + 15) & ~15ull;
  const u64 wide_start = aligned < end ? aligned : end, wide_end = wide_start + ((end - wide_start) & ~15ull);
  for (u64 at = wide_start + 16 * first; at < wide_end; at += 16 * step) {
    *reinterpret_cast<Wide*>(at) = {{fill.repeated, fill.repeated}};
  }
  const auto fill_bytes = [&](u64 from, u64 until) {
    for (u64 at = from + first; at < until; at += step) {
      *reinterpret_cast<unsigned char*>(at) = static_cast<unsigned char>(fill.repeated >> at % 8 * 8);
    }
  };
  fill_bytes(fill.to, wide_start);
  fill_bytes(wide_end, end);
}

struct Copy {
  unsigned long long to;
  unsigned long long from;
  unsigned long long bytes;
};

// Copies whole words, and returns how many bytes those are.
template <class Word>
__device__ unsigned long long copy_words(Copy copy) {
  const unsigned long long count = copy.bytes / sizeof(Word), step = gridDim.x * blockDim.x;
  for (unsigned long long at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += step) {
    reinterpret_cast<Word*>(copy.to)[at] = reinterpret_cast<const Word*>(copy.from)[at];
  }
  return count * sizeof(Word);
}

extern "C" __global__ void symgpu_copy(Copy copy) {
  const unsigned long long both = copy.to | copy.from;
  const unsigned long long done = both % 16 == 0 ? copy_words<Wide>(copy) : both % 4 == 0 ? copy_words<unsigned>(copy) : 0;
  copy_words<unsigned char>({copy.to + done, copy.from + done, copy.bytes - done});
}
