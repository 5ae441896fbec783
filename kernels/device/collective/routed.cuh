// The all-to-all-v whose counts are on the device.
//
// The ranks exchange their counts as packets, and each short message along with them. If some message is long, every
// rank sees that in the counts, and the same launch goes on to move those.
#pragma once

#include "collective/ll_one_shot.cuh"

namespace symgpu {

// A peer's packets take this many lanes, and this many such groups share the peers.
constexpr u32 ROUTE_LANES = 32;
constexpr u32 ROUTE_GROUPS = 8;
// A mailbox has this many slots for data, and then one for each rank's count.
constexpr u32 ROUTE_SLOTS = 128;
// What a rank sends as the count of a range that is outside its input. No output holds it, and no sum of it wraps.
constexpr u64 BAD_COUNT = u64(1) << 56;
// A sender may be two rounds ahead of a receiver that has yet to empty its cell.
constexpr u32 ROUTE_CELLS = 3;
constexpr u32 LEAST_CHUNK_BITS = 13;

struct Routed {
  // Its output is the receiver's.
  Call call;
  Packet* mailboxes;
  const u8* input;
  const RowRange* to_each;
  RowRange* from_each;
  u64 input_rows;
  u64 output_rows;
  u64 row_bytes;
  // A message of at most this many rows is short.
  u64 short_rows;
  // The rest is for long messages. The peer offsets of the output, or null if that is ordinary memory.
  const u64* peer_offsets;
  // For each sender, ROUTE_CELLS cells with a chunk for each block.
  Symmetric<u8> scratch;
  u32* tickets;
  u32 chunk_bits;
  // Where kernels may not spin, long messages have launches of their own, with no steps. Each does one tick of the way
  // through scratch memory.
  u32 tick;
  // Whether the call ends with this launch.
  u32 is_last;
  // A rank sends each peer 2^column_bits entries: all its counts, or only that peer's if no message can be long.
  u32 column_bits;

  // The receiver whose count an entry holds. Entries that only pad a row repeat the last rank's, and are not sent.
  SYMGPU_FN u32 column_of(u32 entry, u32 receiver) const {
    return column_bits == 0 ? receiver : lesser(entry & ((1 << column_bits) - 1), call.team.size - 1);
  }

  SYMGPU_FN bool is_entry(u32 entry) const { return (entry & ((1 << column_bits) - 1)) < call.team.size; }

  // Whether so many rows fit the output of `receiver`. If not, the team fails.
  SYMGPU_FN bool fits(u64 rows, u32 receiver) const {
    if (LIKELY(rows <= output_rows)) return true;
    if (threadIdx.x % MAX_RANKS == receiver) call.team.fail(Cause::Overflow, receiver, u32(lesser(rows, ~0u)));
    return false;
  }

  SYMGPU_FN u64 checked_count(RowRange range) const {
    return range.start <= input_rows && range.count <= input_rows - range.start ? range.count : BAD_COUNT;
  }

  SYMGPU_FN u32 short_bytes(u64 rows) const { return rows <= short_rows ? u32(rows) * u32(row_bytes) : 0; }
  SYMGPU_FN u64 long_bytes(u64 rows) const { return rows <= short_rows ? 0 : rows * row_bytes; }
};

enum class Progress { Failed, Done, LongMessagesLeft };

// Long messages fail all ranks if any output overflows. A rank must learn that before it stores a short message, or one
// block would store while another poisons. The mailbox then holds all ranks' counts. Each thread checks one receiver.
SYMGPU_FN bool outputs_fit(const Routed& job, const Packet* mailbox, const RowRange* arrived, bool is_short) {
  u32 size = job.call.team.size, receiver = threadIdx.x, is_needed = receiver == job.call.team.rank;
  if (receiver >= size) return true;
  u64 total = is_needed ? arrived[size - 1].start + arrived[size - 1].count : 0;
  if (!is_needed && !is_short && job.column_bits != 0) {
#pragma unroll 1
    for (u32 sender = 0; sender < size; sender++) is_needed |= job.short_bytes(arrived[sender].count);
#pragma unroll 1
    for (u32 sender = 0; is_needed && sender < size; sender++) {
      Packet packet = {};
      load_packet(packet, mailbox + sender * MAILBOX_SLOTS + ROUTE_SLOTS + receiver, true);
      total += bit_cast<u64>(packet.data());
    }
  }
  return job.fits(total, receiver);
}

// The block's first threads move the data, its last warp but one the counts, and its last warp the flags.
SYMGPU_FN Progress route_short(const Routed& job, u32& round) {
  __shared__ RowRange arrived[MAX_RANKS];
  const Call& call = job.call;
  const Team& team = call.team;
  u32 groups = lesser(team.size, ROUTE_GROUPS), group = threadIdx.x / ROUTE_LANES, lane = threadIdx.x % ROUTE_LANES;
  u32 first_byte = (blockIdx.x * ROUTE_LANES + lane) * sizeof(Pair), stride = gridDim.x * ROUTE_LANES * sizeof(Pair);
  u32 signaller = threadIdx.x - (blockDim.x - WARP_SIZE), counter = signaller + WARP_SIZE;
  bool moves = group < groups, counts = counter < WARP_SIZE, signals = signaller < WARP_SIZE;
  u32 entries = team.size << job.column_bits;
  u32 first_peer = lesser(moves ? group : counts ? counter >> job.column_bits : signaller, team.size - 1);
  u32 first_column = counts ? job.column_of(counter, first_peer) : first_peer;
  u64 first_offset = global(call.pads.peer_offsets)[first_peer];

  await_previous_kernel();
  // All loads start before anything uses one: a trip to the cache is a tenth of the whole call.
  Counters past = call.block_counters();
  RowRange first_range = global(job.to_each)[first_column];
  bool healthy = !signals || !team.known_to_have_failed();
  u32 barrier = past.barriers + 1;
  round = past.packet_rounds + 1;
  u64 flag = flag_for(call.signature, barrier);
  Packet* mailbox = mailbox_of(job.mailboxes, team, round);
  auto offset_of = [&](u32 peer) { return LIKELY(peer == first_peer) ? first_offset : global(call.pads.peer_offsets)[peer]; };
  auto range_for = [&](u32 peer) { return LIKELY(peer == first_column) ? first_range : global(job.to_each)[peer]; };
  auto send = [&](u64 peer_offset, u32 slot, Pair data) {
    store_packet(on_peer(mailbox + (team.rank * MAILBOX_SLOTS + slot), peer_offset), Packet::of(data, round));
  };
  // Each lane's first packet always goes, so that the receiver can wait for it and for the count at the same time.
  Pair data = {};
  // The usual call is done after those first packets.
  bool is_short = true, is_one_packet = team.size == groups;
  if (moves) {
    if (call.steps & ARRIVE) {
      auto load = [&](RowRange range, u32 at, u32 end) {
        return at < end ? load_chunk<2>(job.input + range.start * job.row_bytes + at, end - at) : Pair{};
      };
      u32 bytes = job.short_bytes(job.checked_count(first_range));
      send(first_offset, lane, load(first_range, first_byte, bytes));
#pragma unroll 1
      for (u32 peer = group; !LIKELY(is_one_packet && bytes <= stride) && peer < team.size; peer += groups) {
        RowRange range = range_for(peer);
        u32 end = job.short_bytes(job.checked_count(range));
#pragma unroll 1
        for (u32 turn = peer == group; turn == 0 || first_byte + turn * stride < end; turn++) {
          send(offset_of(peer), turn * ROUTE_LANES + lane, load(range, first_byte + turn * stride, end));
        }
      }
    }
    if (call.steps & AWAIT) healthy = await_packet(team, mailbox + (group * MAILBOX_SLOTS + lane), round, group, data);
  } else if (counts) {
#pragma unroll 1
    for (u32 entry = counter; call.steps & ARRIVE && entry < entries; entry += WARP_SIZE) {
      u32 peer = entry >> job.column_bits, column = job.column_of(entry, peer);
      RowRange range = range_for(column);
      u64 count = job.checked_count(range);
      if (!LIKELY(count != BAD_COUNT)) team.fail(Cause::OutOfRange, NO_PEER, u32(lesser(range.start + range.count, ~0u)));
      if (job.is_entry(entry)) send(offset_of(peer), ROUTE_SLOTS + column, bit_cast<Pair>(count));
    }
    if (call.steps & AWAIT) {
#pragma unroll 1
      for (u32 entry = counter; healthy && entry < entries; entry += WARP_SIZE) {
        u32 peer = entry >> job.column_bits, column = job.column_of(entry, team.rank);
        healthy = await_packet(team, mailbox + (peer * MAILBOX_SLOTS + ROUTE_SLOTS + column), round, peer, data);
        if (column == team.rank && job.is_entry(entry)) arrived[peer].count = bit_cast<u64>(data);
        is_short &= bit_cast<u64>(data) <= job.short_rows;
      }
      // The counts come before the data, which takes one more load to send. So there is time to add them up.
      sync_warp();
      healthy = warp_ballot(!healthy) == 0;
#pragma unroll 1
      for (u32 peer = counter; healthy && peer < team.size; peer += WARP_SIZE) {
        u64 start = 0, count = arrived[peer].count;
#pragma unroll 1
        for (u32 earlier = 0; earlier < peer; earlier++) start += arrived[earlier].count;
        arrived[peer].start = start;
        is_one_packet &= start + count <= job.output_rows && job.short_bytes(count) <= stride;
      }
    }
  } else if (signals) {
#pragma unroll 1
    for (u32 peer = signaller; call.steps & ARRIVE && peer < team.size; peer += WARP_SIZE) {
      store_relaxed(on_peer(call.flags(barrier) + team.rank, offset_of(peer)), flag);
    }
#pragma unroll 1
    for (u32 peer = signaller; call.steps & AWAIT && healthy && peer < team.size; peer += WARP_SIZE) {
      healthy = await_flag<false>(team, call.flags(barrier) + peer, flag, peer);
    }
  }
  if (!(call.steps & AWAIT)) return Progress::Done;

  is_one_packet = sync_block_all(healthy && is_short && is_one_packet);
  if (threadIdx.x == 0) call.block_counters() = {barrier, round};
  if (LIKELY(is_one_packet)) {
    admit_next_kernel();
    if (!moves) return Progress::Done;
    RowRange range = arrived[group];
    u32 row_bytes = u32(job.row_bytes), bytes = u32(range.count) * row_bytes;
    if (first_byte < bytes) store_chunk(call.output + (u32(range.start) * row_bytes + first_byte), bytes - first_byte, data);
    if (first_byte == 0) global(job.from_each)[group] = range;
    return Progress::Done;
  }

  is_short = sync_block_all(is_short);
  healthy = sync_block_all(healthy) && sync_block_all(outputs_fit(job, mailbox, arrived, is_short));
  if (is_short) admit_next_kernel();
#pragma unroll 1
  for (u32 peer = group; moves && peer < team.size; peer += groups) {
    RowRange range = healthy ? arrived[peer] : RowRange{};
    if (first_byte == 0) global(job.from_each)[peer] = range;
    const Packet* slot = mailbox + peer * MAILBOX_SLOTS + lane;
#pragma unroll 1
    for (u32 at = first_byte, bytes = job.short_bytes(range.count); healthy && at < bytes; at += stride, slot += ROUTE_LANES) {
      if (peer != group || at != first_byte) healthy = await_packet(team, slot, round, peer, data);
      store_chunk(call.output + range.start * job.row_bytes + at, bytes - at, data);
    }
  }
  return !sync_block_all(healthy) ? Progress::Failed : is_short ? Progress::Done : Progress::LongMessagesLeft;
}

// One long message on this rank. An end in scratch memory is the first of its cells.
struct RoutedCopy {
  const u8* from;
  u8* to;
  u64 bytes;
};

// Straight into the receivers' outputs, one peer after another.
SYMGPU_FN void route_directly(const Routed& job, const RoutedCopy* sends) {
  auto tiles_of = [&](u32 i) { return u32((sends[i].bytes + COPY_TILE - 1) / COPY_TILE); };
  u32 tiles = 0, send = 0, first_tile = 0;
#pragma unroll 1
  for (u32 i = 0; i < job.call.team.size; i++) tiles += tiles_of(i);
  for_each_tile(job.tickets, gridDim.x, tiles, [&](u32 tile) {
    while (tile - first_tile >= tiles_of(send)) first_tile += tiles_of(send++);
    u64 at = u64(tile - first_tile) * COPY_TILE;
    u8* to = sends[send].to + at;
    copy_tile(sends[send].from + at, [=](u32) { return to; }, 1, u32(lesser(sends[send].bytes - at, COPY_TILE)));
  });
}

// In a round, each block moves one chunk of every message. A tick sends one round to the receivers' scratch memory, and
// takes the round before out of this rank's while the barrier's flags travel.
SYMGPU_FN bool route_through_scratch(const Routed& job, const RoutedCopy* copies, u64 longest, CrossRankBarrier& barrier) {
  u32 size = job.call.team.size, chunk_bits = job.chunk_bits;
  // Messages that cannot give every block a chunk take shorter ones.
  while (chunk_bits > LEAST_CHUNK_BITS && longest >> chunk_bits < gridDim.x) chunk_bits--;
  u32 rounds = u32((longest - 1) >> chunk_bits) / gridDim.x + 1, spacing = gridDim.x / size;
  bool spins = job.call.steps != 0;
#pragma unroll 1
  for (u32 tick = job.tick; tick <= (spins ? rounds : job.tick); tick++) {
    bool has_barrier = spins && tick < rounds;
#pragma unroll 1
    for (u32 i = 0; i < 2 * size; i++) {
      bool takes = i >= size;
      if (i == size && has_barrier) {
        __syncthreads();
        if (barrier.signals()) barrier.arrive();
      }
      // Each message starts at another block.
      u32 round = tick - takes, chunk = blockIdx.x + (takes ? i - size : i) * spacing;
      u64 at = (u64(round) * gridDim.x + (chunk < gridDim.x ? chunk : chunk - gridDim.x)) << chunk_bits;
      u32 in_cell = (round % ROUTE_CELLS * gridDim.x + blockIdx.x) << chunk_bits;
      if (round >= rounds || at >= copies[i].bytes) continue;
      // The last send is this rank's own message, which needs no cell.
      u8* to = copies[i].to + (i + 1 < size ? in_cell : at);
      u32 bytes = u32(lesser(copies[i].bytes - at, u64(1) << chunk_bits));
      copy_tile(copies[i].from + (takes ? in_cell : at), [=](u32) { return to; }, 1, bytes, {!takes, i + 1 >= size});
    }
    if (has_barrier && !sync_block_all(!barrier.signals() || barrier.await())) return false;
  }
  return true;
}

// The mailbox holds all ranks' counts. False if the team has failed.
SYMGPU_FN bool route_long(const Routed& job, const Packet* mailbox) {
  // Entry i sends to the rank i + 1 places after this one, so that not all crowd one link. Entry size + i takes from the
  // rank as far before it.
  __shared__ RoutedCopy copies[2 * MAX_RANKS];
  __shared__ u64 longest_to[MAX_RANKS];
  const Call& call = job.call;
  u32 rank = call.team.rank, size = call.team.size, peer = threadIdx.x - MAX_RANKS;
  u32 sender_bytes = ROUTE_CELLS * gridDim.x << job.chunk_bits;
  auto count = [&](u32 sender, u32 receiver, bool wanted = true) {
    Packet packet = {};
    load_packet(packet, mailbox + sender * MAILBOX_SLOTS + ROUTE_SLOTS + receiver, wanted);
    return bit_cast<u64>(packet.data());
  };
  CrossRankBarrier barrier(call);
  bool healthy = true;
  // A barrier puts this rank's writes after its peers' earlier work. Meanwhile other warps work out the addresses.
  if (barrier.signals()) {
    healthy = barrier.start();
    if (healthy && call.steps != 0) barrier.arrive(), healthy = barrier.await();
  } else if (peer < size) {
    u64 start = global(job.to_each)[peer].start, sent = count(rank, peer), taken = count(peer, rank, peer != rank);
    // Where this rank's message starts on the peer, and the peer's here.
    u64 total = 0, longest = 0, there = 0, here = 0;
#pragma unroll 1
    for (u32 first = 0; first < size; first += 4) {
      u64 theirs[4], ours[4];
#pragma unroll
      for (u32 i = 0; i < 4; i++) theirs[i] = count(first + i, peer, first + i < size), ours[i] = count(first + i, rank, first + i < peer);
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        there = first + i == rank ? total : there;
        here += ours[i], total += theirs[i], longest = greater(longest, theirs[i]);
      }
    }
    u8* to = call.output + there * job.row_bytes;
    if (job.peer_offsets) {
      to = on_peer(to, global(job.peer_offsets)[peer]);
    } else if (peer != rank) {
      to = job.scratch.peer(peer) + rank * sender_bytes;
    }
    copies[(peer > rank ? peer : peer + size) - rank - 1] = {job.input + start * job.row_bytes, to, job.long_bytes(sent)};
    copies[size + (rank > peer ? rank : rank + size) - peer - 1] = {job.scratch.local + peer * sender_bytes,
                                                                    call.output + here * job.row_bytes, job.long_bytes(taken)};
    longest_to[peer] = job.long_bytes(longest);
    // Every rank sees every overflow, so none writes.
    healthy = job.fits(total, peer);
  }
  if (!sync_block_all(healthy)) return false;
  u64 longest = 0;
#pragma unroll 4
  for (u32 i = 0; i < size; i++) longest = greater(longest, longest_to[i]);
  if (job.peer_offsets) {
    route_directly(job, copies);
    barrier.leave();
  } else if (longest != 0 && !route_through_scratch(job, copies, longest, barrier)) {
    return false;
  }
  barrier.finish();
  return true;
}

// If a message may be long, the block has TILE_THREADS threads.
SYMGPU_FN void route(const Routed& job) {
  const Call& call = job.call;
  Progress progress = Progress::LongMessagesLeft;
  u32 round;
  if (call.steps != 0) {
    progress = route_short(job, round);
  } else {
    await_previous_kernel();
    round = call.block_counters().packet_rounds;
  }
  bool moves_long = progress == Progress::LongMessagesLeft && (call.steps == 0 || call.steps & LEAVE);
  if (progress == Progress::Failed || (moves_long && !route_long(job, mailbox_of(job.mailboxes, call.team, round)))) {
    // A failed team runs no more rounds, so its packets need not expire.
    return call.poison_output();
  }
  // The copies leave no register to keep it in.
  if (moves_long) round = call.block_counters().packet_rounds;
  if (job.is_last) expire_old_packets(mailbox_of(job.mailboxes, call.team, round), call.team.size * MAILBOX_SLOTS, round);
}

}  // namespace symgpu
