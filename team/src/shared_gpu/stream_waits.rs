//! The stream operations that wait for a peer, for teams whose kernels must not spin.
//!
//! A stream-wait flag is a word of the control block that one rank sets and another clears. Both wait for constants, so
//! a graph can replay them. A stream's wait has no deadline, so each is announced in a [`WaitRecord`].

use smallvec::SmallVec;
use symgpu_hal::raw::WordOp;

use crate::control::block::FlagSet;
use crate::control::health::Health;
use crate::shared_gpu::wait_records::{Awaited, CLEAR, SET, WaitRecord};

pub(crate) type Ops<T> = SmallVec<[T; 32]>;

/// The operations of one wait, from setting its record to clearing the flags that it took.
pub(crate) fn wait_ops(health: &Health, record: &WaitRecord, awaited: Awaited) -> Ops<WordOp> {
    let (control, rank) = (&health.control, health.rank);
    let post = |set, peer| {
        let flag = control.flag(set, rank, peer).address;
        [WordOp::WaitEqual(flag, CLEAR), WordOp::Write(flag, SET)]
    };
    let (mut ops, mut taken): (Ops<_>, Ops<_>) = (record.set(awaited).collect(), Ops::new());
    match awaited {
        Awaited::Barrier => {
            for peer in (1..control.size).map(|step| (rank + step) % control.size) {
                ops.extend(post(FlagSet::Barrier, peer));
                taken.push(control.flag(FlagSet::Barrier, peer, rank).address);
            }
        }
        Awaited::Credit(peer) => ops.extend(post(FlagSet::Pair, peer)),
        Awaited::Post(peer) => taken.push(control.flag(FlagSet::Pair, peer, rank).address),
        Awaited::Signal { address, value, exactly: true } => ops.push(WordOp::WaitEqual(address, value)),
        Awaited::Signal { address, value, .. } => ops.push(WordOp::WaitAtLeast(address, value)),
    }
    ops.extend(taken.iter().map(|&flag| WordOp::WaitEqual(flag, SET)));
    // Clear the wait record before the flags. The watchdog blames a peer whose flag is clear while the record is set.
    ops.push(record.clear());
    ops.extend(taken.iter().map(|&flag| WordOp::Write(flag, CLEAR)));
    ops
}
