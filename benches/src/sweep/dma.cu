// A message goes round the ranks through DMA queues: each puts as soon as the one before has.
#include "symgpu.cuh"

using namespace symgpu;

SYMGPU_KERNEL void relay(DmaQueues dma, Symmetric<u8> inbox, const u8* message, u64 bytes, Symmetric<u64> arrivals,
                         u32 laps) {
  const Team& team = dma.team;
  // The count lives on the device, so that a graph can be replayed.
  u64 done = arrivals.local[1];
  for (u64 lap = done + 1; lap <= done + laps; lap++) {
    if (team.rank != 0 && !wait(team, arrivals.local, Compare::AtLeast, lap)) return;
    if (!dma.put_signal(inbox, message, bytes, arrivals, lap, (team.rank + 1) % team.size, 0)) return;
    if (team.rank == 0 && !wait(team, arrivals.local, Compare::AtLeast, lap)) return;
  }
  arrivals.local[1] = done + laps;
  dma.flush_all();
}
