//! What a capture has used so far, which its graph will keep.

use std::any::Any;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use symgpu_base::error::Result;
use symgpu_base::lock::{RECORDING, RankedMutex};

use crate::raw::RawStream;
use crate::timeline::{Doorbell, ErrorState, Serial, Timeline};

/// A capture in progress.
#[derive(Default)]
pub(crate) struct Recording(pub RankedMutex<Progress, RECORDING>);

#[derive(Default)]
pub(crate) struct Progress {
    pub recorded: Recorded,
    /// Each with its stream, which is kept so that none is destroyed while it captures.
    members: Vec<(Arc<Timeline>, Box<dyn Any + Send>)>,
    /// For each serial, by key, the member that named it last.
    last_users: FxHashMap<usize, Arc<Timeline>>,
    /// For each member, memory that its work has finished with. The graph keeps it in any case.
    pub scratch: FxHashMap<RawStream, Arc<dyn Any + Send + Sync>>,
    ended: bool,
}

/// All that the work of a graph uses.
#[derive(Default)]
pub(crate) struct Recorded {
    pub kept: FxHashMap<usize, Arc<dyn Any + Send + Sync>>,
    pub error_states: Vec<Arc<dyn ErrorState>>,
    pub serials: Vec<Serial>,
    pub doorbell: Option<Arc<Doorbell>>,
    pub waits: bool,
}

impl Recording {
    /// Adds a stream, unless the capture has ended.
    pub fn admit(&self, member: &Arc<Timeline>, stream: impl Any + Send) -> bool {
        let mut progress = self.0.lock();
        if !progress.ended {
            progress.members.push((member.clone(), Box::new(stream)));
        }
        !progress.ended
    }

    /// Orders `member`'s next work after the captured work of other members that named the same serials.
    pub(crate) fn serialize(&self, member: &Arc<Timeline>, serials: &[&Serial]) -> Result<()> {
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
        let mut states: Vec<_> = members.iter().map(|(member, _)| member.state.lock()).collect();
        let result = end();
        for ((member, _), state) in members.iter().zip(&mut states) {
            member.set_recording(state, None);
        }
        let mut progress = self.0.lock();
        progress.last_users.clear();
        progress.scratch.clear();
        (result, std::mem::take(&mut progress.recorded))
    }
}

impl Timeline {
    #[inline]
    pub(crate) fn current_recording(&self) -> Option<Arc<Recording>> {
        if self.is_capturing() { self.state.lock().recording().cloned() } else { None }
    }
}
