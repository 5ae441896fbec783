// How the blocks of one collective call meet their peers, and find out whether all ranks made the same call.
//
// Block b of each rank meets only block b of the others. The host mirrors the structs and constants of this folder.
#pragma once

#include "symgpu.cuh"

#define LIKELY(condition) __builtin_expect(bool(condition), true)

namespace symgpu {

// A launch does all steps of a call, unless kernels may not spin. Then ARRIVE and AWAIT are launched
// separately, and a barrier of stream operations follows each.
enum Step : u32 { ARRIVE = 1, AWAIT = 2, LEAVE = 4 };

struct Call {
  Team team;
  // For each block: its counters, then two rows of greetings with a word for each rank.
  Symmetric<u64> desks;
  // What ranks must agree on. The two lowest bits are zero.
  u64 signature;
  u32 desk_words;
  u32 steps;
};

// They live on the device, so that a graph can be replayed.
struct alignas(8) Counters {
  u32 meetings;
  u32 packet_rounds;
};

SYMGPU_FN u64* desk(const Call& call) { return call.desks.local + blockIdx.x * call.desk_words; }

SYMGPU_FN Counters& counters(const Call& call) { return *reinterpret_cast<Counters*>(desk(call)); }

// No rank gets two meetings ahead of another, so two rows suffice, and a tag tells a greeting from the one before
// in its row. The tag is never zero, which is what a new row holds.
SYMGPU_FN u64 tagged(u64 signature, u32 meeting) { return signature | (1 + (meeting >> 1 & 1)); }

SYMGPU_FN bool same_tag(u64 a, u64 b) { return ((a ^ b) & 3) == 0; }

SYMGPU_FN u64* greetings(const Call& call, u32 meeting) { return desk(call) + 1 + (meeting & 1) * call.team.size; }

template <class T>
SYMGPU_FN T* displaced(T* local, u64 distance) {
  return reinterpret_cast<T*>(reinterpret_cast<u64>(local) + distance);
}

// Whether two signatures agree. If not, the team fails, and the detail is the number of the first field that differs.
SYMGPU_FN bool agree(const Team& team, u64 ours, u64 theirs, u32 peer) {
  u64 differ = ours ^ theirs;
  if (LIKELY(differ == 0)) return true;
  // From the top: collective, type, reduction, root, count, algorithm, buffers.
  u32 field = 1 + !(differ >> 60) + !(differ >> 56) + !(differ >> 53) + !(differ >> 47) +
              !(differ >> 25) + !(differ >> 22);
  team.fail(Cause::Mismatch, peer, field);
  return false;
}

// Waits for the greeting that `peer` leaves at `word`, and checks it.
template <bool ACQUIRE>
SYMGPU_FN bool await_greeting(const Team& team, const u64* word, u64 greeting, u32 peer) {
  for (Deadline deadline;;) {
    u64 seen = ACQUIRE ? load_acquire(word) : load_relaxed(word);
    if (same_tag(seen, greeting)) return agree(team, greeting, seen, peer);
    if (deadline.expired(team, peer)) return false;
  }
}

// A barrier with the same block of every rank, before and after the work on their buffers.
//
// Thread r deals with rank r. The block has at least 2 * MAX_RANKS threads, and all of them make each call.
class Meeting {
 public:
  SYMGPU_FN explicit Meeting(const Call& call) : call(call) {}

  // Whether to go on: every rank has reached this call, and its earlier work is visible.
  SYMGPU_FN bool enter() {
    __shared__ u64 peer_offsets[MAX_RANKS];
    __shared__ u32 meetings[MAX_RANKS];
    // The fence and the loads each take a good part of a microsecond, so different warps do them at once.
    u32 helper = threadIdx.x - MAX_RANKS;
    if (is_greeter() && call.steps & ARRIVE) fence();
    if (helper < call.team.size && call.steps != 0) {
      u64 distance = call.desks.peer_offsets[helper];
      meetings[helper] = counters(call).meetings;
      peer_offsets[helper] = distance;
    }
    // With no steps this copies what an earlier launch left, which is nothing if that one failed.
    if (call.steps == 0) return sync_block_all(threadIdx.x != 0 || !call.team.known_to_have_failed());
    __syncthreads();

    bool met = call.steps & AWAIT;
    if (is_greeter()) {
      past = meetings[threadIdx.x];
      distance = peer_offsets[threadIdx.x];
      if (call.steps & ARRIVE) store_relaxed(peers_word(past + 1), tagged(call.signature, past + 1));
      if (call.steps & AWAIT) met = await(past + 1);
    }
    met = sync_block_all(met);
    if (helper == 0 && met) counters(call).meetings = meetings[0] + (call.steps & LEAVE ? 2 : 1);
    return met;
  }

  // Holds the kernel until the peers are done with this rank's buffers.
  SYMGPU_FN void leave() {
    if (!(call.steps & LEAVE)) return;
    __syncthreads();
    if (!is_greeter()) return;
    store_release(peers_word(past + 2), tagged(call.signature, past + 2));
    // Any sooner, and blocks of the next kernel pile up on the few multiprocessors that are free by then.
    admit_next_kernel();
    await(past + 2);
  }

 private:
  SYMGPU_FN bool is_greeter() const { return threadIdx.x < call.team.size; }

  SYMGPU_FN u64* peers_word(u32 meeting) const {
    return displaced(greetings(call, meeting) + call.team.rank, distance);
  }

  SYMGPU_FN bool await(u32 meeting) const {
    u64* word = greetings(call, meeting) + threadIdx.x;
    return await_greeting<true>(call.team, word, tagged(call.signature, meeting), threadIdx.x);
  }

  const Call& call;
  u64 distance = 0;
  u32 past = 0;
};

}  // namespace symgpu
