// Each rank fills its copy with its rank, and then load-reduces its slice and stores the sums to all.
#include "symgpu.cuh"

using namespace symgpu;

SYMGPU_KERNEL void sum_ranks(Team team, Multicast<float> data, u64 len) {
  u64 first = u64(block_index()) * thread_count() + thread_index(), step = u64(block_count()) * thread_count();
  for (u64 index = first; index < len; index += step) data.local()[index] = float(team.rank);

  multicast_fence();
  if (!barrier_all(team)) return;  // across the grid and across ranks
  multicast_fence();

  u64 start = len * team.rank / team.size, end = len * (team.rank + 1) / team.size;
  for (u64 index = start + first; index < end; index += step) data.store(index, data.load_reduce(index));

  multicast_fence();
  barrier_all(team);
}
