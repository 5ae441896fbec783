//! An SDMA engine, which decodes the packets that kernels have written into its ring.

use symgpu_hal::raw::{Address, RawDmaRing};
use symgpu_ptx::Ordering;

use super::sync::locate_word;
use super::{Context, Outcome, Step, Transfer, Work, WriteWord};
use crate::findings::{Finding, MemoryErrorKind};
use crate::memory::{Violation, word};
use crate::race::{AccessKind, Mode};
use crate::trace::OperationKind;

const OPERATION: &str = "SDMA packet";

// A header holds the opcode in bits 0 to 7, a NOP's extra words from bit 16, and an atomic's operation from bit 25.
const NOP_COUNT: u32 = 0x3FFF << 16;
const COPY_LINEAR: u32 = 1;
const ATOMIC_SWAP_64: u32 = 10 | 39 << 25;
const ATOMIC_ADD_64: u32 = 10 | 47 << 25;

/// Runs a ring's packets, one in each step, up to where they had been committed at the first step.
#[derive(Clone)]
pub(crate) struct RunRing {
    ring: RawDmaRing,
    bytes: u64,
    earlier_doorbell: u64,
    end: Option<u64>,
}

fn malformed(context: &Context<'_>, message: String) -> Box<Finding> {
    context.refuse(*Violation::new(MemoryErrorKind::MalformedPacket, message), OPERATION, None)
}

fn peek(context: &Context<'_>, address: Address) -> Outcome<u64> {
    // SAFETY: the word is mapped and aligned.
    locate_word(context, OPERATION, address).map(|(_, host)| unsafe { word::load(host, 8) } as u64)
}

impl RunRing {
    pub fn new(ring: RawDmaRing, bytes: u64, earlier_doorbell: u64) -> Self {
        Self { ring, bytes, earlier_doorbell, end: None }
    }

    /// Hardware follows the doorbell, or the write pointer when it resumes a queue. The seed chooses.
    fn find_end(&self, context: &mut Context<'_>, start: u64) -> Outcome<u64> {
        let RawDmaRing { doorbell, write_pointer, .. } = self.ring;
        let (rung, written) = (peek(context, doorbell)?, peek(context, write_pointer)?);
        let problem = if rung < self.earlier_doorbell {
            "the doorbell has gone back"
        } else if rung > written {
            "the doorbell is ahead of the write pointer"
        } else if written.wrapping_sub(start) >= self.bytes {
            "the write pointer is behind the read pointer, or a whole ring ahead of it"
        } else {
            let (word, end) =
                if context.world.rng.bool() { (doorbell, rung) } else { (write_pointer, written) };
            let (place, _) = locate_word(context, OPERATION, word)?;
            context.observe(OPERATION, Mode::atomic(AccessKind::Read, Ordering::Acquire, 8), place, 8);
            return Ok(end);
        };
        let state = format!("doorbell {rung}, write pointer {written}, read pointer {start}");
        Err(malformed(context, format!("{problem}: {state}")))
    }

    /// Refuses a packet of `words` words at `start` that is not whole.
    fn require_whole(&self, context: &Context<'_>, start: u64, end: u64, words: usize) -> Outcome<()> {
        let len = 4 * words as u64;
        if start + len > end || start % self.bytes + len > self.bytes {
            let message =
                format!("the packet of {len} bytes at {start} crosses the write pointer or the ring's end");
            return Err(malformed(context, message));
        }
        Ok(())
    }

    fn fetch<const WORDS: usize>(
        &self,
        context: &mut Context<'_>,
        start: u64,
        end: u64,
    ) -> Outcome<[u32; WORDS]> {
        self.require_whole(context, start, end, WORDS)?;
        let (place, pages) = context.locate(OPERATION, self.ring.packets + start % self.bytes, 4 * WORDS)?;
        let host = pages.touch(place.offset, 4 * WORDS);
        // SAFETY: the words are mapped, and every packet is whole words.
        let packet = std::array::from_fn(|index| unsafe { word::load(host.add(4 * index), 4) } as u32);
        context.observe(OPERATION, Mode::READ, place, 4 * WORDS);
        Ok(packet)
    }

    /// Returns the packet's length in words.
    fn run_packet(&self, context: &mut Context<'_>, start: u64, end: u64) -> Outcome<usize> {
        let join = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
        let [header] = self.fetch(context, start, end)?;
        match header {
            _ if header & !NOP_COUNT == 0 => {
                let words = 1 + (header >> 16) as usize;
                return self.require_whole(context, start, end, words).map(|()| words);
            }
            COPY_LINEAR => {
                if let [_, count @ ..0x4000_0000, 0, from, from_high, to, to_high] =
                    self.fetch(context, start, end)?
                {
                    let (to, from) = (join(to, to_high), join(from, from_high));
                    return Transfer { to, from, bytes: count as usize + 1 }.run(context).map(|_| 7);
                }
            }
            ATOMIC_SWAP_64 | ATOMIC_ADD_64 => {
                if let [_, at, at_high, operand, operand_high, 0, 0, 0] = self.fetch(context, start, end)? {
                    let operand = join(operand, operand_high);
                    let change =
                        |old: u64| if header == ATOMIC_ADD_64 { old.wrapping_add(operand) } else { operand };
                    let (place, host) = locate_word(context, OPERATION, join(at, at_high))?;
                    // SAFETY: the word is mapped and aligned.
                    unsafe { word::update(host, 8, change) };
                    context.observe(
                        OPERATION,
                        Mode::atomic(AccessKind::Update, Ordering::Release, 8),
                        place,
                        8,
                    );
                    return Ok(8);
                }
            }
            _ => {}
        }
        Err(malformed(
            context,
            format!("the packet at {start}, with the header {header:#010x}, is not valid"),
        ))
    }
}

impl Work for RunRing {
    /// It is on no stream of the program, and takes none of their hardware queues.
    fn summary(&self) -> Option<(OperationKind, &str, usize)> {
        None
    }

    fn step(&mut self, context: &mut Context<'_>) -> Outcome {
        let start = peek(context, self.ring.read_pointer)?;
        let end = self.end.map_or_else(|| self.find_end(context, start), Ok)?;
        self.end = Some(end);
        if start >= end {
            return Ok(Step::Done);
        }
        let value = start + 4 * self.run_packet(context, start, end)? as u64;
        WriteWord { address: self.ring.read_pointer, value }.write(context, OPERATION)?;
        Ok(if value < end { Step::Going } else { Step::Done })
    }
}
