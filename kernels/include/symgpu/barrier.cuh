// A barrier across ranks.
#pragma once

#include "symgpu/signal.cuh"

namespace symgpu {

// All threads of one block of each rank wait here for each other. Each then sees what the others wrote before.
//
// Blocks that synchronise separately, or kernels that run at once, take different slots, below BARRIER_SLOTS. The
// count lives on the device, so a graph can replay it. All threads get false if the team has failed.
SYMGPU_FN bool barrier(const Team& team, u32 slot = 0) {
  if (slot >= BARRIER_SLOTS) {
    team.fail(Cause::OutOfRange, NO_PEER, slot);
    return false;
  }
  Symmetric<u64> arrivals = team.state + (GRID_WORDS + slot * team.size);
  // A rank's own word in its own copy counts its barriers.
  u64 epoch = thread_index() < team.size ? load_relaxed(arrivals.local + team.rank) + 1 : 0;
  __syncthreads();
  for (u32 peer = thread_index(); peer < team.size; peer += thread_count()) {
    signal_set(arrivals.peer(peer) + team.rank, epoch);
  }
  bool passed = true;
  for (u32 peer = thread_index(); passed && peer < team.size; peer += thread_count()) {
    passed = wait(team, arrivals.local + peer, Compare::AtLeast, epoch, peer);
  }
  return sync_block_all(passed);
}

}  // namespace symgpu
