//! Words that show the host how far a stream has got, without the help of events.

use symgpu_hal::extend::{HostWords, Usage};
use symgpu_hal::raw::WordOp;
use symgpu_hal::{Result, Stream};

use super::TIMEOUT;

/// Queues operations on `words`. The case must end every wait among them.
#[track_caller]
pub(crate) fn queue_word_ops(stream: &Stream, words: &HostWords, ops: &[WordOp]) -> Result<()> {
    let mut usage = Usage::new();
    words.add_to(usage.may_wait());
    // SAFETY: `usage` keeps the words, and the caller ends the waits.
    stream.submit("word operations", &usage, |backend, raw| unsafe { backend.word_ops(raw, ops) })
}

/// A point in a stream, which the stream itself reports by writing a word.
pub(crate) struct Marker {
    word: HostWords,
    stream: Stream,
}

impl Marker {
    #[track_caller]
    pub fn new(stream: &Stream) -> Result<Self> {
        let word = HostWords::new(stream.device(), 1)?;
        queue_word_ops(stream, &word, &[WordOp::Write(word.address(0), 1)])?;
        Ok(Self { word, stream: stream.clone() })
    }

    pub fn is_passed(&self) -> bool {
        self.word.load(0) == 1
    }

    /// Waits for it, with no call to the driver.
    pub fn wait(&self) -> Result<()> {
        self.stream
            .platform()
            .wait_for(&"a stream to write a word", TIMEOUT, || Ok(self.is_passed().then_some(())))
    }
}
