// Puts, gets, remote atomics and barriers.
//
// `By` says who calls: one thread, or all threads of a warp or a block, with the same arguments. A group's call
// sees what its threads wrote before, and all of them see its effect afterwards. A call that returns false has
// failed the team or found it failed, and the kernel should return. A peer outside the team touches no memory.
#pragma once

#include "symgpu/atomic_lock.cuh"
#include "symgpu/barrier.cuh"

namespace symgpu {

enum class By { Thread, Warp, Block };

enum class SignalOp : u32 { Set, Add };

// `count` rows of `length` elements. The strides, in elements, are from one row's start to the next.
struct Rows {
  u64 count;
  u64 length;
  u64 to_stride;
  u64 from_stride;
};

// Barriers across a grid that run at once take different slots below this.
constexpr u32 GRID_SLOTS = GRID_WORDS - 1;

namespace detail {

template <By G>
SYMGPU_FN u32 position() {
  return G == By::Thread ? 0 : G == By::Warp ? lane_index() : thread_index();
}

template <By G>
SYMGPU_FN u32 extent() {
  if (G == By::Warp) return lesser(WARP_SIZE, thread_count() - warp_index() * WARP_SIZE);
  return G == By::Thread ? 1 : thread_count();
}

template <By G>
SYMGPU_FN void sync() {
  if constexpr (G == By::Block) {
    __syncthreads();
  } else if constexpr (G == By::Warp) {
    sync_warp(warp_lanes());
  } else {
    // Copies move words of other types than the caller's.
    asm volatile("" ::: "memory");
  }
}

template <By G>
SYMGPU_FN bool sync_all(bool vote) {
  if constexpr (G == By::Block) return sync_block_all(vote);
  sync<G>();
  if constexpr (G == By::Warp) return warp_ballot(!vote, warp_lanes()) == 0;
  return vote;
}

struct alignas(16) Wide {
  u64 halves[2];
};

template <class Word>
SYMGPU_FN void copy_words(void* to, const void* from, u64 count, u64 first, u64 step) {
  for (u64 at = first; at < count; at += step) static_cast<Word*>(to)[at] = static_cast<const Word*>(from)[at];
}

// One of `step` threads' share of a copy, in the widest words that both ends are aligned to.
SYMGPU_FN void copy_share(void* to, const void* from, u64 bytes, u64 first, u64 step) {
  u64 addresses = reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from), done = 0;
  if (addresses % 16 == 0) {
    copy_words<Wide>(to, from, bytes / 16, first, step);
    done = bytes / 16 * 16;
  } else if (addresses % 4 == 0) {
    copy_words<u32>(to, from, bytes / 4, first, step);
    done = bytes / 4 * 4;
  }
  copy_words<u8>(to, from, bytes, done + first, step);
}

template <By G, class T>
SYMGPU_FN void copy(T* to, const T* from, Rows rows) {
  sync<G>();
  u32 threads = extent<G>(), me = position<G>();
  // Short rows go to one thread each, and long ones are shared.
  bool shared = rows.count == 1 || rows.length * sizeof(T) > 64;
  for (u64 row = shared ? 0 : me; row < rows.count; row += shared ? 1 : threads) {
    copy_share(to + row * rows.to_stride, from + row * rows.from_stride, rows.length * sizeof(T), shared ? me : 0,
               shared ? threads : 1);
  }
  sync<G>();
}

SYMGPU_FN void update(Symmetric<u64> word, SignalOp op, u64 value, u32 peer) {
  if (op == SignalOp::Set) {
    signal_set(word.peer(peer), value);
  } else if (AtomicLock* lock = atomic_lock(word)) {
    update_under_lock(lock, peer, word.peer(peer), Update::Add, value);
  } else {
    fetch_add_release<GUARDED>(word.peer(peer), value);
  }
}

template <u32 Bytes>
struct Unsigned {
  static_assert(Bytes == 4, "needs 32 or 64 bits");
  using Type = u32;
};
template <>
struct Unsigned<8> {
  using Type = u64;
};
template <class T>
using Bits = typename Unsigned<sizeof(T)>::Type;

template <class T>
SYMGPU_FN T fetch_add(T* at, T value) {
  return fetch_add_relaxed<GUARDED>(at, value);
}

SYMGPU_FN float fetch_add(float* at, float value) {
#if SYMGPU_HIP
  return __hip_atomic_fetch_add(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
#else
  asm volatile("atom.relaxed.sys.global.add.f32 %0, [%1], %0;" SYMGPU_GUARDED : "+f"(value) : "l"(at) : "memory");
  return value;
#endif
}

SYMGPU_FN double fetch_add(double* at, double value) {
#if SYMGPU_HIP
  return __hip_atomic_fetch_add(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
#else
  asm volatile("atom.relaxed.sys.global.add.f64 %0, [%1], %0;" SYMGPU_GUARDED : "+d"(value) : "l"(at) : "memory");
  return value;
#endif
}

template <class T>
SYMGPU_FN Bits<T>* bits_on(Symmetric<T> at, u32 peer) {
  return reinterpret_cast<Bits<T>*>(at.peer(peer));
}

template <class T>
SYMGPU_FN T fetch_xor(T* word, T value) {
#if SYMGPU_HIP
  return __hip_atomic_fetch_xor(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
#else
  if constexpr (sizeof(Bits<T>) == 4) {
    asm volatile("atom.relaxed.sys.global.xor.b32 %0, [%1], %0;" SYMGPU_GUARDED : "+r"(value) : "l"(word) : "memory");
  } else {
    asm volatile("atom.relaxed.sys.global.xor.b64 %0, [%1], %0;" SYMGPU_GUARDED : "+l"(value) : "l"(word) : "memory");
  }
  return value;
#endif
}

// A remote atomic: the instruction where the team has native atomics, and otherwise an update under its lock.
template <Update U, class T>
SYMGPU_FN T atomic(const Team& team, Symmetric<T> at, T value, u32 peer, T expected = T()) {
  if (!team.check_peer(peer)) return T();
  Bits<T>* word = bits_on(at, peer);
  const Bits<T> operand = bit_cast<Bits<T>>(value), compared = bit_cast<Bits<T>>(expected);
  if (AtomicLock* lock = atomic_lock(at)) return bit_cast<T>(update_under_lock(lock, peer, word, U, operand, compared));
  if constexpr (U == Update::Add || U == Update::AddFloat) {
    return fetch_add(at.peer(peer), value);
  } else if constexpr (U == Update::And) {
    return fetch_and_relaxed<GUARDED>(at.peer(peer), value);
  } else if constexpr (U == Update::Or) {
    return fetch_or_relaxed<GUARDED>(at.peer(peer), value);
  } else if constexpr (U == Update::Xor) {
    return fetch_xor(at.peer(peer), value);
  } else if constexpr (U == Update::Exchange) {
    return bit_cast<T>(exchange_relaxed<GUARDED>(word, operand));
  } else {
    return bit_cast<T>(compare_exchange_relaxed<GUARDED>(word, compared, operand));
  }
}

}  // namespace detail

// Copies rows from this rank's memory to `peer`'s copy of `to`. The ranges do not overlap.
template <By G = By::Thread, class T>
SYMGPU_FN bool put_strided(const Team& team, Symmetric<T> to, const Same<T>* from, Rows rows, u32 peer) {
  if (!team.check_peer(peer)) return false;
  detail::copy<G>(to.peer(peer), from, rows);
  return true;
}

// Copies rows from `peer`'s copy of `from` to this rank's memory. They have arrived when it returns.
template <By G = By::Thread, class T>
SYMGPU_FN bool get_strided(const Team& team, Same<T>* to, Symmetric<T> from, Rows rows, u32 peer) {
  if (!team.check_peer(peer)) return false;
  detail::copy<G, T>(to, from.peer(peer), rows);
  return true;
}

// The source may be reused on return. The peer sees the elements after a later signal or barrier of the caller.
template <By G = By::Thread, class T>
SYMGPU_FN bool put(const Team& team, Symmetric<T> to, const Same<T>* from, u64 count, u32 peer) {
  return put_strided<G>(team, to, from, Rows{1, count, 0, 0}, peer);
}

template <By G = By::Thread, class T>
SYMGPU_FN bool get(const Team& team, Same<T>* to, Symmetric<T> from, u64 count, u32 peer) {
  return get_strided<G>(team, to, from, Rows{1, count, 0, 0}, peer);
}

// Updates `peer`'s copy of `word` once. Whoever waits for that sees what the group wrote before.
template <By G = By::Thread>
SYMGPU_FN bool signal(const Team& team, Symmetric<u64> word, SignalOp op, u64 value, u32 peer) {
  if (!team.check_peer(peer)) return false;
  detail::sync<G>();
  if (detail::position<G>() == 0) detail::update(word, op, value, peer);
  return true;
}

template <By G = By::Thread, class T>
SYMGPU_FN bool put_signal(const Team& team, Symmetric<T> to, const Same<T>* from, u64 count, Symmetric<u64> word,
                          SignalOp op, u64 value, u32 peer) {
  if (!put<G>(team, to, from, count, peer)) return false;
  if (detail::position<G>() == 0) detail::update(word, op, value, peer);
  return true;
}

// Waits for this rank's copy of `word`. Naming the `peer` that will signal ends the wait if that rank leaves.
template <By G = By::Thread>
SYMGPU_FN bool wait_signal(const Team& team, Symmetric<u64> word, Compare compare, u64 operand, u32 peer = NO_PEER) {
  if (peer != NO_PEER && !team.check_peer(peer)) return false;
  return detail::sync_all<G>(detail::position<G>() != 0 || wait(team, word.local, compare, operand, peer));
}

// Orders the group's earlier puts and atomics before its later ones, for every peer.
template <By G>
SYMGPU_FN void fence() {
  detail::sync<G>();
  fence<Scope::System>();
}

// Returns when the group's earlier puts and atomics have reached their peers.
template <By G = By::Thread>
SYMGPU_FN void quiet() {
  detail::sync<G>();
  fence_seq_cst();
}

// As the block's `barrier(team, slot)`, for one thread or one warp of each rank.
template <By G>
SYMGPU_FN bool barrier(const Team& team, u32 slot = 0) {
  if constexpr (G == By::Block) return barrier(team, slot);
  if (slot >= BARRIER_SLOTS) {
    team.fail(Cause::OutOfRange, NO_PEER, slot);
    return false;
  }
  Symmetric<u64> arrivals = team.state + (GRID_WORDS + slot * team.size);
  u64 epoch = load_relaxed(arrivals.local + team.rank) + 1;
  u32 first = detail::position<G>(), step = detail::extent<G>();
  detail::sync<G>();
  for (u32 peer = first; peer < team.size; peer += step) signal_set(arrivals.peer(peer) + team.rank, epoch);
  bool met = true;
  for (u32 peer = first; met && peer < team.size; peer += step) {
    met = wait(team, arrivals.local + peer, Compare::AtLeast, epoch, peer);
  }
  return detail::sync_all<G>(met);
}

// All threads of this rank's grid meet here. Every block must be resident, as a cooperative launch ensures.
SYMGPU_FN bool grid_barrier(const Team& team, u32 slot = 0) {
  if (slot >= GRID_SLOTS) {
    team.fail(Cause::OutOfRange, NO_PEER, slot);
    return false;
  }
  __syncthreads();
  bool met = true;
  if (thread_index() == 0) {
    // The arrivals add up to the top bit, whatever the grid's size, so the word never needs a reset.
    constexpr u64 PHASE = 1ull << 63;
    u64* word = team.state.local + slot;
    u64 before = fetch_add_acq_rel<Scope::Device>(word, block_index() == 0 ? PHASE - (block_count() - 1) : 1);
    for (Deadline deadline; met && ((load_acquire<Scope::Device>(word) ^ before) & PHASE) == 0;) {
      // Longer than a wait for a peer, whose error says more.
      met = !deadline.expired(team, NO_PEER, 2);
    }
  }
  return sync_block_all(met);
}

// All threads of every rank's grid meet here. It uses `slot` of both kinds of barrier.
SYMGPU_FN bool barrier_all(const Team& team, u32 slot = 0) {
  return grid_barrier(team, slot) && (block_index() != 0 || barrier(team, slot)) && grid_barrier(team, slot);
}

// Atomics on `peer`'s copy of `at`, for one thread. They are relaxed, and return the earlier value, or zero for a
// peer outside the team. They take 32-bit and 64-bit integers, and all but the bitwise ones float and double too.
// Where the team has no native atomics they take a lock, and are atomic against each other and signals that add.
template <class T>
SYMGPU_FN T atomic_add(const Team& team, Symmetric<T> at, Same<T> value, u32 peer) {
  constexpr bool IS_FLOAT = T(1) / T(2) != T(0);
  return detail::atomic<IS_FLOAT ? detail::Update::AddFloat : detail::Update::Add>(team, at, value, peer);
}

template <class T>
SYMGPU_FN T atomic_load(const Team& team, Symmetric<T> at, u32 peer) {
  return team.check_peer(peer) ? bit_cast<T>(load_relaxed(detail::bits_on(at, peer))) : T();
}

template <class T>
SYMGPU_FN T atomic_exchange(const Team& team, Symmetric<T> at, Same<T> value, u32 peer) {
  return detail::atomic<detail::Update::Exchange>(team, at, value, peer);
}

template <class T>
SYMGPU_FN void atomic_store(const Team& team, Symmetric<T> at, Same<T> value, u32 peer) {
  // A plain store could land between the load and the store of an update under the lock.
  if (detail::atomic_lock(at)) {
    atomic_exchange(team, at, value, peer);
  } else if (team.check_peer(peer)) {
    store_relaxed(detail::bits_on(at, peer), bit_cast<detail::Bits<T>>(value));
  }
}

// Stores `value` if the element has the bits of `expected`.
template <class T>
SYMGPU_FN T atomic_compare_exchange(const Team& team, Symmetric<T> at, Same<T> expected, Same<T> value, u32 peer) {
  return detail::atomic<detail::Update::CompareExchange>(team, at, value, peer, expected);
}

template <class T>
SYMGPU_FN T atomic_and(const Team& team, Symmetric<T> at, Same<T> value, u32 peer) {
  return detail::atomic<detail::Update::And>(team, at, value, peer);
}

template <class T>
SYMGPU_FN T atomic_or(const Team& team, Symmetric<T> at, Same<T> value, u32 peer) {
  return detail::atomic<detail::Update::Or>(team, at, value, peer);
}

template <class T>
SYMGPU_FN T atomic_xor(const Team& team, Symmetric<T> at, Same<T> value, u32 peer) {
  return detail::atomic<detail::Update::Xor>(team, at, value, peer);
}

}  // namespace symgpu
