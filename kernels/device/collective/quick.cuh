// The common small collectives, with no loop over ranks and no case for odd bytes.
//
// At three microseconds a call, every instruction shows. These kernels send and expect the same packets as those of
// small.cuh, so each rank uses them whenever its own buffers allow.
#pragma once

#include "collective/small.cuh"

namespace symgpu {

constexpr u32 QUICK_RANKS = 8;

// All steps in one launch, at most QUICK_RANKS ranks, and pieces of whole, aligned pairs.
struct Quick {
  Call call;
  Packet* mailboxes;
  // Rank r's piece lies r strides into a buffer.
  const u8* input;
  u8* output;
  u32 input_stride;
  u32 output_stride;
  // A bit for each rank.
  u32 send_to;
  u32 receive_from;
  // Pairs in a piece, and in a block's share of it.
  u32 slots;
  u32 block_slots;
  Reduction reduction;
  // A copy of the desks' peer_offsets, which saves their loads.
  u64 peer_offsets[QUICK_RANKS];
};

// Does nothing if `wanted` is zero.
SYMGPU_FN void load_pair(Pair& pair, const u8* at, u32 wanted) {
#if SYMGPU_HIP
  if (wanted) pair = load_whole<Pair>(at);
#else
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
               : "+r"(pair.word[0]), "+r"(pair.word[1])
               : "l"(at), "r"(wanted)
               : "memory");
#endif
}

struct QuickCopy {
  static constexpr u32 ABSENT = 0;

  static SYMGPU_FN void finish(const Quick& job, Pair (&chunks)[QUICK_RANKS], u8* output) {
#pragma unroll
    for (u32 i = 0; i < QUICK_RANKS; i++) {
      if (job.receive_from & 1 << i) store_whole(output + i * job.output_stride, chunks[i]);
    }
  }
};

template <class T>
struct QuickSum {
  static constexpr u32 ABSENT = FloatSum<T, 2>::ABSENT;

  static SYMGPU_FN void finish(const Quick& job, Pair (&chunks)[QUICK_RANKS], u8* output) {
    FloatSum<T, 2> sum;
    sum.absorb(chunks, 0, job.reduction);
    if (job.receive_from != 0) store_whole(output, sum.finish(job.reduction));
  }
};

// PIECES is 1 if all ranks get the same input, and QUICK_RANKS if each gets its own.
template <class Finisher, u32 PIECES>
SYMGPU_FN void quick_collective(const Quick& job) {
  const Call& call = job.call;
  const Team& team = call.team;
  u32 slot = blockIdx.x * job.block_slots + threadIdx.x, offset = slot * sizeof(Pair);
  bool works = threadIdx.x < job.block_slots && slot < job.slots;
  u32 send_to = works ? job.send_to : 0;

  await_previous_kernel();
  // All loads start before anything uses one: a trip to the cache is a tenth of the whole call.
  Counters past = counters(call);
  Pair data[PIECES] = {};
#pragma unroll
  for (u32 i = 0; i < PIECES; i++) {
    load_pair(data[i], job.input + (i * job.input_stride + offset), PIECES == 1 ? send_to : send_to & 1 << i);
  }
  u32 meeting = past.meetings + 1, round = past.packet_rounds + 1;
  Packet* mailbox = mailbox_of(job.mailboxes, team, round);
  Packet* own_slot = mailbox + (team.rank * MAILBOX_SLOTS + threadIdx.x);
#pragma unroll
  for (u32 i = 0; i < QUICK_RANKS; i++) {
    store_packet(displaced(own_slot, job.peer_offsets[i]), Packet::of(data[i % PIECES], round), send_to & 1 << i);
  }

  u32 peer = threadIdx.x - (blockDim.x - WARP_SIZE);
  if (LIKELY(works)) {
    Pair chunks[QUICK_RANKS];
    if (collect(team, mailbox + threadIdx.x, 0, job.receive_from, round, Finisher::ABSENT, chunks)) {
      Finisher::finish(job, chunks, job.output + offset);
    }
  } else if (peer < team.size) {
    u64 greeting = tagged(call.signature, meeting);
    store_relaxed(displaced(greetings(call, meeting) + team.rank, job.peer_offsets[peer]), greeting);
    await_greeting<false>(team, greetings(call, meeting) + peer, greeting, peer);
  }
  __syncthreads();
  admit_next_kernel();
  if (threadIdx.x == 0) counters(call) = {meeting, round};
  expire_old_packets(mailbox, team.size * MAILBOX_SLOTS, round);
}

}  // namespace symgpu
