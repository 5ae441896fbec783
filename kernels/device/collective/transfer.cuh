// Messages between two ranks, for send, receive and all-to-all-v. Other ranks take no part.
//
// A short message travels as packets, and its sender does not wait for the receiver. A long one is cut into
// lanes, each with a block on both sides: the receiver invites the sender to write to an address, and the sender
// says when it has. That address is in the caller's buffer if it is symmetric, and in scratch memory if not.
#pragma once

#include "collective/packet.cuh"

namespace symgpu {

constexpr u32 EAGER_PACKETS = 512;
constexpr u32 MAX_TRANSFERS = 16;

struct Lane {
  // As the sender sees it: what the peer has posted, and how many invitations were served.
  u64 posted;
  u64 address;
  u64 tiles;
  u64 signature;
  u64 served;
  // As the receiver sees it: how many invitations were made, and how many of them the peer has served.
  u64 invited;
  u64 written;
  u64 unused;
};

// What a rank keeps for one peer. Its lanes follow it.
struct Line {
  // Messages so far. Only lane 0 uses them.
  u64 sent;
  u64 received;
  // The peer writes the rest: how many messages it has taken, and its two latest.
  u64 acknowledged;
  u64 headers[2];
  // For the lanes of a sender. It is zero between launches.
  u32 tickets;
  u32 unused[21];
  Packet packets[2][EAGER_PACKETS];

  SYMGPU_FN Lane& lane() { return reinterpret_cast<Lane*>(this + 1)[blockIdx.x]; }
};

struct Transfer {
  u8* buffer;
  u64 bytes;
  // Both ends must have the same.
  u64 signature;
  // A receiver's buffer has them if it is symmetric.
  const u64* peer_offsets;
  u8 peer;
  u8 sends;
  // Zero for a message that travels as packets.
  u16 lanes;
  // The receiver's first slot of scratch memory. Each lane has one.
  u32 first_slot;
};

// Block (x, y) serves lane x of transfer y.
struct Transfers {
  Team team;
  Symmetric<u8> lines;
  Symmetric<u8> scratch;
  u32 line_bytes;
  u32 slot_tiles;
  Transfer list[MAX_TRANSFERS];
};

class Endpoint {
 public:
  SYMGPU_FN explicit Endpoint(const Transfers& job)
      : job(job),
        team(job.team),
        transfer(job.list[blockIdx.y]),
        here(*global(reinterpret_cast<Line*>(job.lines.local + transfer.peer * job.line_bytes))),
        there(*reinterpret_cast<Line*>(job.lines.peer(transfer.peer) + team.rank * job.line_bytes)) {}

  SYMGPU_FN void run() {
    if (blockIdx.x == 0 && !(transfer.sends ? send_header() : receive_header())) return;
    if (blockIdx.x >= transfer.lanes) return;
    transfer.sends ? send_lane() : receive_lane();
  }

 private:
  SYMGPU_FN u32 eager_bytes() const { return transfer.lanes == 0 ? u32(transfer.bytes) : 0; }

  SYMGPU_FN bool send_header() {
    // The message before last has the same place, so the peer must have taken it.
    u64 acknowledged = threadIdx.x == 0 ? load_relaxed(&here.acknowledged) : 0;
    u64 message = here.sent + 1;
    u32 offset = threadIdx.x * sizeof(Pair);
    Pair data = {};
    if (offset < eager_bytes()) data = load_chunk<2>(transfer.buffer + offset, eager_bytes() - offset);
    bool free = true;
    for (Deadline deadline; threadIdx.x == 0 && free && i64(acknowledged + 2 - message) < 0;) {
      acknowledged = load_relaxed(&here.acknowledged);
      free = !deadline.expired(team, transfer.peer);
    }
    if (!sync_block_all(free)) return false;
    if (transfer.lanes == 0) admit_next_kernel();
#pragma unroll 1
    while (offset < eager_bytes()) {
      store_packet(there.packets[message & 1] + offset / sizeof(Pair), Packet::of(data, u32(message)));
      offset += blockDim.x * sizeof(Pair);
      if (offset < eager_bytes()) data = load_chunk<2>(transfer.buffer + offset, eager_bytes() - offset);
    }
    if (threadIdx.x == 0) {
      store_relaxed(&there.headers[message & 1], tagged(transfer.signature, u32(message)));
      here.sent = message;
    }
    return true;
  }

  SYMGPU_FN bool receive_header() {
    u64 message = here.received + 1;
    Packet* mailbox = here.packets[message & 1];
    bool arrived = true;
    if (threadIdx.x == 0) {
      u64 header = tagged(transfer.signature, u32(message));
      arrived = await_greeting<false>(team, &here.headers[message & 1], header, transfer.peer);
    }
#pragma unroll 1
    for (u32 slot = threadIdx.x - WARP_SIZE; threadIdx.x >= WARP_SIZE && arrived && slot * sizeof(Pair) < eager_bytes();
         slot += blockDim.x - WARP_SIZE) {
      u32 offset = slot * sizeof(Pair);
      u8* to = transfer.buffer + offset;
      arrived = deliver_packet(team, mailbox + slot, u32(message), transfer.peer, to, eager_bytes() - offset);
    }
    expire_old_packets(mailbox, EAGER_PACKETS, u32(message));
    if (!sync_block_all(arrived)) return false;
    if (transfer.lanes == 0) admit_next_kernel();
    if (threadIdx.x == 0) {
      store_relaxed(&there.acknowledged, message);
      here.received = message;
    }
    return true;
  }

  // Through scratch memory, the lanes take the message's tiles in turn.
  SYMGPU_FN u64 lane_stride() const { return u64(transfer.lanes) * COPY_TILE; }

  SYMGPU_FN u32 tile_bytes(u64 offset) const { return u32(lesser(transfer.bytes - offset, COPY_TILE)); }

  SYMGPU_FN void send_tile(u8* to, u64 offset) const {
    copy_tile(transfer.buffer + offset, [=](u32) { return to; }, 1, tile_bytes(offset));
  }

  SYMGPU_FN void send_lane() {
    Lane& lane = here.lane();
    u64 served = threadIdx.x == 0 ? lane.served : 0;
#pragma unroll 1
    for (u64 offset = u64(blockIdx.x) * COPY_TILE; offset < transfer.bytes;) {
      bool invited = threadIdx.x != 0 || (wait(team, &lane.posted, Compare::Equal, ++served, transfer.peer) &&
                                          agree(team, transfer.signature, lane.signature, transfer.peer));
      if (!sync_block_all(invited)) return;
      u8* address = reinterpret_cast<u8*>(lane.address);
      u64 tiles = lane.tiles;
      // An invitation for no number of tiles is for all, each at its own offset.
      if (tiles == 0) {
        for_each_tile(&here.tickets, transfer.lanes, u32((transfer.bytes + COPY_TILE - 1) / COPY_TILE), [&](u32 tile) {
          send_tile(address + u64(tile) * COPY_TILE, u64(tile) * COPY_TILE);
        });
        offset = transfer.bytes;
      }
#pragma unroll 1
      for (u64 tile = 0; offset < transfer.bytes && tile < tiles; tile++, offset += lane_stride()) {
        send_tile(address + tile * COPY_TILE, offset);
      }
      __syncthreads();
      if (threadIdx.x == 0) {
        lane.served = served;
        signal_set(&there.lane().written, served);
      }
    }
  }

  SYMGPU_FN void receive_lane() {
    Lane& lane = here.lane();
    bool direct = transfer.peer_offsets != nullptr;
    u8* slot = job.scratch.local + u64(transfer.first_slot + blockIdx.x) * job.slot_tiles * COPY_TILE;
#pragma unroll 1
    for (u64 offset = u64(blockIdx.x) * COPY_TILE; offset < transfer.bytes;) {
      bool written = true;
      if (threadIdx.x == 0) {
        Lane& invitation = *global(&there.lane());
        const u64* peer_offsets = global(direct ? transfer.peer_offsets : job.scratch.peer_offsets);
        // The second half of a row of peer_offsets turns an address here into the one that a peer uses.
        u8* target = direct ? transfer.buffer : slot;
        invitation.address = reinterpret_cast<u64>(target) + peer_offsets[team.size + transfer.peer];
        invitation.tiles = direct ? 0 : job.slot_tiles;
        invitation.signature = transfer.signature;
        u64 invited = ++lane.invited;
        signal_set(&invitation.posted, invited);
        written = wait(team, &lane.written, Compare::Equal, invited, transfer.peer);
      }
      if (!sync_block_all(written) || direct) return;
#pragma unroll 1
      for (u32 tile = 0; offset < transfer.bytes && tile < job.slot_tiles; tile++, offset += lane_stride()) {
        copy_tile(slot + tile * COPY_TILE, [&](u32) { return transfer.buffer + offset; }, 1, tile_bytes(offset));
      }
      __syncthreads();
    }
  }

  const Transfers& job;
  const Team& team;
  const Transfer transfer;
  Line& here;
  Line& there;
};

}  // namespace symgpu
