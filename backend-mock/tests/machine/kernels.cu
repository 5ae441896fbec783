// Small kernels for the tests of the machine.
#include "symgpu.cuh"

using namespace symgpu;

extern "C" __global__ void add_one(u32* values) { values[blockIdx.x * blockDim.x + threadIdx.x] += 1; }

extern "C" __global__ void store_at(u8* base, u64 offset) { *reinterpret_cast<volatile u32*>(base + offset) = 7; }

extern "C" __global__ void set(u64* word, u64 value) { store_release(word, value); }

// No deadline, as a user might write it.
extern "C" __global__ void await(const u64* word, u64 value) {
  while (load_acquire(word) < value) {
  }
}

// Every block waits for all the others.
extern "C" __global__ void meet(u64* count, u64 blocks) {
  if (threadIdx.x == 0) {
    atomicAdd_system(count, 1ull);
    while (load_acquire(count) < blocks) {
    }
  }
  __syncthreads();
}

extern "C" __global__ void await_within(const u64* word, u64 nanoseconds, u32* timed_out) {
  u64 start = now_ns();
  while (load_acquire(word) == 0 && now_ns() - start < nanoseconds) {
  }
  *timed_out = load_acquire(word) == 0;
}

extern "C" __global__ void poll_a_while(const u64* word, u32 polls) {
  for (u32 poll = 0; poll < polls && load_acquire(word) == 0; ++poll) {
  }
}

extern "C" __global__ void dawdle(u64 nanoseconds) {
  for (u64 start = now_ns(); now_ns() - start < nanoseconds;) {
  }
}

// Each block notes its place in the order of arrival.
extern "C" __global__ void take_ticket(u32* next, u32* tickets) { tickets[blockIdx.x] = atomicAdd(next, 1); }

extern "C" __global__ void count(u64* word, u32 times) {
  for (u32 time = 0; time < times; ++time) atomicAdd_system(word, 1ull);
}

extern "C" __global__ void trap() { __trap(); }

extern "C" __global__ void greet(u32 number) { printf("hello %u\n", number); }
