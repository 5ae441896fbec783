//! Memory of one size on every rank, which all ranks map.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;
use symgpu_hal::extend::{ErrorState, SymmetricHandle, Usage};
use symgpu_hal::internal::{Asleep, EventInternals, StreamInternals};
use symgpu_hal::raw::{Address, Exported, Pattern, Sharing};
use symgpu_hal::{AsView, Buffer, Device, Error, NoGrowth, Result, Stream};

use crate::control::agreement::{Call, IpcHandle};
use crate::control::health::Health;
use crate::control::shared_memory::SharedMemory;
use crate::heap::interconnect::Interconnect;
use crate::heap::mapping::{Attachment, Backing, Mapping, MemoryWait};
use crate::heap::registered::Registration;
use crate::options::NodeTransport;

/// The alignment that every backend gives a mapping.
pub(crate) const PAGE: usize = 4096;

pub(super) fn explain(what: &str, error: &Error) -> Error {
    Error::new(error.kind(), format!("{what}: {}", error.cause())).with_code_of(error)
}

/// What keeps each rank's copy mapped.
pub(super) enum Copies {
    Device(Vec<Arc<Mapping>>),
    Host(Vec<Arc<SharedMemory>>),
    Registered(Registration),
}

impl Copies {
    fn addresses(&self) -> Vec<Address> {
        match self {
            Self::Device(copies) => copies.iter().map(|copy| copy.address).collect(),
            Self::Host(copies) => copies.iter().map(|copy| copy.pinned().address).collect(),
            Self::Registered(_) => Vec::new(),
        }
    }
}

/// Hands this rank's copy to all ranks, and maps theirs. All ranks get the outer error, and only this one the inner.
fn exchange<T: Any + Send + Sync>(
    call: &Call<'_>,
    bytes: usize,
    create: impl FnOnce() -> Result<Arc<T>>,
    export: impl FnOnce(&T) -> Result<Exported>,
    map: impl Fn(IpcHandle<T>) -> Result<Arc<T>>,
) -> Result<Result<Vec<Arc<T>>>> {
    let own = NoGrowth::check(format_args!("{bytes} more bytes of symmetric memory")).and_then(|()| {
        create().map_err(|error| explain(&format!("cannot get {bytes} bytes of symmetric memory"), &error))
    });
    let handles = call.share(own.map(Some), export)?;
    let map = |(peer, handle)| {
        map(handle).map_err(|error| explain(&format!("cannot map the memory of rank {peer}"), &error))
    };
    Ok(handles.into_iter().flatten().enumerate().map(map).collect())
}

/// As [`exchange`], for a team without peer access. Pinned memory serves every device of a process.
fn host_copies(call: &Call<'_>, device: &Device, bytes: usize) -> Result<Result<Vec<Arc<SharedMemory>>>> {
    let (roster, ranks) = (call.roster(), call.roster().members.len());
    let uses = 1 + (0..ranks).filter(|&rank| !roster.shares_process(rank)).count();
    let export = |own: &SharedMemory| {
        Ok(Exported { bytes: Vec::new(), descriptor: Some(own.descriptor()?.try_clone_to_owned()?) })
    };
    let map = |handle| match handle {
        IpcHandle::Local(copy) => Ok(copy),
        IpcHandle::Remote(Exported { descriptor: Some(file), .. }) => {
            SharedMemory::open(device, file, bytes).map(Arc::new)
        }
        IpcHandle::Remote(_) => Err(Error::invalid("the rank sent no descriptor of its memory")),
    };
    exchange(call, bytes, || SharedMemory::create(device, bytes, uses, ranks).map(Arc::new), export, map)
}

/// Every rank's copy, as this rank maps them. Work that uses one must keep this alive.
pub(crate) struct Segment {
    copies: Copies,
    pub device: usize,
    /// Where each copy starts.
    starts: Vec<Address>,
    rank: usize,
    bytes: usize,
    /// The address of the atomic lock or zero, and then `Symmetric::peer_offsets` of the device header.
    table: Buffer<u64>,
    /// Set while the team is asleep.
    pub asleep: Mutex<Option<Asleep>>,
    atomic_lock: Option<Arc<Buffer<u64>>>,
}

/// What it takes to make segments on one rank.
pub(crate) struct SegmentFactory {
    pub service: Arc<Stream>,
    pub health: Arc<Health>,
    /// A multiple of every rank's granularity.
    pub granularity: usize,
    pub interconnect: Interconnect,
    /// `AtomicLock` of the device header, in a team without native atomics.
    pub atomic_lock: Option<Arc<Buffer<u64>>>,
}

impl SegmentFactory {
    /// Makes a segment of at least `bytes`, in steps of `step`, that starts at a multiple of `align`. All ranks
    /// pass the same.
    pub fn segment(
        &self,
        call: &Call<'_>,
        bytes: usize,
        align: usize,
        step: usize,
        wait: MemoryWait,
    ) -> Result<Segment> {
        let device = self.service.device();
        let padding = align.saturating_sub(PAGE);
        let whole = (bytes.max(1) + padding).next_multiple_of(least_common_multiple(self.granularity, step));
        let sharing = if call.roster().is_one_process() { Sharing::Process } else { Sharing::Machine };
        let copies = if self.interconnect.transport == NodeTransport::Host {
            host_copies(call, device, whole)?.map(Copies::Host)
        } else {
            let export = |own: &Mapping| own.backing()?.export();
            let create = || {
                Mapping::new(Backing::create(device, whole, sharing, wait)?, whole, device, Arc::default())
            };
            exchange(call, whole, create, export, |peer| Mapping::of_peer(peer, device, whole))?
                .map(Copies::Device)
        };
        // `seen[a][b]` is where rank a maps the copy of rank b.
        let seen: Vec<Vec<Address>> =
            call.gather(copies.as_ref().map(Copies::addresses).map_err(Error::clone))?;
        let start = |viewer: usize, owner: usize| {
            let own = seen[owner][owner];
            seen[viewer][owner] + (own.next_multiple_of(align as u64) - own)
        };
        self.assemble(call, copies?, whole - padding, start)
    }

    /// The last step of making a segment. `start(a, b)` is where rank a sees the copy of rank b.
    pub(super) fn assemble(
        &self,
        call: &Call<'_>,
        copies: Copies,
        bytes: usize,
        start: impl Fn(usize, usize) -> Address,
    ) -> Result<Segment> {
        let (device, rank, size) = (self.service.device(), self.health.rank, self.health.control.size);
        let starts: Vec<_> = (0..size).map(|owner| start(rank, owner)).collect();
        let row = starts.iter().copied().chain((0..size).map(|viewer| start(viewer, rank)));
        let lock = self.atomic_lock.as_ref().map_or(0, |lock| lock.view().address());
        let row: Vec<_> =
            [lock].into_iter().chain(row.map(|address| address.wrapping_sub(starts[rank]))).collect();
        let table = call.agree(self.upload(&row))?;
        Ok(Segment {
            copies,
            device: device.ordinal(),
            starts,
            rank,
            bytes,
            table,
            asleep: Mutex::default(),
            atomic_lock: self.atomic_lock.clone(),
        })
    }

    /// Gives each rank's copy of a detached segment new memory.
    pub fn attach(&self, call: &Call<'_>, segment: &Segment) -> Result<()> {
        let (device, mappings) = (self.service.device(), segment.detachable_mappings());
        let bytes = mappings[segment.rank].bytes;
        let sharing = if call.roster().is_one_process() { Sharing::Process } else { Sharing::Machine };
        let wait = MemoryWait { timeout: self.health.timeout() / 2, free_in_heap: 0 };
        let create = || Backing::create(device, bytes, sharing, wait);
        let backings =
            exchange(call, bytes, create, Backing::export, |peer| Backing::of_peer(peer, device, bytes))?;
        call.agree(backings.and_then(|backings| {
            mappings.iter().zip(backings).try_for_each(|(mapping, backing)| mapping.attach(backing))
        }))
    }

    pub fn upload(&self, row: &[u64]) -> Result<Buffer<u64>> {
        let mut table = self.service.device().alloc(row.len())?;
        self.service.write(&mut table, row)?;
        self.finish(&self.service).map(|()| table)
    }

    /// Zeroes this rank's part of a segment, which `usage` keeps, and waits for that.
    pub fn zero(&self, usage: &Usage<'_>, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: the range is in the segment.
        self.service.enqueue(usage, |backend, stream| unsafe {
            backend.fill(stream, address, Pattern::U8(0), bytes)
        })?;
        self.finish(&self.service)
    }

    /// Waits for a stream, within the team's deadline and with an eye on its failure.
    pub fn finish(&self, stream: &Stream) -> Result<()> {
        stream.refuse_capture()?;
        let event = stream.record()?;
        stream.platform().wait_for(&"the work on a stream", self.health.timeout(), || match event.poll()? {
            true => Ok(Some(())),
            false => self.health.check().map(|()| None),
        })
    }
}

impl Segment {
    /// The size of this rank's copy.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    fn own_device_memory(&self) -> Option<&Mapping> {
        match &self.copies {
            Copies::Device(copies) => Some(&copies[self.rank]),
            Copies::Host(_) | Copies::Registered(_) => None,
        }
    }

    /// The backend's handle of this rank's copy, unless that is in host memory.
    pub fn backing(&self) -> Option<Arc<Backing>> {
        self.own_device_memory()?.backing().ok()
    }

    /// The mappings that lose their memory while the team is asleep.
    pub(super) fn detachable_mappings(&self) -> &[Arc<Mapping>] {
        match &self.copies {
            Copies::Device(copies) if self.attachment().is_none() => copies,
            _ => &[],
        }
    }

    pub(crate) fn attach(&self, attachment: Attachment) {
        self.own_device_memory().map(|own| own.attachment.get_or_init(|| attachment));
    }

    /// It lives until no rank of this process maps this rank's copy.
    #[inline]
    pub fn attachment(&self) -> Option<&Attachment> {
        self.own_device_memory()?.attachment.get()
    }

    /// Where this rank sees its own copy.
    #[inline]
    pub fn local(&self) -> Address {
        self.starts[self.rank]
    }

    /// Where this rank sees the copy of `rank`.
    #[inline]
    pub fn address_on(&self, rank: usize) -> Address {
        self.starts[rank]
    }

    pub fn has_native_atomics(&self) -> bool {
        self.atomic_lock.is_none()
    }

    #[inline]
    pub fn registration(&self) -> Option<&Registration> {
        if let Copies::Registered(registration) = &self.copies { Some(registration) } else { None }
    }

    /// Where this rank sees `peer`'s copy of a local range, or the size of a registered copy that lacks the range.
    #[inline]
    pub fn peer_address(&self, local: Address, bytes: u64, peer: usize) -> Result<Address, usize> {
        let offset = local.wrapping_sub(self.local());
        match self.registration().map(|registration| registration.sizes[peer]) {
            Some(size) if offset + bytes > size as u64 => Err(size),
            _ => Ok(offset.wrapping_add(self.address_on(peer))),
        }
    }

    /// What a kernel needs to find the other copies of `local`.
    #[inline]
    pub fn handle(&self, local: Address) -> SymmetricHandle {
        SymmetricHandle { local, peer_offsets: self.table.view().address() + 8 }
    }
}

pub(crate) fn least_common_multiple(a: usize, b: usize) -> usize {
    let (mut divisor, mut rest) = (a, b);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    a / divisor * b.max(1)
}
