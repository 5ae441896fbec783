// The all-reduce for messages of middle size: two hops of packets, with no fence and no barrier between them.
//
// A task is a run of the message with one row for each rank. A warp sends each row to its rank, reduces the rows that
// it gets, in rank order, and sends the result to all. It does a batch of tasks at once, and deals only with the same
// warp of the other ranks.
//
// The packets are dense. Each 64-bit word gives up just its lowest bit for the flag, and the last lanes of the warp
// carry the bits that were given up. One bit suffices because every use of a mailbox writes all of it, so the flag can
// simply flip. No credits are needed either: a rank sends its next rows only when it has all results of the previous
// ones, and a result shows that its sender has read its own mailboxes.
#pragma once

#include "collective/ll_fast.cuh"

namespace symgpu {

// A row takes this many lanes. On AMD, a wavefront works on two.
constexpr u32 ROW_LANES = 32;
// The lanes with data. Thirty keep a row a whole number of 32-byte sectors.
constexpr u32 DATA_LANES = 30;
constexpr u32 ROW_BYTES = DATA_LANES * sizeof(Quad);
constexpr u32 MAX_ROW_WARPS = 15;
// The most rows of a batch.
constexpr u32 BATCH_ROWS = FAST_RANKS;
// A batch is one task, or as many as fill this many rows. More would cost registers, and so latency.
constexpr u32 LEAST_BATCH_ROWS = 4;

struct TwoShot {
  Call call;
  // For each warp and each of the two hops, BATCH_ROWS rows of packets. They share a segment with the signal pads.
  Packet* mailboxes;
  // For each warp, a bit for each task of a batch: the flag that it used last. In this GPU's own memory.
  u32* last_flags;
  const u8* input;
  u32 bytes;
  // The rows that a task takes in a batch: the ranks, rounded up to 2, 4 or 8.
  u32 task_rows;
  // The warps of a block that move data. One more exchanges the flags that hold the signature.
  u32 warps;
  Reduction reduction;
  // Entry i of these two is for the rank i places after this one: its peer offset, and the place of its row in a task.
  // Past the last rank, that place is beyond every task.
  u64 peer_offsets[FAST_RANKS];
  u32 row_offsets[FAST_RANKS];
};

// The votes of the lanes of this thread's row.
SYMGPU_FN u32 row_ballot(bool vote) { return u32(warp_ballot(vote) >> threadIdx.x % WARP_SIZE / ROW_LANES * ROW_LANES); }

// All lanes of a row call these two together.
SYMGPU_FN Packet pack_row(Quad data, u32 flag) {
  Packet packet;
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    u32 low = data.word[2 * i], lowest_bits = row_ballot(low & 1);
    u32 high = threadIdx.x % ROW_LANES < DATA_LANES ? data.word[2 * i + 1] : lowest_bits;
    packet.half[i] = u64(high) << 32 | (low & ~1u) | flag;
  }
  return packet;
}

SYMGPU_FN Quad unpack_row(Packet packet) {
  Quad data;
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    u32 high = u32(packet.half[i] >> 32), lowest_bits = shuffle(high, threadIdx.x % WARP_SIZE | (ROW_LANES - 1));
    data.word[2 * i] = (u32(packet.half[i]) & ~1u) | (lowest_bits >> threadIdx.x % ROW_LANES & 1);
    data.word[2 * i + 1] = high;
  }
  return data;
}

// Waits for row `task * N + i` of a mailbox for each such bit of `rows`, where task t has bit t of `flags`. The other
// packets of those tasks stay as they are, and must have the right flag already. All lanes of a row get one answer.
template <u32 TASKS, u32 N>
SYMGPU_FN bool await_rows(const Team& team, const Packet* mailbox, u32 first_rank, u32 rows, u32 flags,
                          Packet (&packets)[TASKS][N]) {
  auto staleness = [&](u32 task, u32 i) {
    return (u32(packets[task][i].half[0]) ^ flags >> task) | (u32(packets[task][i].half[1]) ^ flags >> task);
  };
  bool expired = false;
  for (Deadline deadline; !expired;) {
#pragma unroll
    for (u32 i = 0; i < TASKS * N; i++) load_packet(packets[i / N][i % N], mailbox + i * ROW_LANES, rows & 1 << i);
#pragma unroll
    for (u32 task = 0; task < TASKS; task++) {
      u32 stale = 0;
#pragma unroll
      for (u32 i = 0; i < N; i++) stale |= staleness(task, i);
      if (!(stale & 1)) rows &= ~(((1 << N) - 1) << task * N);
    }
    if (LIKELY(rows == 0)) break;
    // Only the first task is searched for the late rank.
    u32 late = NO_PEER;
    if (deadline.is_due()) {
#pragma unroll
      for (u32 i = 0; i < N; i++) late = staleness(0, i) & 1 ? first_rank + i : late;
    }
    expired = deadline.expired(team, late);
  }
  return row_ballot(expired) == 0;
}

// One warp's batch, as one of its lanes sees it.
struct Batch {
  const TwoShot& job;
  // The lane's place in the mailbox of the first hop.
  Packet* mailbox;
  // Where the lane's quad of the first row lies in the message, and how far apart the tasks are.
  u32 start;
  u32 stride;
  u32 tasks;
  // A bit for each task.
  u32 flags;

  SYMGPU_FN const u8* input(u32 task) const { return job.input + (start + task * stride); }
  SYMGPU_FN u8* output(u32 task) const { return job.call.output + (start + task * stride); }

  // The bytes from there to the end of the message, but no more than a task has. Zero in a lane with no data.
  SYMGPU_FN u32 bytes(u32 task) const {
    u32 left = job.bytes - lesser(job.bytes, start + task * stride);
    return threadIdx.x % ROW_LANES < DATA_LANES ? lesser(left, job.call.team.size * ROW_BYTES) : 0;
  }

  // A bit for each other rank.
  SYMGPU_FN u32 peers() const { return ((1 << job.call.team.size) - 1) & ~(1 << job.call.team.rank); }

  SYMGPU_FN Packet* row(u32 hop, u32 index) const { return mailbox + (hop * BATCH_ROWS + index) * ROW_LANES; }

  // Writes this rank's row of the task that starts at `first_row`, on the rank `places` after this one.
  SYMGPU_FN void send(u32 hop, u32 first_row, u32 places, Packet packet, bool wanted = true) const {
    store_packet(on_peer(row(0, job.call.team.rank), job.peer_offsets[places]) + (row(hop, first_row) - mailbox), packet, wanted);
  }
};

// The quad at `at + offset` if the offset is below `end`, and zeros if not. With an `if` around each load, several
// would not be in flight at once.
SYMGPU_FN Quad load_before(const u8* at, u32 offset, u32 end) {
#if SYMGPU_HIP
  return offset < end ? load_whole<Quad>(at + offset) : Quad{};
#else
  Quad quad = {};
  asm volatile("{ .reg .pred p; setp.lt.u32 p, %5, %6; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(quad.word[0]), "+r"(quad.word[1]), "+r"(quad.word[2]), "+r"(quad.word[3])
               : "l"(at + offset), "r"(offset), "r"(end)
               : "memory");
  return quad;
#endif
}

// Sums of f32, f16 and bf16 in whole, aligned quads, for more than RANKS / 2 ranks and at most RANKS. At three microseconds a call
// every instruction shows, so this rank's own rows are packed too, and wait in the places that nothing is loaded into.
template <u32 RANKS>
struct FastBatch {
  static constexpr u32 TASKS = RANKS < LEAST_BATCH_ROWS ? LEAST_BATCH_ROWS / RANKS : 1;

  static SYMGPU_FN bool exists(const TwoShot& job, u32 rank) { return rank <= RANKS / 2 || rank < job.call.team.size; }

  template <class T>
  static SYMGPU_FN Quad sum(const TwoShot& job, Quad (&rows)[RANKS]) {
    FloatSum<T, 4, RANKS> reducer;
#pragma unroll
    for (u32 i = 0; i < RANKS; i++) rows[i] = exists(job, i) ? rows[i] : quad_of(reducer.ABSENT);
    reducer.absorb(rows, 0, job.reduction);
    return reducer.finish(job.reduction);
  }

  static SYMGPU_FN bool run(const Batch& batch) {
    const TwoShot& job = batch.job;
    auto has = [&](u32 task) { return task == 0 || task < batch.tasks; };

    Quad rows[TASKS][RANKS];
#pragma unroll
    for (u32 task = 0; task < TASKS; task++) {
#pragma unroll
      for (u32 i = 0; i < RANKS; i++) rows[task][i] = load_before(batch.input(task), job.row_offsets[i], batch.bytes(task));
    }
    Packet packets[TASKS][RANKS];
    u32 awaited = 0;
#pragma unroll
    for (u32 task = 0; task < TASKS; task++) {
      u32 flag = batch.flags >> task & 1;
      if (has(task)) {
        awaited |= batch.peers() << task * RANKS;
#pragma unroll
        for (u32 i = 1; i < RANKS; i++) batch.send(0, task * RANKS, i, pack_row(rows[task][i], flag), exists(job, i));
      }
      Packet own = pack_row(rows[task][0], flag);
#pragma unroll
      for (Packet& packet : packets[task]) packet = own;
    }

#pragma unroll 1
    for (u32 hop = 0;; hop++) {
      if (!await_rows(job.call.team, batch.row(hop, 0), 0, awaited, batch.flags, packets)) return false;
      if (hop == 1) break;
#pragma unroll
      for (u32 task = 0; task < TASKS; task++) {
        if (!has(task)) break;
#pragma unroll
        for (u32 i = 0; i < RANKS; i++) rows[task][i] = unpack_row(packets[task][i]);
        Quad total = job.reduction.type == Type::F32    ? sum<float>(job, rows[task])
                     : job.reduction.type == Type::BF16 ? sum<BF16>(job, rows[task])
                                                        : sum<F16>(job, rows[task]);
        Packet result = pack_row(total, batch.flags >> task & 1);
#pragma unroll
        for (u32 i = 1; i < RANKS; i++) batch.send(1, task * RANKS, i, result, exists(job, i));
#pragma unroll
        for (Packet& packet : packets[task]) packet = result;
      }
    }

#pragma unroll
    for (u32 task = 0; task < TASKS; task++) {
      if (!has(task)) break;
#pragma unroll
      for (u32 i = 0; i < RANKS; i++) {
        Quad result = unpack_row(packets[task][i]);
        if (i * ROW_BYTES < batch.bytes(task)) store_streaming(batch.output(task) + i * ROW_BYTES, result);
      }
    }
    return true;
  }
};

// Any reduction, length and alignment. It exchanges the same packets, so each rank chooses by its own buffers.
struct AnyBatch {
  using Reducer = AnyReduction<4>;
  static constexpr u32 GROUP = Reducer::GROUP;

  static SYMGPU_FN bool run(const Batch& batch) {
    const TwoShot& job = batch.job;
    u32 ranks = job.call.team.size;
    auto bytes = [&](u32 task, u32 offset) { return bytes_before(batch.bytes(task), offset); };
    auto pack_input = [&](u32 task, u32 places) {
      u32 offset = job.row_offsets[places];
      return pack_row(load_chunk<4>(batch.input(task) + offset, bytes(task, offset)), batch.flags >> task & 1);
    };
#pragma unroll 1
    for (u32 task = 0; task < batch.tasks; task++) {
#pragma unroll 1
      for (u32 i = 1; i < ranks; i++) batch.send(0, task * job.task_rows, i, pack_input(task, i));
    }
#pragma unroll 1
    for (u32 hop = 0; hop < 2; hop++) {
#pragma unroll 1
      for (u32 task = 0; task < batch.tasks; task++) {
        // In the second hop it only gives the flag to this rank's own place.
        Packet own = pack_input(task, 0);
        Reducer reducer;
#pragma unroll 1
        for (u32 first = 0; first < ranks; first += GROUP) {
          Packet packets[1][GROUP] = {{own, own, own, own}};
          const Packet* mailbox = batch.row(hop, task * job.task_rows + first);
          u32 awaited = batch.peers() >> first & ((1 << GROUP) - 1);
          if (!await_rows(job.call.team, mailbox, first, awaited, batch.flags >> task, packets)) return false;
          Quad rows[GROUP];
#pragma unroll
          for (u32 i = 0; i < GROUP; i++) rows[i] = unpack_row(packets[0][i]);
          if (hop == 0) reducer.absorb(rows, first, job.reduction);
#pragma unroll 1
          for (u32 offset = first * ROW_BYTES; hop == 1 && awaited != 0; offset += ROW_BYTES, awaited >>= 1) {
            if (awaited & 1) store_chunk(batch.output(task) + offset, bytes(task, offset), rows[0]);
#pragma unroll
            for (u32 i = 1; i < GROUP; i++) rows[i - 1] = rows[i];
          }
        }
        if (hop == 1) continue;
        Quad result = reducer.finish(job.reduction);
        Packet packet = pack_row(result, batch.flags >> task & 1);
#pragma unroll 1
        for (u32 i = 1; i < ranks; i++) batch.send(1, task * job.task_rows, i, packet);
        store_chunk(batch.output(task) + job.row_offsets[0], bytes(task, job.row_offsets[0]), result);
      }
    }
    return true;
  }
};

// For 2 to FAST_RANKS ranks whose kernels may spin. The warps of the grid take the message's tasks in turn.
template <class Batches>
SYMGPU_FN void ll_two_shot(const TwoShot& job) {
  const Call& call = job.call;
  const Team& team = call.team;
  u32 warp = threadIdx.x / ROW_LANES, lane = threadIdx.x % ROW_LANES, signaller = threadIdx.x - (blockDim.x - WARP_SIZE);
  u32 index = blockIdx.x * MAX_ROW_WARPS + warp, task_bytes = team.size * ROW_BYTES;
  u32 start = (warp * gridDim.x + blockIdx.x) * task_bytes, stride = job.warps * gridDim.x * task_bytes;
  u32 tasks = warp < job.warps && start < job.bytes ? (job.bytes - start - 1) / stride + 1 : 0;
  u32 batch_tasks = greater(LEAST_BATCH_ROWS >> __popc(job.task_rows - 1), 1);
  Batch batch = {job, job.mailboxes + index * 2 * BATCH_ROWS * ROW_LANES + lane, start + lane * u32(sizeof(Quad)), stride};

  await_previous_kernel();
  u32 barrier = 0;
  bool healthy = true;
  if (tasks != 0) {
    batch.flags = global(job.last_flags)[index];
#pragma unroll 1
    for (u32 left = tasks; healthy && left != 0; left -= batch.tasks, batch.start += batch_tasks * stride) {
      batch.tasks = lesser(left, batch_tasks);
      batch.flags ^= (1 << batch.tasks) - 1;
      healthy = Batches::run(batch);
    }
  } else if (signaller < team.size) {
    barrier = call.block_counters().barriers + 1;
    // After a failure the ranks' packets may be out of step. With no flag from this rank, no peer keeps its result.
    healthy = !team.known_to_have_failed();
    u64 flag = flag_for(call.signature, barrier);
    if (healthy) store_relaxed(on_peer(call.flags(barrier) + team.rank, job.peer_offsets[signaller]), flag);
    healthy = healthy && await_flag<false>(team, call.flags(barrier) + signaller, flag, signaller);
  }
  // The flags show that the peers' blocks are running. Starting the next kernel now hides half a microsecond of it.
  if (signaller < WARP_SIZE) sync_warp(), admit_next_kernel();
  healthy = sync_block_all(healthy);
  if (signaller == 0) call.block_counters().barriers = barrier;
  if (tasks != 0 && lane == 0) global(job.last_flags)[index] = batch.flags;
#pragma unroll 1
  for (u32 task = 0; !healthy && task < tasks; task++, start += stride) {
    poison(call.output + start, lesser(job.bytes - start, task_bytes), lane, ROW_LANES);
  }
}

}  // namespace symgpu
