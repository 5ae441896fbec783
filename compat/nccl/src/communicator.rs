//! What an `ncclComm_t` stands for.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use symgpu::{Communicator, Device, Error, Platform, Result, Stream, SymmetricBuffer, Team, TeamId};

use crate::abi::{self, Handle, NativeStream};
use crate::status::misuse;

static COMMUNICATORS: RwLock<BTreeMap<Handle, Arc<Comm>>> = RwLock::new(BTreeMap::new());

pub fn platform() -> Result<&'static Platform> {
    static PLATFORM: OnceLock<Result<Platform>> = OnceLock::new();
    PLATFORM.get_or_init(symgpu::platform).as_ref().map_err(Error::clone)
}

/// A number that no handle has had. It looks like an aligned pointer, and is none.
pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x5359_0000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

/// One rank's communicator, from the call that starts to make it.
pub struct Comm {
    pub handle: Handle,
    pub device: Device,
    pub blocking: bool,
    pub joined: OnceLock<Result<Joined>>,
    /// How many set-up calls that involve it are under way.
    pub setups: AtomicUsize,
    /// The failure of a call that had already returned.
    pub late_error: OnceLock<Error>,
    /// Whether some graph holds one of its calls.
    pub was_captured: AtomicBool,
}

/// A communicator whose ranks have met.
pub struct Joined {
    pub collectives: Communicator,
    /// The same on all its ranks, and on no other communicator.
    pub id: TeamId,
    /// How often it has been shrunk to each set of ranks.
    pub shrinks: Mutex<BTreeMap<Vec<usize>, u64>>,
    pub windows: RwLock<Vec<Window>>,
}

pub struct Window {
    pub handle: Handle,
    pub address: u64,
    /// `None` where the memory cannot be shared, so that calls treat it as any other.
    pub registered: Option<SymmetricBuffer<u8>>,
}

impl Joined {
    /// Collective.
    pub fn new(team: &Team) -> Result<Self> {
        let id = TeamId::from_bytes(team.all_gather(team.agree(TeamId::new())?.to_bytes())?[0]);
        let collectives = Communicator::new(team)?;
        team.set_timeout(team.agree(abi::timeout())?);
        Ok(Self { collectives, id, shrinks: Mutex::default(), windows: RwLock::default() })
    }

    pub fn team(&self) -> &Team {
        self.collectives.team()
    }
}

impl Comm {
    pub fn new(device: Device, blocking: bool) -> Arc<Self> {
        let (joined, setups, late_error, was_captured) = Default::default();
        let comm = Arc::new(Self {
            handle: new_handle(),
            device,
            blocking,
            joined,
            setups,
            late_error,
            was_captured,
        });
        COMMUNICATORS.write().insert(comm.handle, comm.clone());
        comm
    }

    pub fn find(handle: Handle) -> Result<Arc<Self>> {
        COMMUNICATORS.read().get(&handle).cloned().ok_or_else(|| unknown(handle))
    }

    pub fn remove(handle: Handle) -> Result<Arc<Self>> {
        COMMUNICATORS.write().remove(&handle).ok_or_else(|| unknown(handle))
    }

    pub fn joined(&self) -> Result<&Joined> {
        let not_yet = || {
            misuse("the communicator is not ready; end the group, and poll ncclCommGetAsyncError until it is")
        };
        self.joined.get().ok_or_else(not_yet)?.as_ref().map_err(Error::clone)
    }

    /// Lets `body` queue work on the caller's stream.
    ///
    /// # Safety
    ///
    /// On this thread, `stream` is a live stream of the communicator's device. `body` keeps no clone of it.
    pub unsafe fn on_stream(
        &self,
        stream: NativeStream,
        body: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.device.with_native_stream(stream, |stream| {
                if !self.was_captured.load(Ordering::Relaxed) && stream.is_capturing() {
                    self.was_captured.store(true, Ordering::Relaxed);
                }
                body(stream)
            })
        }
    }
}

fn unknown(handle: Handle) -> Error {
    Error::invalid(format!("{handle:#x} is no communicator: it is null, destroyed, or from another library"))
}
