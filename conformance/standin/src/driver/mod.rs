//! What the two drivers have in common, down to the numbers of their statuses.

mod capture;
mod descriptor;
mod ipc;
mod memory;
mod modules;
mod multicast;
mod peers;
pub(crate) mod status;
mod streams;
mod table;
mod virtual_memory;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use symgpu_hal::raw::{Backend, DeviceInfo, Ordinal};
use symgpu_mock::{Mock, MockBackend};

pub(crate) use self::capture::Destructor;
pub(crate) use self::ipc::IpcHandle;
pub(crate) use self::multicast::MulticastProperties;
use self::status::*;
pub(crate) use self::status::{Reply, misuse, require};
pub(crate) use self::table::Handle;
pub(crate) use self::virtual_memory::{Access, AllocationProperties};
use crate::control;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Vendor {
    Cuda,
    Hip,
}

static DEVICES: LazyLock<usize> = LazyLock::new(|| setting("DEVICES").unwrap_or(8));
static VERSION: LazyLock<Option<i32>> = LazyLock::new(|| setting("VERSION"));
static STARTED: AtomicBool = AtomicBool::new(false);
static OBJECTS: LazyLock<Objects> = LazyLock::new(Objects::default);

/// A suite may put all of its ranks on any one device.
pub(crate) static MOCK: LazyLock<Arc<MockBackend>> = LazyLock::new(|| {
    let machine = Mock::new().devices(*DEVICES).multiprocessors(4).hardware_queues(256);
    machine.backend().expect("the stand-in has 1 to 1024 devices")
});

thread_local! {
    /// The device of CUDA's current context.
    pub(crate) static CONTEXT: Cell<Option<Ordinal>> = const { Cell::new(None) };
    /// HIP's current device, and its last error.
    pub(crate) static DEVICE: Cell<Ordinal> = const { Cell::new(0) };
    pub(crate) static LAST_ERROR: Cell<i32> = const { Cell::new(0) };
}

pub(crate) fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    std::env::var(format!("SYMGPU_STANDIN_{name}")).ok()?.parse().ok()
}

#[derive(Default)]
struct Objects {
    streams: table::Table<symgpu_hal::raw::RawStream>,
    events: table::Table<streams::Event>,
    modules: table::Table<symgpu_hal::raw::RawModule>,
    functions: table::Table<modules::Function>,
    graphs: table::Table<Arc<capture::Graph>>,
    executables: table::Table<Arc<capture::Graph>>,
    user_objects: table::Table<(Arc<capture::UserObject>, u32)>,
    physical: table::Table<Arc<virtual_memory::Physical>>,
    addresses: Mutex<memory::Addresses>,
    captures: Mutex<capture::Captures>,
}

/// How many objects of each kind are live, where any are.
pub(crate) fn live_objects() -> BTreeMap<&'static str, usize> {
    let (ranges, reservations) = {
        let addresses = OBJECTS.addresses.lock();
        (addresses.ranges.len(), addresses.reservations.len())
    };
    let counts = [
        ("streams", OBJECTS.streams.len()),
        ("events", OBJECTS.events.len()),
        ("modules", OBJECTS.modules.len()),
        ("graphs", OBJECTS.graphs.len() + OBJECTS.executables.len()),
        ("user objects", OBJECTS.user_objects.len()),
        ("allocation handles", OBJECTS.physical.len()),
        ("allocations and mappings", ranges),
        ("reservations", reservations),
        ("SDMA queues", crate::hsa::live_queues()),
    ];
    counts.into_iter().filter(|&(_, count)| count > 0).collect()
}

/// One call into a driver.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub vendor: Vendor,
}

pub(crate) fn enter(vendor: Vendor, name: &'static str, body: impl FnOnce(Call) -> Reply) -> i32 {
    let reply = match control::count(name) {
        Some(status) => Err(Refusal::from(status)),
        None => catch_unwind(AssertUnwindSafe(|| body(Call { vendor })))
            .unwrap_or_else(|_| Err(misuse(UNKNOWN, "the stand-in panicked"))),
    };
    let Err(Refusal { status, misuse }) = reply else { return 0 };
    if let Some(what) = misuse {
        control::note_misuse(name, &what);
    }
    LAST_ERROR.set(status);
    status
}

/// Where a call writes a result.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

impl<T> Out<T> {
    pub unsafe fn set(self, value: T) -> Reply {
        require(!self.0.is_null(), INVALID_VALUE, "the pointer for the result is null")?;
        // SAFETY: the caller's pointer is valid.
        unsafe { self.0.write(value) };
        Ok(())
    }

    /// For a result that the caller may decline.
    pub unsafe fn offer(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the caller's pointer is valid.
            unsafe { self.0.write(value) };
        }
    }
}

/// Writes as much of `text` as fits before a zero.
pub(crate) unsafe fn write_text(buffer: *mut u8, capacity: usize, text: &str) -> Reply {
    require(!buffer.is_null() && capacity > 0, INVALID_VALUE, "the buffer for the text is empty")?;
    let length = text.len().min(capacity - 1);
    // SAFETY: the caller's buffer has this capacity.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr(), length);
        buffer.add(length).write(0);
    }
    Ok(())
}

impl Call {
    pub fn version(self) -> i32 {
        VERSION.unwrap_or(if self.vendor == Vendor::Cuda { 13_000 } else { 60_342_134 })
    }

    pub fn is_hip_before(self, major: i32, minor: i32) -> bool {
        self.vendor == Vendor::Hip && self.version() < major * 10_000_000 + minor * 100_000
    }

    pub fn start(self, flags: u32) -> Reply {
        require(flags == 0, INVALID_VALUE, "the flags must be 0")?;
        STARTED.store(true, SeqCst);
        if self.vendor == Vendor::Hip {
            ipc::serve_importers();
        }
        self.device_count().map(drop)
    }

    pub fn device_count(self) -> Reply<usize> {
        require(self.vendor == Vendor::Hip || STARTED.load(SeqCst), NOT_INITIALIZED, "cuInit has not run")?;
        if *DEVICES == 0 { Err(NO_DEVICE.into()) } else { Ok(*DEVICES) }
    }

    /// The devices that CUDA enumerates. A device's handle is its number in the whole machine.
    pub fn visible_devices(self) -> Reply<Range<usize>> {
        let all = 0..self.device_count()?;
        Ok(setting("VISIBLE").map_or(all, |device| device..device + 1))
    }

    pub fn ordinal(self, device: i32) -> Reply<Ordinal> {
        require((0..self.device_count()? as i32).contains(&device), INVALID_DEVICE, "no such device")?;
        Ok(device as Ordinal)
    }

    pub fn info(self, device: i32) -> Reply<DeviceInfo> {
        Ok(MOCK.device_info(self.ordinal(device)?)?)
    }

    /// The calling thread's device.
    pub fn current(self) -> Reply<Ordinal> {
        match self.vendor {
            Vendor::Cuda => CONTEXT.get().ok_or_else(|| misuse(INVALID_CONTEXT, "no context is current")),
            Vendor::Hip => Ok(DEVICE.get()),
        }
    }

    fn require_current(self, device: Ordinal) -> Reply {
        require(
            self.current()? == device,
            INVALID_CONTEXT,
            "the object belongs to another than the current device",
        )
    }
}
