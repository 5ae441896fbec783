//! A duplicate of a communicator, as a team's transport.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use mpi::traits::Communicator;
use mpi::{Threading, ffi};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use symgpu_hal::{Error, ErrorKind, Platform, Result};
use symgpu_team::{Team, TeamOptions, Transport};

use crate::library::{check, require_this_thread, with_mpi};

/// Makes a team of the ranks of `communicator`, with their numbers there. Collective.
///
/// Any thread level serves ranks on one machine. Across machines it must be [`Threading::Multiple`].
#[track_caller]
pub fn team(platform: &Platform, communicator: &impl Communicator) -> Result<Team> {
    team_with(platform, communicator, &TeamOptions::new())
}

/// As [`team`], with options.
#[track_caller]
pub fn team_with(
    platform: &Platform,
    communicator: &impl Communicator,
    options: &TeamOptions,
) -> Result<Team> {
    let transport = with_mpi(|| Duplicate::of(communicator)).map_err(|error| error.during("Team::join"))?;
    options.join_over(platform, Arc::new(transport))
}

struct Duplicate {
    rank: usize,
    size: usize,
    state: Mutex<State>,
}

struct State {
    /// Boxed, as MPI may write it until the duplication is done.
    communicator: Option<Box<ffi::MPI_Comm>>,
    requests: FxHashMap<u64, ffi::MPI_Request>,
    last_request: u64,
    has_strays: bool,
}

// SAFETY: the handles are only used under the lock, on a thread that MPI's thread level allows.
unsafe impl Send for State {}

const DUPLICATION: u64 = 0;

impl State {
    fn communicator(&self) -> ffi::MPI_Comm {
        // SAFETY: it is a constant of the library.
        self.communicator.as_deref().copied().unwrap_or(unsafe { ffi::RSMPI_COMM_NULL })
    }

    fn is_done(&mut self, number: u64) -> Result<bool> {
        let Some(request) = self.requests.get_mut(&number) else { return Ok(true) };
        let mut done = 0;
        // SAFETY: the request is live until this says that it is done.
        check(unsafe { ffi::MPI_Test(request, &mut done, MaybeUninit::uninit().as_mut_ptr()) })?;
        if done != 0 {
            self.requests.remove(&number);
        }
        Ok(done != 0)
    }
}

impl Duplicate {
    /// It does not wait for the other ranks, so that joining keeps its deadline.
    fn of(original: &impl Communicator) -> Result<Self> {
        require_this_thread()?;
        if original.test_inter() {
            return Err(Error::invalid(
                "a team cannot be made of an intercommunicator; merge its groups first",
            ));
        }
        // SAFETY: MPI is running, and the box stays until the request is done.
        let (communicator, request) = unsafe {
            let (mut communicator, mut request) = (Box::new(ffi::RSMPI_COMM_NULL), ffi::RSMPI_REQUEST_NULL);
            check(ffi::MPI_Comm_idup(original.as_raw(), &mut *communicator, &mut request))?;
            (Some(communicator), request)
        };
        let state = State {
            communicator,
            requests: [(DUPLICATION, request)].into_iter().collect(),
            last_request: DUPLICATION,
            has_strays: false,
        };
        Ok(Self { rank: original.rank() as usize, size: original.size() as usize, state: Mutex::new(state) })
    }

    /// `start` gets the length, the peer, the tag, the communicator and a place for the request.
    fn start(
        &self,
        [bytes, peer, tag]: [usize; 3],
        start: impl FnOnce([c_int; 3], ffi::MPI_Comm, &mut ffi::MPI_Request) -> c_int,
    ) -> Result<u64> {
        let [Ok(bytes), Ok(peer), Ok(tag)] = [bytes, peer, tag].map(c_int::try_from) else {
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                "a message's length or tag is too large for MPI",
            ));
        };
        with_mpi(|| {
            let mut state = self.state.lock();
            // SAFETY: it is a constant of the library.
            let mut request = unsafe { ffi::RSMPI_REQUEST_NULL };
            check(start([bytes, peer, tag], state.communicator(), &mut request))?;
            state.last_request += 1;
            let number = state.last_request;
            state.requests.insert(number, request);
            Ok(number)
        })
    }
}

// SAFETY: MPI is done with a buffer once `MPI_Test` has said so.
unsafe impl Transport for Duplicate {
    fn name(&self) -> &str {
        "MPI"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn is_ready(&self) -> Result<bool> {
        with_mpi(|| {
            let mut state = self.state.lock();
            if !state.is_done(DUPLICATION)? {
                return Ok(false);
            }
            // SAFETY: the duplicate exists now, and is ours.
            check(unsafe { ffi::MPI_Comm_set_errhandler(state.communicator(), ffi::RSMPI_ERRORS_RETURN) })?;
            Ok(true)
        })
    }

    fn require_threads(&self) -> Result<()> {
        match with_mpi(|| Ok(mpi::environment::threading_support()))? {
            Threading::Multiple => Ok(()),
            level => Err(Error::new(
                ErrorKind::InvalidState,
                format!(
                    "MPI's thread level is {level:?}, and a team that spans machines sends from a thread of its own; \
                     start MPI with Threading::Multiple (MPI_THREAD_MULTIPLE)"
                ),
            )),
        }
    }

    unsafe fn send(&self, peer: usize, tag: u32, bytes: NonNull<[u8]>) -> Result<u64> {
        // SAFETY: the caller keeps the range.
        self.start([bytes.len(), peer, tag as usize], |[count, peer, tag], communicator, request| unsafe {
            ffi::MPI_Isend(bytes.as_ptr().cast(), count, ffi::RSMPI_UINT8_T, peer, tag, communicator, request)
        })
    }

    unsafe fn receive(&self, peer: usize, tag: u32, bytes: NonNull<[u8]>) -> Result<u64> {
        // SAFETY: the caller keeps the range.
        self.start([bytes.len(), peer, tag as usize], |[count, peer, tag], communicator, request| unsafe {
            ffi::MPI_Irecv(bytes.as_ptr().cast(), count, ffi::RSMPI_UINT8_T, peer, tag, communicator, request)
        })
    }

    fn is_done(&self, request: u64) -> Result<bool> {
        with_mpi(|| self.state.lock().is_done(request))
    }

    fn expect_strays(&self) {
        self.state.lock().has_strays = true;
    }

    fn probe(&self, tag: u32) -> Result<Option<usize>> {
        with_mpi(|| {
            let (communicator, mut found) = (self.state.lock().communicator(), 0);
            let mut status = MaybeUninit::<ffi::MPI_Status>::zeroed();
            // SAFETY: the communicator is live, and a status is plain numbers.
            unsafe {
                check(ffi::MPI_Iprobe(
                    ffi::RSMPI_ANY_SOURCE,
                    tag as c_int,
                    communicator,
                    &mut found,
                    status.as_mut_ptr(),
                ))?;
                Ok((found != 0).then(|| status.assume_init().MPI_SOURCE as usize))
            }
        })
    }
}

impl Drop for Duplicate {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        let Some(mut communicator) = state.communicator.take() else { return };
        // After a failure, messages may still be under way, and must not meet a communicator that takes its place.
        if state.has_strays || !state.requests.is_empty() {
            Box::leak(communicator);
            return;
        }
        // Where MPI cannot be called, it frees the duplicate when it ends.
        let _ = with_mpi(|| {
            require_this_thread()?;
            // SAFETY: the duplicate is ours, and has no request.
            check(unsafe { ffi::MPI_Comm_free(&mut *communicator) })
        });
    }
}
