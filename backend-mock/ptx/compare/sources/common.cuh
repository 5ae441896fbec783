// Every kernel takes three input buffers and one output buffer, of 64 KiB each. Unless the comment on its
// first line says otherwise, it runs as 4 blocks of 256 threads on random 32-bit integers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define KERNEL(name, In, Out) extern "C" __global__ void name(const In* a, const In* b, const In* c, Out* out)

// One result for each thread, from its inputs x, y and z.
#define EACH(name, In, Out, ...)                   \
  KERNEL(name, In, Out) {                          \
    const u32 i = me();                            \
    [[maybe_unused]] In x = a[i], y = b[i], z = c[i]; \
    out[i] = __VA_ARGS__;                          \
  }

__device__ inline u32 me() { return blockIdx.x * blockDim.x + threadIdx.x; }
