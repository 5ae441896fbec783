// Kernels in the style of production code: several blocks, volatile flags, sentinels and time-outs of their own.
#include "symgpu.cuh"

using namespace symgpu;

// The same order as `Bug` in production.rs.
enum class Bug : u32 { None, NoBarrierBeforeSignal, NoRelease, NoAcquire, NoBarrierAfterWait, NoBarrierAndNoAcquire };

__device__ inline u32 grid_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Every block of rank 0 writes its part and adds to one counter.
SYMGPU_KERNEL void produce(Symmetric<u32> data, Symmetric<u64> done, Bug bug) {
  data.peer(1)[grid_index()] = grid_index();
  if (bug != Bug::NoBarrierBeforeSignal && bug != Bug::NoBarrierAndNoAcquire) __syncthreads();
  if (threadIdx.x != 0) return;
  if (bug != Bug::NoRelease) __threadfence_system();
  atomicAdd_system(done.peer(1), 1ull);
}

// Every block of rank 1 waits for all of them. The fence at the end comes too late to acquire anything.
SYMGPU_KERNEL void consume(const u32* data, const u64* done, u32* out, Bug bug) {
  if (threadIdx.x == 0) {
    while (*(const volatile u64*)done < gridDim.x) {
    }
    if (bug != Bug::NoAcquire && bug != Bug::NoBarrierAndNoAcquire) __threadfence_system();
  }
  if (bug != Bug::NoBarrierAfterWait) __syncthreads();
  u32 mirrored = gridDim.x * blockDim.x - 1 - grid_index();
  out[mirrored] = data[mirrored];
  __threadfence_system();
}

constexpr u32 EMPTY = 0;

// A Lamport exchange between two ranks: data replaces a sentinel, with no flag and no fence. Each round clears the
// buffer of the round before, which is safe only if the next round does not use that buffer.
SYMGPU_KERNEL void exchange(Team team, Symmetric<u32> slots, u32* out, u32 round, u32 buffers) {
  u32 threads = gridDim.x * blockDim.x;
  u32 current = round % buffers * threads + grid_index();
  slots.peer(1 - team.rank)[current] = round + 1;
  slots.local[(round + buffers - 1) % buffers * threads + grid_index()] = EMPTY;
  u32 value;
  while ((value = *(volatile u32*)(slots.local + current)) == EMPTY) {
  }
  out[grid_index()] += value;
}

namespace stats {

__device__ u32 launches;

// Two races, of which the authors accept the one on their statistics.
template <class T>
__global__ void scale(T* values, u32 bug) {
  if (threadIdx.x == 0) launches += 1;
  T neighbour = values[blockIdx.x * blockDim.x + (threadIdx.x + 32) % blockDim.x];
  if (!bug) __syncthreads();
  values[grid_index()] = 2 * neighbour;
}

template __global__ void scale<u32>(u32*, u32);

}  // namespace stats

// It loads, from global and from shared memory, before it checks the bound, and drops what lay past the end.
SYMGPU_KERNEL void load_then_mask(const u32* values, u32 len, u32* out) {
  __shared__ volatile u32 staged[20];
  u32 value = *(const volatile u32*)(values + threadIdx.x);
  if (threadIdx.x < len) staged[threadIdx.x] = value;
  value = staged[threadIdx.x];
  out[threadIdx.x] = threadIdx.x < len ? value : 0;
}

SYMGPU_KERNEL void wait_or_trap(const u64* flag, u64 nanoseconds) {
  for (u64 start = now_ns(); load_acquire(flag) == 0;) {
    if (now_ns() - start > nanoseconds) __trap();
  }
}

// Launched with `early_start`, so on a GPU it may overlap the launch before it.
SYMGPU_KERNEL void increment(u32* values, u32 bug) {
  if (!bug && threadIdx.x == 0) await_previous_kernel();
  __syncthreads();
  values[grid_index()] += 1;
  await_previous_kernel();
}
