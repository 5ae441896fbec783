//! The parameters of the kernels, as `device/collective` declares them.

use bytemuck::{Pod, Zeroable};
use symgpu_team::extend::TeamHandle;

pub const MAILBOX_SLOTS: usize = 256;
pub const PACKET_BYTES: usize = 16;
/// The data in one packet.
pub const PAIR_BYTES: usize = 8;
/// What one thread reduces at a time, and the alignment that it needs.
pub const QUAD_BYTES: usize = 16;
pub const QUICK_RANKS: usize = 8;
pub const BULK_THREADS: u32 = 512;
pub const REDUCE_TILE: usize = BULK_THREADS as usize * QUAD_BYTES;
pub const COPY_TILE: usize = 4 * REDUCE_TILE;
pub const MEETING_THREADS: u32 = 128;
pub const EAGER_PACKETS: usize = 512;
pub const MAX_TRANSFERS: usize = 16;
pub const LINE_BYTES: usize = 128 + 2 * EAGER_PACKETS * PACKET_BYTES;
pub const LANE_BYTES: usize = 64;
/// Where a line keeps its counts of messages: sent, received and acknowledged.
pub const LINE_COUNT_WORDS: usize = 3;

pub const ARRIVE: u32 = 1;
pub const AWAIT: u32 = 2;
pub const LEAVE: u32 = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Symmetric {
    pub local: u64,
    pub distances: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Call {
    pub team: TeamHandle,
    pub desks: Symmetric,
    pub signature: u64,
    pub desk_words: u32,
    pub steps: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Reduction {
    pub data_type: u8,
    pub operation: u8,
    pub ranks: u16,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Quick {
    pub call: Call,
    pub mailboxes: u64,
    pub input: u64,
    pub output: u64,
    pub input_stride: u32,
    pub output_stride: u32,
    pub send_to: u32,
    pub receive_from: u32,
    pub slots: u32,
    pub block_slots: u32,
    pub reduction: Reduction,
    pub padding: u32,
    pub distances: [u64; QUICK_RANKS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Pieces {
    pub buffer: u64,
    pub stride: u64,
    pub first: u32,
    pub count: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Small {
    pub call: Call,
    pub mailboxes: u64,
    pub send: Pieces,
    pub receive: Pieces,
    pub bytes: u32,
    pub slot_bits: u16,
    pub crews: u16,
    pub reduction: Reduction,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Places {
    pub base: u64,
    pub distances: u64,
    pub stride: u64,
    pub first: u32,
    pub count: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Bulk {
    pub call: Call,
    pub sources: Places,
    pub targets: Places,
    pub bytes: u64,
    pub tickets: u64,
    pub reduction: Reduction,
    pub warm_bytes: u32,
    pub warm_base: u64,
    pub warm_stride: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Transfer {
    pub buffer: u64,
    pub bytes: u64,
    pub signature: u64,
    pub distances: u64,
    pub peer: u8,
    pub sends: u8,
    pub lanes: u16,
    pub first_slot: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Transfers {
    pub team: TeamHandle,
    pub lines: Symmetric,
    pub scratch: Symmetric,
    pub line_bytes: u32,
    pub slot_tiles: u32,
    pub list: [Transfer; MAX_TRANSFERS],
}
