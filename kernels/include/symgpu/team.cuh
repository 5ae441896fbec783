// The handles that the host passes to kernels, and how a kernel fails its team.
//
// The host mirrors `Symmetric`, `Team` and the status word bit for bit.
#pragma once

#include "symgpu/memory.cuh"

namespace symgpu {

constexpr u32 MAX_RANKS = 64;
constexpr u32 NO_PEER = 0xff;
constexpr u64 GONE = 2;

// A place in a symmetric heap. 16 bytes, passed by value.
template <class T>
struct Symmetric {
  // This rank's copy.
  T* local;
  // A table in device memory with two rows of one entry for each rank, all modulo 2^64. Adding entry r of the first
  // row to `local` gives this rank's address of rank r's copy. Adding entry r of the second gives rank r's address of
  // this rank's copy.
  const u64* peer_offsets;

  // The copy of `rank`, which must be in the team.
  SYMGPU_FN T* peer(u32 rank) const {
    return reinterpret_cast<T*>(reinterpret_cast<u64>(local) + peer_offsets[rank]);
  }

  SYMGPU_FN Symmetric operator+(u64 elements) const { return {local + elements, peer_offsets}; }

  template <class U>
  SYMGPU_FN Symmetric<U> cast() const {
    return {reinterpret_cast<U*>(local), peer_offsets};
  }
};

// Why a team failed: bits 0 to 7 of its status word.
enum class Cause : u8 {
  // A wait passed its deadline.
  Timeout = 1,
  // The host failed the team and holds the reason: an abort, or a lost peer.
  Host = 2,
  // The peer made another collective call, or passed other arguments.
  Mismatch = 3,
  // The detail is a rank outside the team.
  BadPeer = 4,
  // The detail is a channel that the queue table lacks.
  BadChannel = 5,
  // A count, a range or an index (the detail) is out of bounds.
  OutOfRange = 6,
  // The peer has dropped the team and finished its work, so a wait for it cannot end.
  PeerLeft = 7,
};

// `Team::state` holds GRID_WORDS words that only this rank uses, then a word for each barrier slot and rank.
// Of the former, the last is set once a kernel has seen the team fail, and the rest serve barriers across a grid.
constexpr u32 GRID_WORDS = 32;
constexpr u32 BARRIER_SLOTS = 256;

// A rank's view of its team. 40 bytes, passed by value.
struct Team {
  u32 rank;
  u32 size;
  // How long one wait may take.
  u64 timeout_ns;
  // A word of pinned memory, zero until the team fails. Then it holds the cause in bits 0 to 7, the rank that
  // noticed in 8 to 15, the peer at fault or NO_PEER in 16 to 23, and a detail in 32 to 63. All ranks share
  // the one word, so none can finish on a failed rank's data and miss the failure. A word for each rank
  // follows it, which is GONE or more once that rank has left.
  u64* status;
  // GRID_WORDS + BARRIER_SLOTS * size words, zero at the start.
  Symmetric<u64> state;

  // Whether a kernel of this rank has already seen the team fail.
  SYMGPU_FN bool known_to_have_failed() const { return load_relaxed<Scope::Device>(state.local + GRID_WORDS - 1) != 0; }

  // Reads the status word in host memory. Each read takes a microsecond or two and delays fences, so keep them rare.
  SYMGPU_FN bool failed() const {
    if (load_relaxed(status) == 0) return false;
    store_relaxed<Scope::Device>(state.local + GRID_WORDS - 1, 1);
    return true;
  }

  // Fails the team, unless it has failed already. The kernel should then return.
  SYMGPU_FN void fail(Cause cause, u32 peer = NO_PEER, u32 detail = 0) const {
    // PCIe may lack atomics. Two failures at the same moment race, and either is a true first.
    u64 failure = u64(detail) << 32 | (peer & 0xff) << 16 | rank << 8 | u32(cause);
    if (load_relaxed(status) == 0) store_relaxed(status, failure);
    fence();
    store_relaxed<Scope::Device>(state.local + GRID_WORDS - 1, 1);
  }

  // Whether `peer` is a rank of the team. If not, the team fails.
  SYMGPU_FN bool check_peer(u32 peer) const {
    if (peer >= size) fail(Cause::BadPeer, NO_PEER, peer);
    return peer < size;
  }
};

static_assert(sizeof(Symmetric<u8>) == 16 && sizeof(Team) == 40, "the host mirrors these layouts");

// Bounds a polling loop: `for (Deadline deadline; !ready();) if (deadline.expired(team)) return false;`
class Deadline {
 public:
  // Whether the next `expired` does more than count, for a caller to whom naming the peer is costly.
  SYMGPU_FN bool is_due() const { return __builtin_expect((polls + 1) % POLLS_PER_CHECK == 0, false); }

  // Whether to give up, because the team has failed or because the wait for `peer` just timed out.
  // The wait may take `patience` times the team's timeout.
  SYMGPU_FN bool expired(const Team& team, u32 peer = NO_PEER, u32 patience = 1) {
    if (__builtin_expect(++polls % POLLS_PER_CHECK != 0, true)) return false;
    if (team.known_to_have_failed()) return true;
    u64 now = now_ns();
    // The clock may have been set back.
    if (start == 0 || now < start) start = now;
    u64 waited = now - start;
    // Block 0 asks the host every two milliseconds and the others less often, as they also learn from it.
    bool asks = u32(waited >> 21) - asked > blockIdx.x % 16;
    if (asks && team.failed()) return true;
    if (asks) asked = u32(waited >> 21);
    bool peer_left = peer != NO_PEER && peer == departed;
    if (peer_left || waited / patience >= team.timeout_ns) {
      team.fail(peer_left ? Cause::PeerLeft : Cause::Timeout, peer);
      return true;
    }
    // What it wrote before it left may still end the wait, so the caller polls on until the next check.
    if (asks && peer != NO_PEER && load_acquire(team.status + 1 + peer) >= GONE) departed = peer;
    return false;
  }

 private:
  // About 100 microseconds of polling, so that a healthy wait does not read the clock.
  static constexpr u32 POLLS_PER_CHECK = 256;
  u32 polls = 0;
  u32 asked = 0;
  u64 start = 0;
  u32 departed = NO_PEER;
};

}  // namespace symgpu
