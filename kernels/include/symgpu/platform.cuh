// What differs between CUDA and HIP, apart from memory ordering: warps, programmatic dependent launch (PDL) and
// the clock.
#pragma once

#if defined(__HIP__) || defined(__HIPCC_RTC__)
#define SYMGPU_HIP 1
#ifndef __HIPCC_RTC__
#include <hip/hip_runtime.h>
#endif
#else
#define SYMGPU_HIP 0
#endif

// clang with -nocudainc knows the attributes, but not their CUDA spellings.
#if defined(__clang__) && defined(__CUDA__) && !defined(__device__)
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#include <__clang_cuda_builtin_vars.h>
#endif

#define SYMGPU_FN __device__ inline __attribute__((always_inline))
#define SYMGPU_KERNEL extern "C" __global__

namespace symgpu {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

// Keeps an argument from taking part in template deduction, so that `store(word, 1)` compiles.
template <class T>
struct Identity {
  using Type = T;
};
template <class T>
using Same = typename Identity<T>::Type;

template <class To, class From>
SYMGPU_FN To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

template <class T>
SYMGPU_FN T lesser(T a, Same<T> b) {
  return b < a ? b : a;
}

template <class T>
SYMGPU_FN T greater(T a, Same<T> b) {
  return a < b ? b : a;
}

// A LaneMask has a bit for each of a warp's WARP_SIZE lanes.
#if SYMGPU_HIP && !defined(__GFX10__) && !defined(__GFX11__) && !defined(__GFX12__)
constexpr u32 WARP_SIZE = 64;
using LaneMask = u64;
#else
constexpr u32 WARP_SIZE = 32;
using LaneMask = u32;
#endif
constexpr LaneMask ALL_LANES = ~LaneMask(0);

// Positions and counts, flattened over the three axes.
SYMGPU_FN u32 thread_index() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
SYMGPU_FN u32 thread_count() { return blockDim.x * blockDim.y * blockDim.z; }
SYMGPU_FN u32 block_index() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }
SYMGPU_FN u32 block_count() { return gridDim.x * gridDim.y * gridDim.z; }
SYMGPU_FN u32 lane_index() { return thread_index() % WARP_SIZE; }
SYMGPU_FN u32 warp_index() { return thread_index() / WARP_SIZE; }

// The lanes of this warp that exist: all of them, except in a block's last, partial warp.
SYMGPU_FN LaneMask warp_lanes() {
  u32 lanes = thread_count() - warp_index() * WARP_SIZE;
  return lanes >= WARP_SIZE ? ALL_LANES : (LaneMask(1) << lanes) - 1;
}

// Waits for the lanes in `lanes`, and orders their memory accesses.
SYMGPU_FN void sync_warp(LaneMask lanes = ALL_LANES) {
#if SYMGPU_HIP
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
#else
  asm volatile("bar.warp.sync %0;" ::"r"(lanes) : "memory");
#endif
}

// The lanes among `lanes` whose `vote` is true. It orders no memory.
SYMGPU_FN LaneMask warp_ballot(bool vote, LaneMask lanes = ALL_LANES) {
#if SYMGPU_HIP
  return LaneMask(__ballot(vote)) & lanes;
#else
  LaneMask votes;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, %2; }"
               : "=r"(votes)
               : "r"(u32(vote)), "r"(lanes));
  return votes;
#endif
}

// The `value` of lane `from`. It orders no memory.
SYMGPU_FN u32 shuffle(u32 value, u32 from, LaneMask lanes = ALL_LANES) {
#if SYMGPU_HIP
  return __builtin_amdgcn_ds_bpermute(from * 4, value);
#else
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, %2;" : "+r"(value) : "r"(from), "r"(lanes));
  return value;
#endif
}

SYMGPU_FN u64 shuffle(u64 value, u32 from, LaneMask lanes = ALL_LANES) {
  return u64(shuffle(u32(value >> 32), from, lanes)) << 32 | shuffle(u32(value), from, lanes);
}

// The same for any other type of 2, 4 or 8 bytes, such as a float.
template <class T>
SYMGPU_FN T shuffle(T value, u32 from, LaneMask lanes = ALL_LANES) {
  if constexpr (sizeof(T) == 8) {
    return bit_cast<T>(shuffle(bit_cast<u64>(value), from, lanes));
  } else if constexpr (sizeof(T) == 4) {
    return bit_cast<T>(shuffle(bit_cast<u32>(value), from, lanes));
  } else {
    return bit_cast<T>(u16(shuffle(u32(bit_cast<u16>(value)), from, lanes)));
  }
}

// `__syncthreads` that also tells every thread whether all of them passed true.
SYMGPU_FN bool sync_block_all(bool vote) {
#if defined(__clang__) && !SYMGPU_HIP
  return __nvvm_bar0_and(vote);
#else
  return __syncthreads_and(vote);
#endif
}

#if SYMGPU_HIP
#define SYMGPU_FROM_SM_90(instruction)
#elif __CUDA_ARCH__ >= 900
#define SYMGPU_FROM_SM_90(instruction) asm volatile(instruction ::: "memory")
#else
// The CUDA backend removes this comment marker when it loads the PTX on a GPU that has the instruction.
#define SYMGPU_FROM_SM_90(instruction) asm volatile("// from sm_90 on: " instruction ::: "memory")
#endif

// PDL: waits until the previous kernel on the stream has ended. With `Launch::early_start`, every thread calls this
// first.
SYMGPU_FN void await_previous_kernel() { SYMGPU_FROM_SM_90("griddepcontrol.wait;"); }

// PDL: once every block has called this or ended, the next kernel may start. That kernel can fill the GPU, so call
// this only when every block that this kernel waits for is already running.
SYMGPU_FN void admit_next_kernel() { SYMGPU_FROM_SM_90("griddepcontrol.launch_dependents;"); }

#undef SYMGPU_FROM_SM_90

// AMD's constant-rate counter ticks at 25 MHz up to gfx90a, and at 100 MHz since.
#ifndef SYMGPU_NS_PER_TICK
#if defined(__gfx900__) || defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__)
#define SYMGPU_NS_PER_TICK 40
#else
#define SYMGPU_NS_PER_TICK 10
#endif
#endif

// Nanoseconds since some fixed moment.
SYMGPU_FN u64 now_ns() {
#if SYMGPU_HIP
  return u64(wall_clock64()) * SYMGPU_NS_PER_TICK;
#else
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
#endif
}

}  // namespace symgpu
