// Hand-written yardsticks for small messages on one GPU: a packet all-reduce among 8 ranks, and a kernel that asks
// a host thread for a copy and a signal.
#include <cuda.h>
#include <cuda_runtime.h>
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>
using u64 = unsigned long long;
#define CK(x)                                     \
  do {                                            \
    int r_ = (x);                                 \
    if (r_) {                                     \
      printf("FAIL line %d: %d\n", __LINE__, r_); \
      exit(1);                                    \
    }                                             \
  } while (0)

static double now() {
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

__device__ u64 gt() {
  u64 t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}

__device__ int timed_out;

struct Boxes {
  u64* box[8];
};

constexpr int SLOTS = 8192;

template <int N>
__global__ void packet(const __grid_constant__ Boxes b, const float* in, float* out, unsigned* epochs,
                       int me) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned e = epochs[blockIdx.x] + 1;
  u64 word = (u64)e << 32 | __float_as_uint(in[i]), v[N], end = 0;
  size_t half = (e & 1) * N * SLOTS;
  for (int r = 0; r < N; r++)
    asm volatile("st.relaxed.sys.global.u64 [%0],%1;" ::"l"(b.box[r] + half + me * SLOTS + i), "l"(word)
                 : "memory");
  for (int k = 1;; k++) {
    bool all = true;
    for (int r = 0; r < N; r++)
      asm volatile("ld.relaxed.sys.global.u64 %0,[%1];"
                   : "=l"(v[r])
                   : "l"(b.box[me] + half + r * SLOTS + i)
                   : "memory");
    for (int r = 0; r < N; r++) all &= v[r] >> 32 == e;
    if (all) break;
    if (!(k & 255)) {
      if (!end) end = gt() + 200000000ull;
      if (gt() > end || *(volatile int*)&timed_out) {
        timed_out = 1;
        break;
      }
    }
  }
  float s = 0;
  for (int r = 0; r < N; r++) s += __uint_as_float((unsigned)v[r]);
  out[i] = s;
  __syncthreads();
  if (!threadIdx.x) epochs[blockIdx.x] = e;
}

__global__ void ask(volatile u64* request, volatile u64* signal, int n) {
  u64 end = gt() + 2000000000ull;
  for (u64 i = 1; i <= n; i++) {
    *request = i;
    __threadfence_system();
    while (*signal < i)
      if (gt() > end) {
        timed_out = 1;
        return;
      }
  }
}

int main() {
  setvbuf(stdout, nullptr, _IOLBF, 0);
  cudaStream_t s[8];
  for (auto& x : s) CK(cudaStreamCreateWithFlags(&x, 1));
  for (int n : {256, 2048, 8192}) {
    Boxes b;
    float *in[8], *out[8];
    unsigned* ep[8];
    cudaGraphExec_t x[8];
    cudaFuncAttributes a;
    cudaFuncGetAttributes(&a, packet<8>);
    for (int r = 0; r < 8; r++) {
      cudaMalloc(&b.box[r], 16 * SLOTS * 8);
      cudaMemset(b.box[r], 0, 16 * SLOTS * 8);
      cudaMalloc(&in[r], n * 4);
      cudaMalloc(&out[r], n * 4);
      cudaMalloc(&ep[r], 256);
      cudaMemset(ep[r], 0, 256);
      std::vector<float> h(n, r + 1);
      cudaMemcpy(in[r], h.data(), n * 4, cudaMemcpyHostToDevice);
    }
    for (int r = 0; r < 8; r++) {
      cudaGraph_t g;
      cudaStreamBeginCapture(s[r], cudaStreamCaptureModeThreadLocal);
      for (int i = 0; i < 100; i++) packet<8><<<n / 256, 256, 0, s[r]>>>(b, in[r], out[r], ep[r], r);
      CK(cudaStreamEndCapture(s[r], &g));
      CK(cudaGraphInstantiate(&x[r], g));
      cudaGraphUpload(x[r], s[r]);
    }
    CK(cudaDeviceSynchronize());
    std::vector<double> v;
    for (int k = 0; k < 7; k++) {
      double t = now();
      for (int r = 0; r < 8; r++) cudaGraphLaunch(x[r], s[r]);
      CK(cudaDeviceSynchronize());
      v.push_back((now() - t) / 100);
    }
    std::sort(v.begin(), v.end());
    float got;
    cudaMemcpy(&got, out[3] + n - 1, 4, cudaMemcpyDeviceToHost);
    printf("packet all-reduce, 8 ranks, %d B: %.2f us %s\n", n * 4, v[3], got == 36 ? "ok" : "WRONG");
  }
  size_t M = 8192;
  char *d, *d2, *pin;
  CK(cudaMalloc(&d, M));
  CK(cudaMalloc(&d2, M));
  CK(cudaHostAlloc(&pin, M, cudaHostAllocMapped));
  volatile u64* h = (u64*)pin;
  {
    *h = 0;
    cudaMemset(d2, 0, 8);
    ask<<<1, 1>>>(h, (u64*)d2, 0);
    CK(cudaDeviceSynchronize());
    double t = now();
    ask<<<1, 1, 0, s[0]>>>(h, (u64*)d2, 1000);
    cudaStreamQuery(s[0]);
    for (u64 i = 1; i <= 1000; i++) {
      while (*h < i && now() - t < 2e6) {
      }
      cudaMemcpyAsync(d2 + 4096, d, 4096, cudaMemcpyDeviceToDevice, s[1]);
      cuStreamWriteValue64(s[1], (CUdeviceptr)d2, i, 0);
    }
    CK(cudaDeviceSynchronize());
    printf("kernel asks a host thread for a 4 KiB copy + signal: %.2f us\n", (now() - t) / 1000);
  }
  int to;
  cudaMemcpyFromSymbol(&to, timed_out, 4);
  printf("timed out: %d\n", to);
}
