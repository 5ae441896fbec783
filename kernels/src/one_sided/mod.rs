//! One-sided operations on a stream.

mod kernels;
mod signal;
mod transfer;

pub use signal::{Compare, SignalOp};
use symgpu_hal::extend::Usage;
use symgpu_hal::{AsView, AsViewMut, Pod, Result, Stream};
use symgpu_team::{Signal, Team};
pub use transfer::Strided;
use transfer::Transfer;

use crate::copies::{Batch, CopyRange, Side};

mod sealed {
    pub trait Sealed {}

    impl Sealed for symgpu_team::Team {}
}

/// What a rank does to a peer's memory without that peer's help.
///
/// Each call queues work on `stream`, which can be captured in a graph. The remote side is named by the same range
/// of this rank's own [`SymmetricBuffer`](symgpu_team::SymmetricBuffer), and the local side is any buffer of this
/// rank. `peer` may be this rank, and is on its machine. A call that is refused has queued nothing.
///
/// ```
/// # use symgpu_kernels::{Compare, OneSided, SignalOp};
/// # symgpu_mock::Mock::new().ranks(2).run(|team| {
/// let (stream, peer) = (team.device().stream()?, 1 - team.rank());
/// let (inbox, arrived) = (team.alloc(4)?, team.zeros(1)?);
/// let message = stream.upload(&[team.rank(); 4])?;
/// team.put_signal(&stream, &inbox, &message, arrived.signal(0)?, SignalOp::Set(1), peer)?;
/// team.wait_signal(&stream, arrived.signal(0)?, Compare::AtLeast, 1)?;
/// assert_eq!(stream.download(&inbox)?, [peer; 4]);
/// # Ok(()) }).unwrap();
/// ```
pub trait OneSided: sealed::Sealed {
    /// Copies `from` into `peer`'s copy of `to`. The peer sees it after a later signal or barrier on this stream.
    #[track_caller]
    fn put<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl AsView<T>,
        from: &impl AsView<T>,
        peer: usize,
    ) -> Result<()>;

    /// Copies `peer`'s copy of `from` into `to`.
    #[track_caller]
    fn get<T: Pod>(
        &self,
        stream: &Stream,
        to: &mut impl AsViewMut<T>,
        from: &impl AsView<T>,
        peer: usize,
    ) -> Result<()>;

    /// As [`put`](Self::put), for rows that start at the front of each range.
    #[track_caller]
    fn put_strided<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl AsView<T>,
        from: &impl AsView<T>,
        rows: Strided,
        peer: usize,
    ) -> Result<()>;

    /// As [`get`](Self::get), for rows that start at the front of each range.
    #[track_caller]
    fn get_strided<T: Pod>(
        &self,
        stream: &Stream,
        to: &mut impl AsViewMut<T>,
        from: &impl AsView<T>,
        rows: Strided,
        peer: usize,
    ) -> Result<()>;

    /// Copies a list of ranges from `from` into `peer`'s copy of `to`, in one launch.
    ///
    /// That copy has [`Team::peer_len`] elements, so the ranges may reach all of a peer's larger registered buffer.
    #[track_caller]
    fn put_ranges<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl AsView<T>,
        from: &impl AsView<T>,
        ranges: &[CopyRange],
        peer: usize,
    ) -> Result<()>;

    /// As [`put_ranges`](Self::put_ranges), from `peer`'s copy of `from` into `to`.
    #[track_caller]
    fn get_ranges<T: Pod>(
        &self,
        stream: &Stream,
        to: &mut impl AsViewMut<T>,
        from: &impl AsView<T>,
        ranges: &[CopyRange],
        peer: usize,
    ) -> Result<()>;

    /// A [`put`](Self::put) and then a [`signal`](Self::signal) to the same peer, in one launch if it is small.
    #[track_caller]
    fn put_signal<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl AsView<T>,
        from: &impl AsView<T>,
        signal: Signal<'_>,
        op: SignalOp,
        peer: usize,
    ) -> Result<()>;

    /// Updates `peer`'s copy of `signal`. Whoever waits for that sees all earlier work of this stream.
    #[track_caller]
    fn signal(&self, stream: &Stream, signal: Signal<'_>, op: SignalOp, peer: usize) -> Result<()>;

    /// Holds `stream` until this rank's copy of `signal` compares as asked with `value`, or the team fails.
    #[track_caller]
    fn wait_signal(&self, stream: &Stream, signal: Signal<'_>, compare: Compare, value: u64) -> Result<()>;

    /// Orders this stream's earlier puts before its later ones. A stream always does, so this costs nothing.
    #[track_caller]
    fn fence(&self, stream: &Stream) -> Result<()>;

    /// Completes this stream's earlier puts before its later work. A stream always does, so this costs nothing.
    #[track_caller]
    fn quiet(&self, stream: &Stream) -> Result<()>;

    /// Holds `stream` until every rank's stream has got here. Each then sees the earlier work of all.
    ///
    /// A rank's barriers run in the order of the calls, whichever streams they are on.
    #[track_caller]
    fn barrier(&self, stream: &Stream) -> Result<()>;
}

impl OneSided for Team {
    fn put<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl AsView<T>,
        from: &impl AsView<T>,
        peer: usize,
    ) -> Result<()> {
        self.platform()
            .call("Team::put", || Transfer::put(self, stream, to.view(), from.view(), peer)?.whole()?.copy())
    }

    fn get<T: Pod>(
        &self,
        stream: &Stream,
        to: &mut impl AsViewMut<T>,
        from: &impl AsView<T>,
        peer: usize,
    ) -> Result<()> {
        self.platform()
            .call("Team::get", || Transfer::get(self, stream, to.view(), from.view(), peer)?.whole()?.copy())
    }

    fn put_strided<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl AsView<T>,
        from: &impl AsView<T>,
        rows: Strided,
        peer: usize,
    ) -> Result<()> {
        self.platform().call("Team::put_strided", || {
            Transfer::put(self, stream, to.view(), from.view(), peer)?.copy_rows(rows)
        })
    }

    fn get_strided<T: Pod>(
        &self,
        stream: &Stream,
        to: &mut impl AsViewMut<T>,
        from: &impl AsView<T>,
        rows: Strided,
        peer: usize,
    ) -> Result<()> {
        self.platform().call("Team::get_strided", || {
            Transfer::get(self, stream, to.view(), from.view(), peer)?.copy_rows(rows)
        })
    }

    fn put_signal<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl AsView<T>,
        from: &impl AsView<T>,
        signal: Signal<'_>,
        op: SignalOp,
        peer: usize,
    ) -> Result<()> {
        self.platform().call("Team::put_signal", || {
            let transfer = Transfer::put(self, stream, to.view(), from.view(), peer)?.whole()?;
            signal::send(self, stream, Some(transfer), signal, op, peer)
        })
    }

    fn put_ranges<T: Pod>(
        &self,
        stream: &Stream,
        to: &impl AsView<T>,
        from: &impl AsView<T>,
        ranges: &[CopyRange],
        peer: usize,
    ) -> Result<()> {
        self.platform().call("Team::put_ranges", || {
            self.require_stream(stream)?;
            Batch::of_ranges(
                Side::remote(self, to.view(), peer)?,
                Side::local(from.view()),
                ranges,
                Some(self),
            )?
            .launch(stream)
        })
    }

    fn get_ranges<T: Pod>(
        &self,
        stream: &Stream,
        to: &mut impl AsViewMut<T>,
        from: &impl AsView<T>,
        ranges: &[CopyRange],
        peer: usize,
    ) -> Result<()> {
        self.platform().call("Team::get_ranges", || {
            self.require_stream(stream)?;
            Batch::of_ranges(
                Side::local(to.view_mut().into_view()),
                Side::remote(self, from.view(), peer)?,
                ranges,
                Some(self),
            )?
            .launch(stream)
        })
    }

    fn signal(&self, stream: &Stream, signal: Signal<'_>, op: SignalOp, peer: usize) -> Result<()> {
        self.platform().call("Team::signal", || signal::send::<u8>(self, stream, None, signal, op, peer))
    }

    fn wait_signal(&self, stream: &Stream, signal: Signal<'_>, compare: Compare, value: u64) -> Result<()> {
        self.platform().call("Team::wait_signal", || signal::wait(self, stream, signal, compare, value))
    }

    fn fence(&self, stream: &Stream) -> Result<()> {
        nothing_to_do(self, stream, "Team::fence")
    }

    fn quiet(&self, stream: &Stream) -> Result<()> {
        nothing_to_do(self, stream, "Team::quiet")
    }

    fn barrier(&self, stream: &Stream) -> Result<()> {
        self.platform().call("Team::barrier", || signal::barrier(self, stream))
    }
}

#[track_caller]
fn nothing_to_do(team: &Team, stream: &Stream, operation: &'static str) -> Result<()> {
    let mut usage = Usage::new();
    usage.depend_on(team.error_state());
    team.platform().call(operation, || {
        team.require_stream(stream)?;
        stream.submit(operation, &usage, |_, _| Ok(()))
    })
}
