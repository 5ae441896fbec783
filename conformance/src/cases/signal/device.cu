// The device header's one-sided operations, as a user's kernels call them.
#include "symgpu.cuh"

using namespace symgpu;

// Runs `body<G>(group)` on each group of the block, where `scope` is a `By`.
#define EACH_GROUP(scope, body, ...)                        \
  if (scope == By::Thread) {                                \
    body<By::Thread>(thread_index(), __VA_ARGS__);          \
  } else if (scope == By::Warp) {                           \
    body<By::Warp>(warp_index(), __VA_ARGS__);              \
  } else {                                                  \
    body<By::Block>(0, __VA_ARGS__);                        \
  }

// Each group sends its `count` bytes to the next rank, waits for the previous rank's, and reads them back out.
template <By G>
SYMGPU_FN void pass_on(u32 group, Team team, Symmetric<u8> inbox, const u8* from, u8* out, u64 count,
                       Symmetric<u64> signals) {
  u64 at = group * count;
  u32 next = (team.rank + 1) % team.size, previous = (team.rank + team.size - 1) % team.size;
  if (!put_signal<G>(team, inbox + at, from + at, count, signals + group, SignalOp::Add, 1, next)) return;
  if (!wait_signal<G>(team, signals + group, Compare::AtLeast, 1, previous)) return;
  get<G>(team, out + at, inbox + at, count, team.rank);
}

SYMGPU_KERNEL void ring(Team team, By scope, Symmetric<u8> inbox, const u8* from, u8* out, u64 count,
                        Symmetric<u64> signals) {
  EACH_GROUP(scope, pass_on, team, inbox, from, out, count, signals)
}

// The first group scatters rows to the next rank, and after a barrier gathers them back. Then it tells that rank.
template <By G>
SYMGPU_FN void there_and_back(u32 group, Team team, Symmetric<u32> grid, const u32* from, u32* out, Rows rows,
                              Symmetric<u64> done) {
  u32 next = (team.rank + 1) % team.size;
  if (group != 0 || !put_strided<G>(team, grid, from, rows, next)) return;
  quiet<G>();
  if (!barrier<G>(team, 3)) return;
  get_strided<G>(team, out, grid, Rows{rows.count, rows.length, rows.from_stride, rows.to_stride}, next);
  fence<G>();
  signal<G>(team, done, SignalOp::Set, 9, next);
}

SYMGPU_KERNEL void rows(Team team, By scope, Symmetric<u32> grid, const u32* from, u32* out, Rows rows,
                        Symmetric<u64> done) {
  EACH_GROUP(scope, there_and_back, team, grid, from, out, rows, done)
}

// Every thread of every rank hits `peer`'s cells. There are at most 64 threads in all.
SYMGPU_KERNEL void atomics(Team team, Symmetric<u64> wide, Symmetric<i32> narrow, Symmetric<float> single,
                           Symmetric<double> twice, u64* tickets, u32 peer) {
  u32 me = team.rank * thread_count() + thread_index();
  tickets[thread_index()] = atomic_add(team, wide, 1, peer);
  atomic_or(team, wide + 1, 1ull << me, peer);
  atomic_xor(team, wide + 2, 1ull << me | 1ull << 63, peer);
  atomic_and(team, wide + 3, ~(1ull << me), peer);
  atomic_add(team, wide + 5, atomic_exchange(team, wide + 4, me + 1, peer), peer);
  atomic_add(team, narrow, -2, peer);
  if (atomic_compare_exchange(team, narrow + 1, 0, 77, peer) == 0) atomic_add(team, narrow + 2, 1, peer);
  atomic_add(team, single, 0.5f, peer);
  atomic_add(team, twice, 0.25, peer);
  if (me == 0) atomic_store(team, single + 1, atomic_load(team, single + 2, peer) + 1.5f, peer);
}

// In each round, every block reads what another block wrote in the step before: of this rank, then of the next.
SYMGPU_KERNEL void rotate(Team team, Symmetric<u32> cells, u32* spare, u32 rounds) {
  u32 threads = block_count() * thread_count(), me = block_index() * thread_count() + thread_index();
  for (u32 round = 0; round < rounds; ++round) {
    spare[me] = cells.local[me] + 1;
    if (!grid_barrier(team, 1)) return;
    u32 value = spare[(me + thread_count()) % threads];
    if (!barrier_all(team)) return;
    put(team, cells + me, &value, 1, (team.rank + 1) % team.size);
    if (!barrier_all(team)) return;
  }
}

SYMGPU_KERNEL void put_to(Team team, Symmetric<u64> cells, u32 peer) {
  u64 value = 1;
  put(team, cells, &value, 1, peer);
  atomic_add(team, cells, 1, peer);
  signal(team, cells, SignalOp::Add, 1, peer);
}
