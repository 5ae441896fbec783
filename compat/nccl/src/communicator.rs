//! What an `ncclComm_t` stands for.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use symgpu::{
    Communicator, DataType, Device, Error, Platform, PreMulSum, Result, SymmetricBuffer, Team, TeamId,
};

use crate::abi::{self, Handle};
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
}

/// A communicator whose ranks have met.
pub struct Joined {
    pub collectives: Communicator,
    /// The same on all its ranks, and on no other communicator.
    pub id: TeamId,
    /// How often it has been shrunk to each set of ranks.
    pub shrinks: Mutex<BTreeMap<Vec<usize>, u64>>,
    pub windows: RwLock<Vec<Window>>,
    /// Its premultiplied sums, by their `ncclRedOp_t`.
    pub factors: Mutex<BTreeMap<i32, Arc<Factor>>>,
}

/// This rank's factor in a premultiplied sum.
pub struct Factor {
    pub data_type: DataType,
    pub residence: Residence,
}

pub enum Residence {
    Host(Vec<u8>),
    /// The address of an element that the program keeps for as long as calls use it.
    Device(Device, u64),
}

impl Factor {
    pub fn sum(&self) -> Result<PreMulSum<'_, u8>> {
        Ok(match &self.residence {
            Residence::Host(bytes) => PreMulSum::new_as(self.data_type, bytes),
            Residence::Device(device, address) => {
                // SAFETY: the program keeps the element.
                let element = unsafe { device.raw_view(*address, self.data_type.size()) }?;
                PreMulSum::on_device_as(self.data_type, element.into_view())
            }
        })
    }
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
        // SAFETY: NCCL's callers keep their buffers, and the drop below keeps the communicator for running graphs.
        unsafe { collectives.outlive_graphs() };
        team.set_timeout(team.agree(abi::timeout())?);
        let (shrinks, windows, factors) = Default::default();
        Ok(Self { collectives, id, shrinks, windows, factors })
    }

    pub fn team(&self) -> &Team {
        self.collectives.team()
    }
}

impl Drop for Joined {
    /// A graph may still use the memory, and only waiting for the whole device shows that none does. After a failure
    /// another communicator's work may be stuck there, so the wait is left to a later drop.
    fn drop(&mut self) {
        static RETIRED: Mutex<Vec<(Communicator, Vec<Window>)>> = Mutex::new(Vec::new());
        let (device, is_in_graphs) = (self.team().device().clone(), self.collectives.is_in_graphs());
        if is_in_graphs {
            RETIRED.lock().push((self.collectives.clone(), std::mem::take(self.windows.get_mut())));
        }
        let is_stuck = || COMMUNICATORS.read().values().any(|comm| comm.device == device && comm.may_wait());
        if RETIRED.lock().is_empty() || !(is_in_graphs && self.team().check().is_ok()) && is_stuck() {
            return;
        }
        let here =
            Vec::from_iter(RETIRED.lock().extract_if(.., |(calls, _)| *calls.team().device() == device));
        if here.first().is_some_and(|(calls, _)| calls.await_graphs().is_err()) {
            RETIRED.lock().extend(here);
        }
    }
}

impl Comm {
    pub fn new(device: Device, blocking: bool) -> Arc<Self> {
        let (joined, setups, late_error) = Default::default();
        let comm = Arc::new(Self { handle: new_handle(), device, blocking, joined, setups, late_error });
        COMMUNICATORS.write().insert(comm.handle, comm.clone());
        comm
    }

    pub fn find(handle: Handle) -> Result<Arc<Self>> {
        COMMUNICATORS.read().get(&handle).cloned().ok_or_else(|| unknown(handle))
    }

    pub fn remove(handle: Handle) -> Result<Arc<Self>> {
        COMMUNICATORS.write().remove(&handle).ok_or_else(|| unknown(handle))
    }

    /// Whether work of it may be waiting for a peer.
    pub fn may_wait(&self) -> bool {
        let is_busy = |Joined { collectives, .. }: &Joined| {
            collectives.team().check().is_ok() && (collectives.is_in_graphs() || !collectives.is_idle())
        };
        self.setups.load(Ordering::Acquire) > 0 || self.joined().is_ok_and(is_busy)
    }

    pub fn joined(&self) -> Result<&Joined> {
        let not_yet = || {
            misuse("the communicator is not ready; end the group, and poll ncclCommGetAsyncError until it is")
        };
        self.joined.get().ok_or_else(not_yet)?.as_ref().map_err(Error::clone)
    }
}

fn unknown(handle: Handle) -> Error {
    Error::invalid(format!("{handle:#x} is no communicator: it is null, destroyed, or from another library"))
}
