// Ordinary kernels with different ways of touching memory. Each has one thread for each element.
using u8 = unsigned char;
using u32 = unsigned int;

#define KERNEL extern "C" __global__ void

__device__ u32 element() { return blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL axpy(u32* out, const u32* in, u32 len) {
  if (element() < len) out[element()] += 3 * in[element()];
}

KERNEL bytes(u8* out, const u8* in, u32 len) {
  for (u32 i = element(); i < 4 * len; i += len) out[i] = ~in[i];
}

KERNEL stencil(u32* out, const u32* in, u32 len) {
  u32 i = element();
  if (i > 0 && i + 1 < len) out[i] = in[i - 1] + 2 * in[i] + in[i + 1];
}

// Every lane reads from a place of its own, at random.
KERNEL gather(u32* out, const u32* in, u32 len) { out[element()] = in[in[element()] % len]; }

KERNEL histogram(u32* out, const u32* in, u32) { atomicAdd(&out[in[element()] % 256], 1); }

// Multiplies each block's 16 x 16 matrix by the first one, through shared memory.
KERNEL matmul(u32* out, const u32* in, u32) {
  __shared__ u32 a[16][16], b[16][16];
  u32 row = threadIdx.x / 16, column = threadIdx.x % 16, sum = 0;
  a[row][column] = in[element()];
  b[row][column] = in[threadIdx.x];
  __syncthreads();
  for (u32 k = 0; k < 16; ++k) sum += a[row][k] * b[k][column];
  out[element()] = sum;
}

// A tree in each block, and the last block to finish adds up the trees. Word 1 counts the blocks.
KERNEL reduce(u32* out, const u32* in, u32) {
  __shared__ u32 partial[256];
  partial[threadIdx.x] = in[element()];
  for (u32 half = 128; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
  }
  if (threadIdx.x != 0) return;
  out[2 + blockIdx.x] = partial[0];
  __threadfence();
  if (atomicAdd(&out[1], 1) != gridDim.x - 1) return;
  __threadfence();
  u32 total = 0;
  for (u32 block = 0; block < gridDim.x; ++block) total += out[2 + block];
  out[0] = total;
}
