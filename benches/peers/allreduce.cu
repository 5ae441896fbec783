// Hand-written one-shot and two-shot f32 all-reduces among ranks that share one GPU, with a stream each. They are
// yardsticks: they check one element, and take only aligned sizes.
#include <cuda_runtime.h>
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>
using u64 = unsigned long long;
#define CK(x)                                                         \
  do {                                                                \
    auto r_ = (x);                                                    \
    if (r_) {                                                         \
      printf("FAIL line %d: %s\n", __LINE__, cudaGetErrorString(r_)); \
      exit(1);                                                        \
    }                                                                 \
  } while (0)

static double now() {
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

struct Peers {
  float4* in[8];
  float4* out[8];
  unsigned* flags[8];
};

__device__ u64 gt() {
  u64 t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}

__device__ int timed_out;

template <int N>
__device__ void barrier(const Peers& p, int me, unsigned epoch) {
  __syncthreads();
  if (threadIdx.x < N) {
    unsigned v;
    u64 end = gt() + 200000000ull;
    asm volatile("st.release.sys.global.u32 [%0],%1;" ::"l"(p.flags[threadIdx.x] + blockIdx.x * 16 + me),
                 "r"(epoch)
                 : "memory");
    for (int i = 1;; i++) {
      asm volatile("ld.acquire.sys.global.u32 %0,[%1];"
                   : "=r"(v)
                   : "l"(p.flags[me] + blockIdx.x * 16 + threadIdx.x)
                   : "memory");
      if ((int)(v - epoch) >= 0) break;
      if (!(i & 255) && (gt() > end || *(volatile int*)&timed_out)) {
        timed_out = 1;
        break;
      }
    }
  }
  __syncthreads();
}

template <int N, bool TWO>
__global__ void __launch_bounds__(512) reduce(const __grid_constant__ Peers p, int me, size_t n) {
  unsigned* count = p.flags[me] + blockIdx.x * 16 + 8;
  unsigned e = *count;
  barrier<N>(p, me, e + 1);
  size_t lo = TWO ? n * me / N : 0, hi = TWO ? n * (me + 1) / N : n;
  for (size_t i = lo + blockIdx.x * 512 + threadIdx.x; i < hi; i += gridDim.x * 512) {
    float4 v[N];
    for (int r = 0; r < N; r++) v[r] = p.in[r][i];
    for (int r = 1; r < N; r++) v[0].x += v[r].x, v[0].y += v[r].y, v[0].z += v[r].z, v[0].w += v[r].w;
    if (TWO)
      for (int r = 0; r < N; r++) p.out[r][i] = v[0];
    else
      p.out[me][i] = v[0];
  }
  barrier<N>(p, me, e + 2);
  if (!threadIdx.x) *count = e + 2;
}

__global__ void fill(float* p, size_t n, int r) {
  for (size_t i = blockIdx.x * 512 + threadIdx.x; i < n; i += gridDim.x * 512)
    p[i] = (i * 2654435761u + r * 40503u) % 1021;
}

template <int N, bool TWO>
void run(Peers& p, cudaStream_t* s, size_t bytes) {
  size_t n = bytes / 16;
  int blocks = std::clamp<size_t>((TWO ? n / N : n) / 512, 1, 256 / N), reps = bytes > (8 << 20) ? 10 : 100;
  cudaGraphExec_t x[N];
  cudaFuncAttributes a;
  CK(cudaFuncGetAttributes(&a, reduce<N, TWO>));
  for (int r = 0; r < N; r++) {
    CK(cudaMemset(p.flags[r], 0, 1 << 16));
    CK(cudaMemset(p.out[r], 255, bytes));
  }
  for (int r = 0; r < N; r++) {
    cudaGraph_t g;
    CK(cudaStreamBeginCapture(s[r], cudaStreamCaptureModeThreadLocal));
    for (int i = 0; i < reps; i++) reduce<N, TWO><<<blocks, 512, 0, s[r]>>>(p, r, n);
    CK(cudaStreamEndCapture(s[r], &g));
    CK(cudaGraphInstantiate(&x[r], g));
    CK(cudaGraphUpload(x[r], s[r]));
  }
  CK(cudaDeviceSynchronize());
  std::vector<double> v;
  for (int k = 0; k < 7; k++) {
    double t = now();
    for (int r = 0; r < N; r++) CK(cudaGraphLaunch(x[r], s[r]));
    CK(cudaDeviceSynchronize());
    v.push_back((now() - t) / reps);
  }
  std::sort(v.begin(), v.end());
  float got, want = 0;
  size_t i = bytes / 4 - 1;
  for (int r = 0; r < N; r++) want += (i * 2654435761u + r * 40503u) % 1021;
  CK(cudaMemcpy(&got, (float*)p.out[0] + i, 4, cudaMemcpyDeviceToHost));
  int to;
  CK(cudaMemcpyFromSymbol(&to, timed_out, 4));
  printf("ranks %d %s %10zu B %9.2f us %7.0f GB/s %s%s\n", N, TWO ? "two-shot" : "one-shot", bytes, v[3],
         2.0 * N * bytes / v[3] / 1e3, got == want ? "ok" : "WRONG", to ? " TIMED OUT" : "");
}

int main() {
  Peers p;
  cudaStream_t s[8];
  size_t M = 256 << 20;
  for (int r = 0; r < 8; r++) {
    CK(cudaMalloc(&p.in[r], M));
    CK(cudaMalloc(&p.out[r], M));
    CK(cudaMalloc(&p.flags[r], 1 << 16));
    CK(cudaStreamCreateWithFlags(&s[r], 1));
    fill<<<264, 512>>>((float*)p.in[r], M / 4, r);
  }
  for (size_t b : {1ul << 10, 32ul << 10, 1ul << 20, 16ul << 20, M}) {
    run<2, true>(p, s, b);
    if (b <= 1 << 20) run<8, false>(p, s, b);
    run<8, true>(p, s, b);
  }
}
