// Loads, stores, atomics and fences with an ordering and a scope.
//
// They take aligned 32-bit and 64-bit integers in device, symmetric or pinned memory (not in shared memory).
// The scope is System unless given, which is what ranks need between them.
#pragma once

#include "symgpu/platform.cuh"

namespace symgpu {

enum class Scope { Block, Device, System };

namespace detail {

// System scope, for an atomic that runs only in a team with native atomics. A launch in any other team is refused if
// its kernel has a system-scope atomic without the comment that this puts in the PTX.
constexpr Scope GUARDED = Scope(3);
#define SYMGPU_GUARDED " // symgpu: guarded"

}  // namespace detail

#if SYMGPU_HIP

#define SYMGPU_HIP_SCOPE                              \
  (S == Scope::Block    ? __HIP_MEMORY_SCOPE_WORKGROUP \
   : S == Scope::Device ? __HIP_MEMORY_SCOPE_AGENT     \
                        : __HIP_MEMORY_SCOPE_SYSTEM)
#define SYMGPU_LOAD(ptx, order) return __hip_atomic_load(at, order, SYMGPU_HIP_SCOPE)
#define SYMGPU_STORE(ptx, order) __hip_atomic_store(at, value, order, SYMGPU_HIP_SCOPE)
#define SYMGPU_UPDATE(ptx, operation, type, builtin, order) return builtin(at, value, order, SYMGPU_HIP_SCOPE)

#else

// PTX spells the scope and the width into the instruction, and inline assembly takes only literals.
#define SYMGPU_ASM(head, tail, ...)                                         \
  if constexpr (S == Scope::Block) {                                        \
    asm volatile(head ".cta" tail : __VA_ARGS__ : "memory");                \
  } else if constexpr (S == Scope::Device) {                                \
    asm volatile(head ".gpu" tail : __VA_ARGS__ : "memory");                \
  } else if constexpr (S == Scope::System) {                                \
    asm volatile(head ".sys" tail : __VA_ARGS__ : "memory");                \
  } else {                                                                  \
    asm volatile(head ".sys" tail SYMGPU_GUARDED : __VA_ARGS__ : "memory"); \
  }
#define SYMGPU_BY_WIDTH(narrow, wide)                                    \
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "needs 32 or 64 bits"); \
  if constexpr (sizeof(T) == 4) {                                        \
    narrow                                                               \
  } else {                                                               \
    wide                                                                 \
  }
#define SYMGPU_LOAD(ptx, order)                                                          \
  T value;                                                                               \
  SYMGPU_BY_WIDTH(SYMGPU_ASM("ld" ptx, ".global.u32 %0, [%1];", "=r"(value) : "l"(at)), \
                  SYMGPU_ASM("ld" ptx, ".global.u64 %0, [%1];", "=l"(value) : "l"(at))) \
  return value
#define SYMGPU_STORE(ptx, order)                                                         \
  SYMGPU_BY_WIDTH(SYMGPU_ASM("st" ptx, ".global.u32 [%0], %1;", : "l"(at), "r"(value)), \
                  SYMGPU_ASM("st" ptx, ".global.u64 [%0], %1;", : "l"(at), "l"(value)))
#define SYMGPU_UPDATE(ptx, operation, type, builtin, order)                                                     \
  T old;                                                                                                        \
  SYMGPU_BY_WIDTH(                                                                                              \
      SYMGPU_ASM("atom" ptx, ".global" operation type "32 %0, [%1], %2;", "=r"(old) : "l"(at), "r"(value)), \
      SYMGPU_ASM("atom" ptx, ".global" operation type "64 %0, [%1], %2;", "=l"(old) : "l"(at), "l"(value))) \
  return old

#endif

template <Scope S = Scope::System, class T>
SYMGPU_FN T load_relaxed(const T* at) {
  SYMGPU_LOAD(".relaxed", __ATOMIC_RELAXED);
}

template <Scope S = Scope::System, class T>
SYMGPU_FN T load_acquire(const T* at) {
  SYMGPU_LOAD(".acquire", __ATOMIC_ACQUIRE);
}

template <Scope S = Scope::System, class T>
SYMGPU_FN void store_relaxed(T* at, Same<T> value) {
  SYMGPU_STORE(".relaxed", __ATOMIC_RELAXED);
}

template <Scope S = Scope::System, class T>
SYMGPU_FN void store_release(T* at, Same<T> value) {
  SYMGPU_STORE(".release", __ATOMIC_RELEASE);
}

// The updates return what the word held before. Across PCIe they are atomic only among the threads of one GPU, so a
// kernel that has one at System scope cannot take symmetric memory of a team without native atomics.
template <Scope S = Scope::System, class T>
SYMGPU_FN T fetch_add_relaxed(T* at, Same<T> value) {
  SYMGPU_UPDATE(".relaxed", ".add", ".u", __hip_atomic_fetch_add, __ATOMIC_RELAXED);
}

template <Scope S = Scope::System, class T>
SYMGPU_FN T fetch_add_release(T* at, Same<T> value) {
  SYMGPU_UPDATE(".release", ".add", ".u", __hip_atomic_fetch_add, __ATOMIC_RELEASE);
}

template <Scope S = Scope::System, class T>
SYMGPU_FN T fetch_add_acq_rel(T* at, Same<T> value) {
  SYMGPU_UPDATE(".acq_rel", ".add", ".u", __hip_atomic_fetch_add, __ATOMIC_ACQ_REL);
}

template <Scope S = Scope::System, class T>
SYMGPU_FN T fetch_or_relaxed(T* at, Same<T> value) {
  SYMGPU_UPDATE(".relaxed", ".or", ".b", __hip_atomic_fetch_or, __ATOMIC_RELAXED);
}

template <Scope S = Scope::System, class T>
SYMGPU_FN T fetch_and_relaxed(T* at, Same<T> value) {
  SYMGPU_UPDATE(".relaxed", ".and", ".b", __hip_atomic_fetch_and, __ATOMIC_RELAXED);
}

template <Scope S = Scope::System, class T>
SYMGPU_FN T exchange_relaxed(T* at, Same<T> value) {
  SYMGPU_UPDATE(".relaxed", ".exch", ".b", __hip_atomic_exchange, __ATOMIC_RELAXED);
}

// Stores `value` if the word holds `expected`.
template <Scope S = Scope::System, class T>
SYMGPU_FN T compare_exchange_relaxed(T* at, Same<T> expected, Same<T> value) {
#if SYMGPU_HIP
  __hip_atomic_compare_exchange_strong(at, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED, SYMGPU_HIP_SCOPE);
  return expected;
#else
  T old;
  SYMGPU_BY_WIDTH(SYMGPU_ASM("atom.relaxed", ".global.cas.b32 %0, [%1], %2, %3;", "=r"(old)
                             : "l"(at), "r"(expected), "r"(value)),
                  SYMGPU_ASM("atom.relaxed", ".global.cas.b64 %0, [%1], %2, %3;", "=l"(old)
                             : "l"(at), "l"(expected), "l"(value)))
  return old;
#endif
}

#if SYMGPU_HIP
#define SYMGPU_FENCE(ptx, order)                \
  if constexpr (S == Scope::Block) {            \
    __builtin_amdgcn_fence(order, "workgroup"); \
  } else if constexpr (S == Scope::Device) {    \
    __builtin_amdgcn_fence(order, "agent");     \
  } else {                                      \
    __builtin_amdgcn_fence(order, "");          \
  }
#else
#define SYMGPU_FENCE(ptx, order) SYMGPU_ASM("fence" ptx, ";", :)
#endif

// Makes the relaxed loads before it acquires, and the relaxed stores after it releases.
template <Scope S = Scope::System>
SYMGPU_FN void fence() {
  SYMGPU_FENCE(".acq_rel", __ATOMIC_ACQ_REL)
}

// As `fence`, and also keeps a store before it ahead of a load after it.
template <Scope S = Scope::System>
SYMGPU_FN void fence_seq_cst() {
  SYMGPU_FENCE(".sc", __ATOMIC_SEQ_CST)
}

#undef SYMGPU_ASM
#undef SYMGPU_BY_WIDTH
#undef SYMGPU_FENCE
#undef SYMGPU_HIP_SCOPE
#undef SYMGPU_LOAD
#undef SYMGPU_STORE
#undef SYMGPU_UPDATE

}  // namespace symgpu
