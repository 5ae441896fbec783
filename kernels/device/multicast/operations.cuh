// The multicast operations on a stream. They are compiled twice: with `multimem`, and for any device.
#pragma once

#include "symgpu.cuh"

namespace symgpu {

// Calls `pack(index)` for whole packs, if `packs` allows them, and `single(index)` for the rest.
template <class T, bool PACKS, class OnPack, class OnSingle>
SYMGPU_FN void for_each_element(bool packs, u64 count, OnPack pack, OnSingle single) {
  u64 first = u64(blockIdx.x) * blockDim.x + threadIdx.x, step = u64(gridDim.x) * blockDim.x, packed = 0;
  if constexpr (PACKS) {
    constexpr u32 LANES = Pack<T>::LANES;
    packed = packs ? count / LANES * LANES : 0;
#pragma unroll 1
    for (u64 index = first * LANES; index < packed; index += step * LANES) pack(index);
  }
#pragma unroll 1
  for (u64 index = packed + first; index < count; index += step) single(index);
}

SYMGPU_FN bool aligned(const void* a, const void* b) { return (u64(a) | u64(b)) % 16 == 0; }

// Only the types that the switch sums in packs get the code for them.
template <class T>
constexpr bool PACKED = sizeof(T) == 2;
template <>
constexpr bool PACKED<float> = true;

template <class T>
SYMGPU_FN void load_reduce_all(Multicast<T> from, T* to, u64 count, Operation operation) {
  for_each_element<T, PACKED<T>>(
      aligned(from.local(), to), count,
      [&](u64 index) { *reinterpret_cast<Pack<T>*>(to + index) = from.load_reduce_pack(index, operation); },
      [&](u64 index) { to[index] = from.load_reduce(index, operation); });
}

// Taking a lock costs several trips across PCIe, so a block takes each rank's once, for all its elements.
template <class T>
SYMGPU_FN void reduce_under_locks(detail::AtomicLock* lock, Multicast<T> to, const T* from, u64 count,
                                  Operation operation) {
#pragma unroll 1
  for (u32 step = 0; step < to.ranks; step++) {
    // Blocks start at different ranks, so that all the locks are in use at once.
    const u32 owner = (blockIdx.x + lock->team.rank + step) % u32(to.ranks);
    if (!sync_block_all(threadIdx.x != 0 || lock->acquire(owner))) return;
    T* copy = to.copies.peer(owner);
    auto combine = [&](u64 index) { to.combine_unlocked(copy + index, from[index], operation); };
    for_each_element<T, false>(false, count, combine, combine);
    __syncthreads();
    if (threadIdx.x == 0) lock->release(owner);
  }
}

template <class T>
SYMGPU_FN void reduce_all(Multicast<T> to, const T* from, u64 count, Operation operation) {
  if (detail::AtomicLock* lock = detail::atomic_lock(to.copies)) {
    return reduce_under_locks(lock, to, from, count, operation);
  }
  // Emulated, a pack is no faster than its lanes.
  for_each_element<T, PACKED<T> && SYMGPU_MULTIMEM>(
      to.group && operation == Operation::Sum && aligned(to.local(), from), count,
      [&](u64 index) {
        multimem::reduce(reinterpret_cast<Pack<T>*>(to.group + index), *reinterpret_cast<const Pack<T>*>(from + index),
                         Operation::Sum);
      },
      [&](u64 index) { to.reduce(index, from[index], operation); });
}

template <class T>
SYMGPU_FN void store_all(Multicast<T> to, const T* from, u64 count) {
  for_each_element<T, true>(
      aligned(to.local(), from), count,
      [&](u64 index) { to.store(index, *reinterpret_cast<const Pack<T>*>(from + index)); },
      [&](u64 index) { to.store(index, from[index]); });
}

SYMGPU_KERNEL void multicast_load_reduce(Multicast<u8> from, u8* to, u64 count, u32 type, u32 operation) {
#define SYMGPU_CALL(T) load_reduce_all(from.cast<T>(), reinterpret_cast<T*>(to), count, Operation(operation))
  SYMGPU_WITH_TYPE(Type(type), SYMGPU_CALL)
#undef SYMGPU_CALL
}

SYMGPU_KERNEL void multicast_reduce(Multicast<u8> to, const u8* from, u64 count, u32 type, u32 operation) {
#define SYMGPU_CALL(T) reduce_all(to.cast<T>(), reinterpret_cast<const T*>(from), count, Operation(operation))
  SYMGPU_WITH_TYPE(Type(type), SYMGPU_CALL)
#undef SYMGPU_CALL
}

SYMGPU_KERNEL void multicast_store(Multicast<u8> to, const u8* from, u64 bytes) {
  if ((u64(to.local()) | u64(from) | bytes) % 4 == 0) {
    store_all(to.cast<u32>(), reinterpret_cast<const u32*>(from), bytes / 4);
  } else {
    store_all(to, from, bytes);
  }
}

}  // namespace symgpu
