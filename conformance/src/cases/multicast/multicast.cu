#include "symgpu.cuh"

using namespace symgpu;

// Every call of the header, on single elements and on packs. The buffer has 64 words, in rows of 16.
SYMGPU_KERNEL void exercise(Team team, Multicast<u32> data, u32* totals) {
  u32 thread = thread_index();
  Multicast<float> floats = data.cast<float>();
  if (thread < 16) data.local()[thread] = team.rank + thread;
  if (thread < 16) floats.local()[16 + thread] = float(team.rank * thread);
  multicast_fence();
  if (!barrier(team)) return;
  multicast_fence();

  if (thread < 16) {
    totals[thread] = data.load_reduce(thread, Operation::Max);
    data.reduce(32 + thread, team.rank + thread);
  }
  if (thread < 4 && team.rank == team.size - 1) floats.store(48 + 4 * thread, floats.load_reduce_pack(16 + 4 * thread));
  multicast_fence();
  barrier(team);
}
