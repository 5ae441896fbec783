//! Numbering a piece of work and noting what it uses, on a stream or in a capture.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;
use symgpu_base::error::Result;

use crate::submit::Usage;
use crate::timeline::{MARK_EVERY, Recorded, Recording, Timeline, TimelineState};

impl Timeline {
    /// Notes `usage` for the next piece of work, which `enqueue` then queues.
    #[inline]
    pub fn submit<R>(
        self: &Arc<Self>,
        usage: &Usage<'_>,
        enqueue: impl FnOnce(&mut TimelineState) -> Result<R>,
    ) -> Result<R> {
        let pinned = usage.validate(self)?;
        let is_foreign = self.is_in_foreign_capture()?;
        if !is_foreign && !usage.is_queued {
            self.apply_back_pressure()?;
        }
        let _not_quiet = usage.waits.then(|| self.activity.start_waiting_work());
        if is_foreign {
            let mut state = self.state.lock();
            self.keep_in_foreign_graph(usage, state.submitted)?;
            state.in_foreign_capture = true;
            return enqueue(&mut state);
        }
        let mut serials: SmallVec<[_; 2]> = SmallVec::new();
        if !usage.serials.is_empty() {
            match self.current_recording() {
                Some(recording) => recording.serialize(self, &usage.serials)?,
                None => serials.extend(usage.serials.iter().map(|serial| serial.0.lock())),
            }
        }
        for (last, number) in serials.iter().filter_map(|last| last.as_ref()) {
            if !Arc::ptr_eq(last, self) {
                self.platform.require_same(&last.platform)?;
                last.precede(*number, self.raw)?;
            }
        }

        let mut state = self.state.lock();
        state.in_foreign_capture = false;
        if let Some(recording) = state.recording() {
            usage.refuse_scoped()?;
            recording.note(usage);
            return enqueue(&mut state);
        }
        // Noted first: a call that fails or panics may still have queued something.
        state.submitted += 1;
        let number = state.submitted;
        usage.kept.iter().for_each(|kept| kept.note(self, number));
        for error_state in &usage.error_states {
            self.error_states.add(error_state, number, number);
        }
        for last in &mut serials {
            match &mut **last {
                Some((timeline, last)) if Arc::ptr_eq(timeline, self) => *last = number,
                other => *other = Some((self.clone(), number)),
            }
        }
        if usage.waits {
            self.note_waiting(number);
        }
        if let Some(doorbell) = usage.doorbell {
            doorbell.announce(self, number);
        }
        let is_watched = pinned || usage.doorbell.is_some();
        self.enqueue_latest(&mut state, |state| {
            let result = enqueue(state);
            if is_watched || number.is_multiple_of(MARK_EVERY) || self.exposed.load(Ordering::Relaxed) {
                // The host wants to know as soon as this work is done. Without the marker it learns that later.
                let _ = self.mark(state);
            }
            result
        })
    }
}

impl Recorded {
    /// Adds what a launch depends on. The memory is covered by keeping `self`.
    pub fn add_to<'a>(&'a self, usage: &mut Usage<'a>) {
        usage.error_states.extend(&self.error_states);
        usage.ring(self.doorbell.as_ref()).waits |= self.waits;
        for serial in &self.serials {
            usage.serialize(serial);
        }
    }
}

impl Recording {
    fn note(&self, usage: &Usage<'_>) {
        let recorded = &mut self.0.lock().recorded;
        for kept in &usage.kept {
            let key = std::ptr::from_ref(kept.handle.resource()).addr();
            recorded.kept.entry(key).or_insert_with(|| kept.handle.share());
        }
        for &error_state in &usage.error_states {
            if !recorded.error_states.iter().any(|known| Arc::ptr_eq(known, error_state)) {
                recorded.error_states.push(error_state.clone());
            }
        }
        recorded.doorbell = usage.doorbell.cloned().or(recorded.doorbell.take());
        recorded.waits |= usage.waits;
    }
}
