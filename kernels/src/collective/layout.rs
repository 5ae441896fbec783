//! How many blocks a communicator's kernels get, and where their state lies.

use symgpu_hal::{Error, Result};

use super::CommunicatorOptions;
use super::abi::{COPY_TILE, LANE_BYTES, LINE_BYTES, MAILBOX_SLOTS, MAX_TRANSFERS, PACKET_BYTES, PAIR_BYTES};

const LEAST_SCRATCH: usize = 64 << 10;
const DEFAULT_SCRATCH: usize = 32 << 20;
const MOST_SCRATCH: usize = 48 << 20;
const MOST_MAILBOX_BYTES: usize = 4 << 20;
const MOST_BULK_BLOCKS: usize = 128;
const MOST_PACKET_BLOCKS: usize = 32;
const CACHE_LINE: usize = 128;

/// The least that any rank's card offers.
#[derive(Clone, Copy)]
pub struct Cards {
    /// Multiprocessors, divided among the ranks that share them.
    pub multiprocessors_each: usize,
    pub total_memory: u64,
    pub multicast: bool,
}

/// The same on every rank. Offsets are in bytes, into the communicator's control memory.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub ranks: usize,
    pub bulk_blocks: usize,
    pub packet_blocks: usize,
    /// Whether the caller has left the number of blocks to the library.
    pub may_fill_card: bool,
    /// Lanes of all the messages that one launch sends.
    pub lanes: usize,
    pub scratch_bytes: usize,
}

impl Layout {
    pub fn new(ranks: usize, cards: Cards, options: &CommunicatorOptions) -> Result<Self> {
        let fitting = (cards.total_memory / 256).clamp(LEAST_SCRATCH as u64, DEFAULT_SCRATCH as u64) as usize;
        let scratch_bytes = options.scratch_bytes.unwrap_or(fitting);
        if !(LEAST_SCRATCH..=MOST_SCRATCH).contains(&scratch_bytes) {
            return Err(Error::invalid(format!(
                "{scratch_bytes} bytes of scratch memory were asked for; give {LEAST_SCRATCH} to {MOST_SCRATCH}"
            )));
        }
        let most_blocks = match options.max_blocks {
            Some(0) => return Err(Error::invalid("max_blocks is 0; allow at least one block")),
            blocks => blocks.map_or(usize::MAX, |blocks| blocks as usize),
        };
        let share = cards.multiprocessors_each.max(1);
        let bulk_blocks = share.min(MOST_BULK_BLOCKS).min(most_blocks);
        let packet_blocks = (2 * cards.multiprocessors_each)
            .clamp(1, MOST_PACKET_BLOCKS)
            .min(MOST_MAILBOX_BYTES / block_mailbox_bytes(ranks))
            .min(most_blocks);
        let lanes = bulk_blocks.min(scratch_bytes / COPY_TILE);
        Ok(Self {
            ranks,
            bulk_blocks,
            packet_blocks,
            may_fill_card: options.max_blocks.is_none(),
            lanes,
            scratch_bytes,
        })
    }

    /// The most bytes of one piece that a launch sends as packets.
    pub fn packet_capacity(&self) -> usize {
        self.packet_blocks * MAILBOX_SLOTS * PAIR_BYTES
    }

    /// How many peers one launch of an all-to-all-v sends to.
    pub fn peers_per_launch(&self) -> usize {
        self.lanes.min(self.ranks).min(MAX_TRANSFERS / 2)
    }

    pub fn desks(&self) -> usize {
        self.bulk_blocks.max(self.packet_blocks)
    }

    pub fn desk_bytes(&self) -> usize {
        ((1 + 2 * self.ranks) * size_of::<u64>()).next_multiple_of(CACHE_LINE)
    }

    pub fn line_bytes(&self) -> usize {
        (LINE_BYTES + self.lanes * LANE_BYTES).next_multiple_of(CACHE_LINE)
    }

    /// The desks come first.
    pub fn tickets_offset(&self) -> usize {
        self.desks() * self.desk_bytes()
    }

    pub fn lines_offset(&self) -> usize {
        self.tickets_offset() + CACHE_LINE
    }

    pub fn mailboxes_offset(&self) -> usize {
        self.lines_offset() + self.ranks * self.line_bytes()
    }

    pub fn control_bytes(&self) -> usize {
        self.mailboxes_offset() + self.packet_blocks * block_mailbox_bytes(self.ranks)
    }
}

fn block_mailbox_bytes(ranks: usize) -> usize {
    2 * ranks * MAILBOX_SLOTS * PACKET_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_stays_within_the_stated_bounds() -> Result<()> {
        for ranks in 1..=64 {
            for multiprocessors_each in [0, 1, 16, 132, 1000] {
                let cards = Cards { multiprocessors_each, total_memory: 1 << 40, multicast: false };
                let layout = Layout::new(ranks, cards, &CommunicatorOptions::new())?;
                assert!(layout.control_bytes() <= 6 << 20, "{layout:?}");
                assert_eq!(layout.scratch_bytes, DEFAULT_SCRATCH);
                assert!(layout.packet_blocks > 0 && layout.peers_per_launch() > 0, "{layout:?}");
            }
        }
        Ok(())
    }
}
