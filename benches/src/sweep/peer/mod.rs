//! Timing a collective of any library with NCCL's API, with the timer, data and checks that symgpu's get.

mod nccl;
mod runtime;

use std::path::Path;
use std::ptr::null_mut;

use symgpu::raw::Address;
use symgpu::{Collective, Error, ErrorKind, Result, Team};
use symgpu_driver::Library;

use self::nccl::{Comm, Nccl, SYMMETRIC_WINDOW, UniqueId, Window};
use self::runtime::Runtime;
use super::Measurement;
use super::collective::{self, ROOT};
use super::timer::Timer;

/// A window is a whole number of pages of this size.
const PAGE: usize = 2 << 20;

/// A peer library's communicator and its two buffers.
///
/// After an error they are leaked, since the library may wait for ever for a rank that has failed.
pub(super) struct Peer {
    nccl: Nccl,
    runtime: Runtime,
    comm: Comm,
    /// The output and the input. All sizes share them, because a library may cache what it knows of an address.
    buffers: [Address; 2],
    /// Empty for ordinary buffers.
    windows: Vec<Window>,
}

impl Peer {
    /// Loads the library at `path`, and gives it buffers of at least `bytes`. Collective.
    pub fn open(team: &Team, path: &Path, bytes: usize, ordinary: bool) -> Result<Self> {
        let load = || {
            // SAFETY: the user says that this library has NCCL's API.
            unsafe {
                let library =
                    Library::open(path.as_os_str()).map_err(|why| Error::new(ErrorKind::Unavailable, why))?;
                let (nccl, mut id) = (Nccl::resolve(&library)?, UniqueId([0; _]));
                let runtime = Runtime::enter(team.device(), &library)?;
                if team.rank() == 0 {
                    nccl.ncclGetUniqueId(&mut id)?;
                }
                Ok((nccl, runtime, id))
            }
        };
        let (nccl, runtime, id) = team.agree(load())?;
        let id = UniqueId(team.all_gather(id.0)?[0]);
        let mut peer = Self { nccl, runtime, comm: null_mut(), buffers: [0; 2], windows: Vec::new() };
        let (ranks, rank, bytes) =
            (team.size() as i32, team.rank() as i32, bytes.max(1).next_multiple_of(PAGE));
        // SAFETY: each pointer is to a place of the type that the call writes.
        unsafe {
            team.agree(peer.nccl.ncclCommInitRank(&mut peer.comm, ranks, id, rank))?;
            for buffer in &mut peer.buffers {
                if ordinary {
                    *buffer = team.agree(peer.runtime.allocate(bytes))?;
                } else {
                    let mut window = null_mut();
                    team.agree(peer.nccl.ncclMemAlloc(buffer, bytes))?;
                    team.agree(peer.nccl.ncclCommWindowRegister(
                        peer.comm,
                        *buffer,
                        bytes,
                        &mut window,
                        SYMMETRIC_WINDOW,
                    ))?;
                    peer.windows.push(window);
                }
            }
        }
        Ok(peer)
    }

    /// `bytes` is at most what the peer was opened with.
    pub fn measure(&self, timer: &Timer<'_>, kind: Collective, bytes: usize) -> Result<Measurement> {
        let (output, input) = collective::lengths(kind, bytes, timer.team.size());
        // SAFETY: the buffers are this long, and `close` frees them only after the stream's work.
        let borrow = |address, len| unsafe { timer.team.device().borrow_memory::<u8>(address, len, ()) };
        let (mut output, mut input) = (borrow(self.buffers[0], output)?, borrow(self.buffers[1], input)?);
        collective::prepare(timer, &mut output, &mut input)?;
        // One `with_native` for a whole round, so that symgpu adds nothing to the time of each call.
        let time_us = timer.time_batches(|calls| {
            let batch = |stream| (0..calls).try_for_each(|_| self.call(timer, kind, bytes, stream));
            timer.stream.with_native(&[&output, &input], batch)?
        })?;
        Ok(Measurement::new(time_us, collective::count_wrong(timer, kind, &output, bytes, false)?, "peer"))
    }

    fn call(&self, timer: &Timer<'_>, kind: Collective, bytes: usize, stream: u64) -> Result<()> {
        let (Self { nccl, comm, buffers: [to, from], .. }, sweep) = (self, timer.sweep);
        let (comm, to, from, ranks, root) = (*comm, *to, *from, timer.team.size(), ROOT as i32);
        let (element, op) = (nccl::data_type(sweep.data_type)?, nccl::operator(sweep.reduce)?);
        let count = bytes / sweep.data_type.size();
        // SAFETY: both buffers hold `bytes`, and the stream is live.
        unsafe {
            let exchange = |offset: u64, count, destination: usize, source: usize| {
                nccl.ncclSend(from + offset, count, element, destination as i32, comm, stream)?;
                nccl.ncclRecv(to + offset, count, element, source as i32, comm, stream)
            };
            let grouped = |calls: &dyn Fn() -> Result<()>| {
                nccl.ncclGroupStart()?;
                calls().and(nccl.ncclGroupEnd())
            };
            match kind {
                Collective::AllReduce => nccl.ncclAllReduce(from, to, count, element, op, comm, stream),
                Collective::ReduceScatter => {
                    nccl.ncclReduceScatter(from, to, count / ranks, element, op, comm, stream)
                }
                Collective::Reduce => nccl.ncclReduce(from, to, count, element, op, root, comm, stream),
                Collective::AllGather => nccl.ncclAllGather(from, to, count / ranks, element, comm, stream),
                Collective::Broadcast => nccl.ncclBroadcast(from, to, count, element, root, comm, stream),
                Collective::SendReceive => grouped(&|| exchange(0, count, timer.next(), timer.previous())),
                Collective::AllToAll | Collective::AllToAllV => grouped(&|| {
                    (0..ranks).try_for_each(|peer| {
                        exchange((bytes / ranks * peer) as u64, count / ranks, peer, peer)
                    })
                }),
                other => Err(Error::unsupported(format!("NCCL's API has no {other}"))),
            }
        }
    }

    /// Destroys the communicator and frees the buffers. Collective: no rank may have work queued.
    pub fn close(self, team: &Team) -> Result<()> {
        // NCCL waits for the graphs that hold its calls to be destroyed.
        team.host_barrier()?;
        team.platform().settle(team.timeout())?;
        team.host_barrier()?;
        // SAFETY: no work and no graph uses any of them now.
        unsafe {
            self.windows
                .iter()
                .try_for_each(|window| self.nccl.ncclCommWindowDeregister(self.comm, *window))?;
            self.nccl.ncclCommDestroy(self.comm)?;
            // The other ranks have these buffers mapped until they have destroyed their communicators.
            team.host_barrier()?;
            self.buffers.into_iter().try_for_each(|buffer| match self.windows.is_empty() {
                true => self.runtime.free(buffer),
                false => self.nccl.ncclMemFree(buffer),
            })
        }
    }
}
