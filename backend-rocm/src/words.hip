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
