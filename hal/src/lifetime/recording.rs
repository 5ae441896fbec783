//! What a capture has used so far, which its graph will keep.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{Doorbell, ErrorState, Serial, Timeline, Usage};
use crate::memory::allocation::Allocation;
use crate::raw::RawStream;
use crate::{AsView, Result, Stream};

/// A capture in progress.
#[derive(Default)]
pub(crate) struct Recording(Mutex<Progress>);

#[derive(Default)]
struct Progress {
    recorded: Recorded,
    /// Kept so that none is destroyed while it captures.
    members: Vec<Stream>,
    /// For each serial, by key, the member that named it last.
    last_users: FxHashMap<usize, Arc<Timeline>>,
    /// For each member, memory that its work has finished with. The graph keeps it in any case.
    scratch: FxHashMap<RawStream, Arc<Allocation>>,
    ended: bool,
}

/// All that the work of a graph uses.
#[derive(Default)]
pub(crate) struct Recorded {
    kept: FxHashMap<usize, Arc<dyn Any + Send + Sync>>,
    fates: Vec<Arc<dyn ErrorState>>,
    serials: Vec<Serial>,
    doorbell: Option<Arc<Doorbell>>,
    waits: bool,
}

impl Recorded {
    /// Adds what a launch depends on. The memory is covered by keeping `self`.
    pub fn add_to<'a>(&'a self, usage: &mut Usage<'a>) {
        usage.fates.extend(&self.fates);
        usage.ring(self.doorbell.as_ref()).waits |= self.waits;
        for serial in &self.serials {
            usage.serialize(serial);
        }
    }
}

impl Recording {
    /// Adds a stream, unless the capture has ended.
    pub fn admit(&self, member: &Stream) -> bool {
        let mut progress = self.0.lock();
        if !progress.ended {
            progress.members.push(member.clone());
        }
        !progress.ended
    }

    pub(super) fn note(&self, usage: &Usage<'_>) {
        let recorded = &mut self.0.lock().recorded;
        for kept in &usage.kept {
            let key = std::ptr::from_ref(kept.handle.resource()).addr();
            recorded.kept.entry(key).or_insert_with(|| kept.handle.share());
        }
        for &fate in &usage.fates {
            if !recorded.fates.iter().any(|known| Arc::ptr_eq(known, fate)) {
                recorded.fates.push(fate.clone());
            }
        }
        recorded.doorbell = usage.doorbell.cloned().or(recorded.doorbell.take());
        recorded.waits |= usage.waits;
    }

    /// Orders `member`'s next work after the captured work of other members that named the same serials.
    pub(super) fn serialize(&self, member: &Arc<Timeline>, serials: &[&Serial]) -> Result<()> {
        for &serial in serials {
            let mut progress = self.0.lock();
            match progress.last_users.insert(serial.key(), member.clone()) {
                None => progress.recorded.serials.push(serial.clone()),
                Some(last) if Arc::ptr_eq(&last, member) => {}
                Some(last) => {
                    drop(progress);
                    let event = last.record_event(&mut last.state.lock())?;
                    // SAFETY: the event is ours, and the caller is queueing on `member`.
                    let waited = unsafe { member.platform.backend().wait_event(member.raw, event) };
                    last.destroy_event(event);
                    waited?;
                }
            }
        }
        Ok(())
    }

    /// Ends the capture through `end`, with all members held still, and lets them go.
    pub fn finish<R>(&self, end: impl FnOnce() -> R) -> (R, Recorded) {
        let members = {
            let mut progress = self.0.lock();
            progress.ended = true;
            std::mem::take(&mut progress.members)
        };
        let mut states: Vec<_> = members.iter().map(|member| member.timeline().state.lock()).collect();
        let result = end();
        for (member, state) in members.iter().zip(&mut states) {
            member.timeline().set_recording(state, None);
        }
        let mut progress = self.0.lock();
        progress.last_users.clear();
        progress.scratch.clear();
        (result, std::mem::take(&mut progress.recorded))
    }
}

impl Stream {
    /// Device memory for the next piece of work alone. In a capture, all such work of a stream shares it.
    pub(crate) fn scratch(&self, bytes: usize) -> Result<Arc<Allocation>> {
        let allocate = || Ok(self.alloc::<u8>(bytes)?.view().allocation().clone());
        let Some(recording) = self.timeline().current_recording() else { return allocate() };
        let stream = self.timeline().raw;
        if let Some(memory) = recording.0.lock().scratch.get(&stream).filter(|memory| memory.bytes >= bytes) {
            return Ok(memory.clone());
        }
        let memory = allocate()?;
        recording.0.lock().scratch.insert(stream, memory.clone());
        Ok(memory)
    }
}

impl Timeline {
    #[inline]
    pub(crate) fn current_recording(&self) -> Option<Arc<Recording>> {
        if self.is_capturing() { self.state.lock().recording().cloned() } else { None }
    }
}
