// Remote atomics for teams that have no native ones: across PCIe, or with the heap in host memory.
//
// Each rank's memory has a lock, under which an update is a load and a store. The ranks compete for it by Lamport's
// bakery algorithm, which needs only loads, stores and fences, and serves them in turn. A ticket lock in the rank's own
// device memory lets one of its warps at a time take part.
#pragma once

#include "symgpu/lanes.cuh"
#include "symgpu/team.cuh"

namespace symgpu {
namespace detail {

enum class Update : u32 { Add, AddFloat, And, Or, Xor, Exchange, CompareExchange };

// One rank's state, in its device memory. The host mirrors the layout.
struct AtomicLock {
  Team team;
  // The ticket lock for each owner of memory.
  struct {
    u32 next;
    u32 serving;
  } warps[MAX_RANKS];

  // The bakery's ticket of each rank, in the memory of `owner`. Zero means that the rank does not want the lock.
  SYMGPU_FN u64* tickets(u32 owner) const { return team.state.peer(owner) + GRID_WORDS + BARRIER_SLOTS * team.size; }

  // False means that the team has failed.
  __device__ __attribute__((noinline)) bool acquire(u32 owner) {
    // Lower than every ticket, so the other ranks wait until this one has chosen.
    constexpr u64 CHOOSING = 1;
    u32 turn = fetch_add_relaxed<Scope::Device>(&warps[owner].next, 1);
    // Thousands of warps may be ahead, so each holder gets a deadline of its own.
    for (u32 holder; (holder = load_acquire<Scope::Device>(&warps[owner].serving)) != turn;) {
      for (Deadline deadline; load_relaxed<Scope::Device>(&warps[owner].serving) == holder;) {
        if (deadline.expired(team, team.rank, 2)) return false;
      }
    }
    u64* all = tickets(owner);
    store_relaxed(all + team.rank, CHOOSING);
    fence_seq_cst();
    u64 highest = 0;
    for (u32 rank = 0; rank < team.size; rank++) highest = greater(highest, load_relaxed(all + rank));
    // The rank in the low bits breaks ties.
    u64 ticket = (highest / MAX_RANKS + 1) * MAX_RANKS + team.rank;
    store_relaxed(all + team.rank, ticket);
    fence_seq_cst();
#pragma unroll 1
    for (u32 rank = 0; rank < team.size; rank++) {
      // Subtracting one makes zero the highest ticket.
      for (Deadline deadline; rank != team.rank && load_acquire(all + rank) - 1 < ticket - 1;) {
        if (deadline.expired(team, rank)) return false;
      }
    }
    return true;
  }

  SYMGPU_FN void release(u32 owner) {
    store_release(tickets(owner) + team.rank, 0);
    // The next warp's ticket must arrive after this store.
    fence();
    fetch_add_relaxed<Scope::Device>(&warps[owner].serving, 1);
  }
};

// The lock of the team that `at` belongs to, or null if that team has native atomics.
template <class T>
SYMGPU_FN AtomicLock* atomic_lock(Symmetric<T> at) {
  return reinterpret_cast<AtomicLock*>(at.peer_offsets[-1]);
}

SYMGPU_FN u32 add_as_floats(u32 a, u32 b) { return bit_cast<u32>(bit_cast<float>(a) + bit_cast<float>(b)); }
SYMGPU_FN u64 add_as_floats(u64 a, u64 b) { return bit_cast<u64>(bit_cast<double>(a) + bit_cast<double>(b)); }

template <class Word>
SYMGPU_FN Word updated(Update update, Word old, Word operand, Word expected) {
  switch (update) {
    case Update::Add: return old + operand;
    case Update::AddFloat: return add_as_floats(old, operand);
    case Update::And: return old & operand;
    case Update::Or: return old | operand;
    case Update::Xor: return old ^ operand;
    case Update::Exchange: return operand;
    default: return old == expected ? operand : old;
  }
}

// Runs `body` under the lock of `owner`'s memory, unless the team has failed.
//
// Lanes never wait for each other's lock, as a wavefront runs in lockstep. One lane takes it for all with that owner.
template <class Body>
SYMGPU_FN void under_lock(AtomicLock* lock, u32 owner, Body body) {
  const LaneMask lanes = active_lanes();
  const u64 key = reinterpret_cast<u64>(&lock->warps[owner]);
  for (LaneMask waiting = lanes; waiting != 0;) {
    const u32 leader = first_lane(waiting);
    const LaneMask group = lanes_like(leader, key, lanes);
    const bool leads = lane_index() == leader;
    const bool is_held = warp_ballot(leads && lock->acquire(owner), lanes) != 0;
    sync_warp(lanes);
    for (LaneMask turns = is_held ? group : 0; turns != 0; turns &= turns - 1) {
      if (lane_index() == first_lane(turns)) body();
      sync_warp(lanes);
    }
    if (leads && is_held) lock->release(owner);
    waiting &= ~group;
  }
}

// Updates a word of `owner`'s memory as a release, and returns what it held. If the team has failed, it changes
// nothing and returns `expected`, which ends a compare-and-swap loop.
template <class Word>
__device__ __attribute__((noinline)) Word update_under_lock(AtomicLock* lock, u32 owner, Word* word, Update update,
                                                            Word operand, Word expected = 0) {
  Word old = expected;
  under_lock(lock, owner, [&] {
    old = load_relaxed(word);
    store_release(word, updated(update, old, operand, expected));
  });
  return old;
}

}  // namespace detail
}  // namespace symgpu
