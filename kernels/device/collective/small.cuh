// Collectives for small messages: each rank sends packets to its peers' mailboxes, and reads its own.
//
// Peers never touch the caller's buffers. Mailboxes alternate, and the greetings of one round show that every peer
// has finished the round before, so a sender never overwrites what has not been read. A block's last warp
// exchanges the greetings while the others move the data.
#pragma once

#include "collective/packet.cuh"
#include "collective/reduce.cuh"

namespace symgpu {

constexpr u32 MAILBOX_SLOTS = 256;

// For each block, two mailboxes with MAILBOX_SLOTS packets for each rank. They share a segment with the desks.
SYMGPU_FN Packet* mailbox_of(Packet* mailboxes, const Team& team, u32 round) {
  return mailboxes + (blockIdx.x * 2 + (round & 1)) * team.size * MAILBOX_SLOTS;
}

// Waits for the packets of rank `first + i` for each bit i of `ranks`, and gives the other chunks `absent` words.
template <u32 N>
SYMGPU_FN bool collect(const Team& team, const Packet* slot, u32 first, u32 ranks, u32 round, u32 absent,
                       Pair (&chunks)[N]) {
  slot += first * MAILBOX_SLOTS;
  Packet packets[N];
#pragma unroll
  for (Packet& packet : packets) packet = Packet::of({{absent, absent}}, round);
  for (Deadline deadline;;) {
#pragma unroll
    for (u32 i = 0; i < N; i++) load_packet(packets[i], slot + i * MAILBOX_SLOTS, ranks & 1 << i);
    u32 stale = 0;
#pragma unroll
    for (const Packet& packet : packets) stale |= packet.staleness(round);
    if (stale == 0) break;
    u32 late = NO_PEER;
    if (deadline.is_due()) {
#pragma unroll
      for (u32 i = 0; i < N; i++) late = packets[i].staleness(round) == 0 ? late : first + i;
    }
    if (deadline.expired(team, late)) return false;
  }
#pragma unroll
  for (u32 i = 0; i < N; i++) chunks[i] = packets[i].data();
  return true;
}

// `count` ranks from `first` on, each with a piece of the buffer `stride` bytes after that of the one before.
struct Pieces {
  u8* buffer;
  u64 stride;
  u32 first;
  u32 count;
};

struct Small {
  Call call;
  Packet* mailboxes;
  Pieces send;
  Pieces receive;
  // The length of a piece.
  u32 bytes;
  // A block has 2^slot_bits packets of each piece, and `crews` groups of that many threads share the peers.
  u16 slot_bits;
  u16 crews;
  Reduction reduction;
};

// Puts each peer's packets into its piece of the output.
struct Deliver {
  static SYMGPU_FN void receive(const Small& job, const Packet* slot, u32 round, u32 crew, u32 offset) {
#pragma unroll 1
    for (u32 piece = crew; piece < job.receive.count; piece += job.crews) {
      u32 peer = job.receive.first + piece;
      u8* to = job.receive.buffer + piece * job.receive.stride + offset;
      if (!deliver_packet(job.call.team, slot + peer * MAILBOX_SLOTS, round, peer, to, job.bytes - offset)) return;
    }
  }
};

// Reduces the packets of all ranks.
struct Fold {
  using Reducer = AnyReduction<2>;

  static SYMGPU_FN void receive(const Small& job, const Packet* slot, u32 round, u32 crew, u32 offset) {
    if (crew != 0 || job.receive.count == 0) return;
    Reducer reducer;
#pragma unroll 1
    for (u32 first = 0; first < job.receive.count; first += Reducer::GROUP) {
      Pair chunks[Reducer::GROUP];
      u32 ranks = (1u << lesser(job.receive.count - first, Reducer::GROUP)) - 1;
      if (!collect(job.call.team, slot, first, ranks, round, Reducer::ABSENT, chunks)) return;
      reducer.absorb(chunks, first, job.reduction);
    }
    store_chunk(job.receive.buffer + offset, job.bytes - offset, reducer.finish(job.reduction));
  }
};

// For any ranks, length, alignment and steps.
template <class Receiver>
SYMGPU_FN void small_collective(const Small& job) {
  const Call& call = job.call;
  const Team& team = call.team;
  u32 slot = threadIdx.x & ((1u << job.slot_bits) - 1), crew = threadIdx.x >> job.slot_bits;
  u32 offset = ((blockIdx.x << job.slot_bits) + slot) * sizeof(Pair);
  bool works = crew < job.crews && offset < job.bytes;
  bool greets = threadIdx.x >= blockDim.x - WARP_SIZE;

  await_previous_kernel();
  Counters past = counters(call);
  u32 meeting = past.meetings + 1, round = past.packet_rounds + 1;
  u64 greeting = tagged(call.signature, meeting);
  Packet* mailbox = mailbox_of(job.mailboxes, team, round);
  if (call.steps & ARRIVE) {
#pragma unroll 1
    for (u32 piece = crew; works && piece < job.send.count; piece += job.crews) {
      u64 distance = call.desks.peer_offsets[job.send.first + piece];
      Pair data = load_chunk<2>(job.send.buffer + piece * job.send.stride + offset, job.bytes - offset);
      store_packet(displaced(mailbox + team.rank * MAILBOX_SLOTS + slot, distance), Packet::of(data, round));
    }
#pragma unroll 1
    for (u32 peer = threadIdx.x % WARP_SIZE; greets && peer < team.size; peer += WARP_SIZE) {
      store_relaxed(displaced(greetings(call, meeting) + team.rank, call.desks.peer_offsets[peer]), greeting);
    }
  }
  if (!(call.steps & AWAIT)) return;

  // The counters and the input have been read, so both may be overwritten.
  __syncthreads();
  if (threadIdx.x == 0) counters(call) = {meeting, round};
  if (works) Receiver::receive(job, mailbox + slot, round, crew, offset);
#pragma unroll 1
  for (u32 peer = threadIdx.x % WARP_SIZE; greets && peer < team.size; peer += WARP_SIZE) {
    if (!await_greeting<false>(team, greetings(call, meeting) + peer, greeting, peer)) break;
  }
  expire_old_packets(mailbox, team.size * MAILBOX_SLOTS, round);
}

}  // namespace symgpu
