//! The vendors' network engines, which have one C interface.

use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use crate::{Library, written};
use symgpu_hal::raw::{Host, Ordinal, RawMessage, RawNetwork, RawStream, Role, SystemHost, Wait};
use symgpu_hal::{Error, ErrorKind, Result};

/// The first version that can join without blocking, as the engines count.
const OLDEST_VERSION: i32 = 21_400;
const CONFIG_MAGIC: u32 = 0xcafe_beef;
const BYTES: u32 = 1;
const REMOTE_ERROR: i32 = 6;
const IN_PROGRESS: i32 = 7;
/// An abort ends the queued work at once, but returns only when every graph that uses the network is gone.
const ABORT_PATIENCE: Duration = Duration::from_secs(1);

type Communicator = usize;
type Transfer = unsafe extern "C" fn(u64, usize, u32, i32, Communicator, u64) -> i32;

#[repr(C)]
#[derive(Clone, Copy)]
struct Id([u8; 128]);

/// The configuration as the oldest version has it. Newer ones keep their defaults for what lies past `size`.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: i32,
    blocking: i32,
}

/// A backend whose engine is a [`NetworkLibrary`]. [`impl_network`](crate::impl_network) does the rest.
pub trait NetworkBackend {
    /// The engine, or why it cannot be loaded.
    fn network_library(&self) -> Result<&NetworkLibrary>;

    /// Makes `device` current on this thread until the result is dropped.
    fn make_current(&self, device: Ordinal) -> Result<impl Sized>;
}

/// Implements `raw::Network` for a [`NetworkBackend`]. Rust allows no blanket implementation of another crate's trait.
#[macro_export]
macro_rules! impl_network {
    ($backend:ty) => {
        const _: () = {
            use symgpu_hal::Result;
            use symgpu_hal::raw::{Network, Ordinal, RawMessage, RawNetwork, RawStream};

            impl Network for $backend {
                fn network_engine(&self) -> Result<String> {
                    Ok(self.network_library()?.name().to_owned())
                }

                fn network_id(&self) -> Result<Vec<u8>> {
                    self.network_library()?.id()
                }

                fn open_network(
                    &self,
                    device: Ordinal,
                    id: &[u8],
                    rank: usize,
                    size: usize,
                ) -> Result<RawNetwork> {
                    let _current = self.make_current(device)?;
                    self.network_library()?.open(device, id, rank, size)
                }

                unsafe fn poll_network(&self, network: RawNetwork) -> Result<bool> {
                    let _current = self.make_current(network.device)?;
                    self.network_library()?.poll(network)
                }

                unsafe fn exchange(
                    &self,
                    network: RawNetwork,
                    stream: RawStream,
                    sends: &[RawMessage],
                    receives: &[RawMessage],
                ) -> Result<()> {
                    let _current = self.make_current(network.device)?;
                    // SAFETY: the caller's promise.
                    unsafe { self.network_library()?.exchange(network, stream, sends, receives) }
                }

                unsafe fn abort_network(&self, network: RawNetwork) -> Result<()> {
                    let _current = self.make_current(network.device)?;
                    self.network_library()?.abort(network)
                }

                unsafe fn close_network(&self, network: RawNetwork) -> Result<()> {
                    let _current = self.make_current(network.device)?;
                    self.network_library()?.close(network)
                }
            }
        };
    };
}

/// A loaded engine, for a [`NetworkBackend`].
#[derive(Debug)]
pub struct NetworkLibrary {
    name: String,
    get_id: unsafe extern "C" fn(*mut Id) -> i32,
    join: unsafe extern "C" fn(*mut Communicator, i32, Id, i32, *const Config) -> i32,
    get_state: unsafe extern "C" fn(Communicator, *mut i32) -> i32,
    abort: unsafe extern "C" fn(Communicator) -> i32,
    start_group: unsafe extern "C" fn() -> i32,
    end_group: unsafe extern "C" fn() -> i32,
    send: Transfer,
    receive: Transfer,
    describe: unsafe extern "C" fn(i32) -> *const c_char,
    last_error: unsafe extern "C" fn(Communicator) -> *const c_char,
    /// An abort frees the communicator, so it takes it out while no other call has it.
    networks: Mutex<FxHashMap<u64, Arc<RwLock<Option<Communicator>>>>>,
    opened: AtomicU64,
}

impl NetworkLibrary {
    /// Finds the functions of the engine `name`, whose own names start with `prefix`.
    ///
    /// # Safety
    ///
    /// `library` is such an engine.
    pub unsafe fn new(library: &Library, name: &str, prefix: &str) -> Result<Self> {
        let symbol = |function: &str| format!("{prefix}{function}");
        let mut version = 0;
        // SAFETY: the caller vouches for the library.
        unsafe {
            library.function::<unsafe extern "C" fn(*mut i32) -> i32>(&symbol("GetVersion"))?(&mut version);
            if version < OLDEST_VERSION {
                let cause = format!("{} is too old; install {name} 2.14 or newer", library.path());
                return Err(Error::new(ErrorKind::Unavailable, cause));
            }
            Ok(Self {
                name: format!("{name} {}.{}.{}", version / 10_000, version / 100 % 100, version % 100),
                get_id: library.function(&symbol("GetUniqueId"))?,
                join: library.function(&symbol("CommInitRankConfig"))?,
                get_state: library.function(&symbol("CommGetAsyncError"))?,
                abort: library.function(&symbol("CommAbort"))?,
                start_group: library.function(&symbol("GroupStart"))?,
                end_group: library.function(&symbol("GroupEnd"))?,
                send: library.function(&symbol("Send"))?,
                receive: library.function(&symbol("Recv"))?,
                describe: library.function(&symbol("GetErrorString"))?,
                last_error: library.function(&symbol("GetLastError"))?,
                networks: Mutex::default(),
                opened: AtomicU64::new(0),
            })
        }
    }

    /// The library's name and version.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `ncclGetUniqueId`.
    pub fn id(&self) -> Result<Vec<u8>> {
        let mut id = Id([0; _]);
        // SAFETY: the call only writes its result.
        self.check("make an id", unsafe { (self.get_id)(&mut id) }).map(|()| id.0.to_vec())
    }

    /// `ncclCommInitRankConfig`, without blocking.
    pub fn open(&self, device: Ordinal, id: &[u8], rank: usize, size: usize) -> Result<RawNetwork> {
        let id = id.try_into().map(Id).map_err(|_| {
            Error::invalid(format!("the id was not made by {}; give every rank the same engine", self.name))
        })?;
        let size_used = std::mem::offset_of!(Config, blocking) + size_of::<i32>();
        let config = Config { size: size_used, magic: CONFIG_MAGIC, version: OLDEST_VERSION, blocking: 0 };
        // SAFETY: the engine reads the id and the configuration before it returns.
        let communicator = written(|made| unsafe {
            self.check("join a network", (self.join)(made, size as i32, id, rank as i32, &config))
        })?;
        let id = self.opened.fetch_add(1, Ordering::Relaxed);
        self.networks.lock().insert(id, Arc::new(RwLock::new(Some(communicator))));
        Ok(RawNetwork { device, id })
    }

    /// `ncclCommGetAsyncError`: whether the last call is done.
    pub fn poll(&self, network: RawNetwork) -> Result<bool> {
        self.with(network, |communicator| {
            // SAFETY: the communicator is live.
            let state =
                written(|state| self.check("report", unsafe { (self.get_state)(communicator, state) }))?;
            self.check("reach a peer", state).map(|()| state != IN_PROGRESS)
        })
    }

    /// Queues a group of `ncclSend` and `ncclRecv`.
    ///
    /// # Safety
    ///
    /// As for [`exchange`](symgpu_hal::raw::Network::exchange).
    pub unsafe fn exchange(
        &self,
        network: RawNetwork,
        stream: RawStream,
        sends: &[RawMessage],
        receives: &[RawMessage],
    ) -> Result<()> {
        // SAFETY: the caller's promise. A group that was started is always ended.
        self.with(network, |communicator| unsafe {
            let queue = |transfer: Transfer, messages: &[RawMessage]| {
                messages.iter().try_for_each(|&RawMessage { peer, address, bytes }| {
                    self.check(
                        "queue a message",
                        transfer(address, bytes, BYTES, peer as i32, communicator, stream.id),
                    )
                })
            };
            self.check("queue messages", (self.start_group)())?;
            let queued = queue(self.send, sends).and_then(|()| queue(self.receive, receives));
            queued.and(self.check("queue messages", (self.end_group)()))
        })
    }

    /// `ncclCommAbort`, on another thread, as it can block.
    pub fn abort(&self, network: RawNetwork) -> Result<()> {
        let Some(communicator) = self.slot(network)?.write().take() else { return Ok(()) };
        let (abort, is_done) = (self.abort, Arc::new(AtomicBool::new(false)));
        let done = is_done.clone();
        let body = Box::new(move || {
            // SAFETY: the communicator is live, and no other call can reach it any more.
            unsafe { abort(communicator) };
            done.store(true, Ordering::Release);
        });
        if SystemHost.spawn(Role::Service("network abort"), body.clone()).is_err() {
            body();
        }
        let wait = Wait::needed(&"the network to abort", SystemHost.now() + ABORT_PATIENCE);
        SystemHost.wait(wait, &mut || is_done.load(Ordering::Acquire));
        Ok(())
    }

    /// Gives the communicator up, also through `ncclCommAbort`.
    pub fn close(&self, network: RawNetwork) -> Result<()> {
        let slot = self.networks.lock().remove(&network.id);
        let Some(communicator) = slot.and_then(|slot| slot.write().take()) else { return Ok(()) };
        // SAFETY: as in `abort`. An orderly end would wait for the peers.
        self.check("leave a network", unsafe { (self.abort)(communicator) })
    }

    fn slot(&self, network: RawNetwork) -> Result<Arc<RwLock<Option<Communicator>>>> {
        self.networks
            .lock()
            .get(&network.id)
            .cloned()
            .ok_or_else(|| Error::invalid("the network is not open"))
    }

    fn with<R>(&self, network: RawNetwork, call: impl FnOnce(Communicator) -> Result<R>) -> Result<R> {
        let slot = self.slot(network)?;
        let communicator = slot.read();
        call(
            communicator
                .ok_or_else(|| Error::new(ErrorKind::Aborted, "the network was aborted; form a new team"))?,
        )
    }

    fn check(&self, attempt: &str, status: i32) -> Result<()> {
        if matches!(status, 0 | IN_PROGRESS) {
            return Ok(());
        }
        // SAFETY: both return a string of the engine's own, and the second ignores its argument.
        let texts = unsafe {
            [(self.describe)(status), (self.last_error)(0)]
                .map(|text| if text.is_null() { c"" } else { CStr::from_ptr(text) }.to_string_lossy())
        };
        let kind = if status == REMOTE_ERROR { ErrorKind::PeerLost } else { ErrorKind::Driver };
        let cause = format!("{} could not {attempt}: {}", self.name, texts.join(". ").trim_end());
        Err(Error::new(kind, cause).with_vendor_code(status))
    }
}
