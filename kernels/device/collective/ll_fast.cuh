// The common cases of the one-shot packet collectives, with no loop over ranks and no case for odd bytes.
//
// At two or three microseconds a call, every instruction shows. These kernels send and expect the same packets as
// those of ll_one_shot.cuh, so each rank uses them whenever its own buffers allow.
#pragma once

#include "collective/ll_one_shot.cuh"

namespace symgpu {

constexpr u32 FAST_RANKS = 8;

// All steps in one launch, at most FAST_RANKS ranks, and pieces of whole, aligned pairs.
struct FastOneShot {
  Call call;
  Packet* mailboxes;
  const u8* input;
  // Rank r's piece lies r strides into it.
  u8* output;
  u32 output_stride;
  // A bit for each entry of `peer_offsets`.
  u32 send_to;
  // A bit for each rank.
  u32 receive_from;
  // Pairs in a piece, and in a block's share of it.
  u32 slots;
  u32 block_slots;
  Reduction reduction;
  // Entry i of these two is for the rank i places after this one, so that ranks start at different peers. As
  // parameters, the offsets need no load from global memory.
  u64 peer_offsets[FAST_RANKS];
  u32 input_offsets[FAST_RANKS];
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

struct FastCopy {
  static constexpr u32 ABSENT = 0;

  static SYMGPU_FN void finish(const FastOneShot& job, Pair (&chunks)[FAST_RANKS], u8* output) {
#pragma unroll
    for (u32 i = 0; i < FAST_RANKS; i++) {
      if (job.receive_from & 1 << i) store_whole(output + i * job.output_stride, chunks[i]);
    }
  }
};

template <class T>
struct FastSum {
  static constexpr u32 ABSENT = FloatSum<T, 2, FAST_RANKS>::ABSENT;

  static SYMGPU_FN void finish(const FastOneShot& job, Pair (&chunks)[FAST_RANKS], u8* output) {
    FloatSum<T, 2, FAST_RANKS> sum;
    sum.absorb(chunks, 0, job.reduction);
    if (job.receive_from != 0) store_whole(output, sum.finish(job.reduction));
  }
};

// PIECES is 1 if all ranks get the same input, and FAST_RANKS if each gets its own.
template <class Finisher, u32 PIECES>
SYMGPU_FN void ll_fast(const FastOneShot& job) {
  const Call& call = job.call;
  const Team& team = call.team;
  u32 slot = blockIdx.x * job.block_slots + threadIdx.x, offset = slot * sizeof(Pair);
  bool works = threadIdx.x < job.block_slots && slot < job.slots;
  u32 send_to = works ? job.send_to : 0;

  await_previous_kernel();
  // All loads start before anything uses one: a trip to the cache is a tenth of the whole call.
  Counters past = call.block_counters();
  Pair data[PIECES] = {};
#pragma unroll
  for (u32 i = 0; i < PIECES; i++) {
    load_pair(data[i], job.input + ((PIECES == 1 ? 0 : job.input_offsets[i]) + offset), PIECES == 1 ? send_to : send_to & 1 << i);
  }
  u32 barrier = past.barriers + 1, round = past.packet_rounds + 1;
  Packet* mailbox = mailbox_of(job.mailboxes, team, round);
  Packet* own_slot = mailbox + (team.rank * MAILBOX_SLOTS + threadIdx.x);
#pragma unroll
  for (u32 i = 0; i < FAST_RANKS; i++) {
    store_packet(on_peer(own_slot, job.peer_offsets[i]), Packet::of(data[i % PIECES], round), send_to & 1 << i);
  }

  // The last warp exchanges the flags.
  u32 lane = threadIdx.x - (blockDim.x - WARP_SIZE);
  bool healthy = true;
  if (LIKELY(works)) {
    Pair chunks[FAST_RANKS];
    healthy = collect(team, mailbox + threadIdx.x, 0, job.receive_from, round, Finisher::ABSENT, chunks);
    if (healthy) Finisher::finish(job, chunks, job.output + offset);
  } else if (lane < team.size) {
    u64 flag = flag_for(call.signature, barrier);
    store_relaxed(on_peer(call.flags(barrier) + team.rank, job.peer_offsets[lane]), flag);
    bool has_failed = team.known_to_have_failed();
    healthy = await_flag<false>(team, call.flags(barrier) + lane, flag, lane) && !has_failed;
  }
  healthy = sync_block_all(healthy);
  admit_next_kernel();
  if (threadIdx.x == 0) call.block_counters() = {barrier, round};
  if (!LIKELY(healthy) && works) {
#pragma unroll 1
    for (u32 rank = 0; rank < team.size; rank++) {
      if (job.receive_from >> rank & 1) store_whole(job.output + rank * job.output_stride + offset, Pair{{POISON, POISON}});
    }
  }
  expire_old_packets(mailbox, team.size * MAILBOX_SLOTS, round);
}

}  // namespace symgpu
