// Copies between two ranges of pinned host memory. See host_copy.rs.
using u64 = unsigned long long;

struct alignas(16) Wide {
  u64 halves[2];
};

// Four loads before the first store, because each load is a round trip across PCIe.
template <class Word>
__device__ u64 copy_words(u64 to, u64 from, u64 bytes) {
  const u64 count = bytes / sizeof(Word), step = gridDim.x * blockDim.x;
  for (u64 at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += 4 * step) {
    Word words[4];
#pragma unroll
    for (u64 i = 0; i < 4; i++) {
      if (at + i * step < count) words[i] = reinterpret_cast<const Word*>(from)[at + i * step];
    }
#pragma unroll
    for (u64 i = 0; i < 4; i++) {
      if (at + i * step < count) reinterpret_cast<Word*>(to)[at + i * step] = words[i];
    }
  }
  return count * sizeof(Word);
}

extern "C" __global__ void host_copy(u64 to, u64 from, u64 bytes) {
  const u64 both = to | from;
  const u64 done = both % 16 == 0  ? copy_words<Wide>(to, from, bytes)
                   : both % 4 == 0 ? copy_words<unsigned>(to, from, bytes)
                                   : 0;
  copy_words<unsigned char>(to + done, from + done, bytes - done);
}
