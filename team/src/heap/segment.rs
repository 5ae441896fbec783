//! Memory of one size on every rank, which all ranks map.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use symgpu_hal::extend::{ErrorState, SymmetricHandle, Usage};
use symgpu_hal::internal::{ErrorInternals, EventInternals, PlatformInternals, Reach, StreamInternals};
use symgpu_hal::raw::{Address, Pattern, RawSegment, Sharing};
use symgpu_hal::{AsView, Buffer, Device, Error, ErrorKind, NoGrowth, Platform, Result, Stream};

use crate::control::agreement::{Call, IpcHandle};
use crate::control::health::Health;

/// The alignment that every backend gives a mapping.
pub(crate) const PAGE: usize = 4096;

/// What an [`Arena`](super::collective::Arena) adds to a segment.
pub(crate) struct Attachment {
    /// The hardware multicast address of the segment's start.
    pub multicast: Address,
    pub _binding: Box<dyn Any + Send + Sync>,
}

/// The backend's handle of a segment. Frees run in no fixed order, so one that needs the handle keeps this.
pub(crate) struct Backing {
    platform: Platform,
    pub raw: RawSegment,
}

/// A segment that was created or imported.
struct Physical {
    backing: Arc<Backing>,
    bytes: usize,
    attachment: OnceLock<Attachment>,
}

impl Physical {
    fn new(platform: &Platform, raw: RawSegment, bytes: usize) -> Arc<Self> {
        let backing = Arc::new(Backing { platform: platform.clone(), raw });
        Arc::new(Self { backing, bytes, attachment: OnceLock::new() })
    }
}

struct Mapping {
    physical: Arc<Physical>,
    device: usize,
    address: Address,
}

impl Mapping {
    fn new(physical: Arc<Physical>, device: &Device) -> Result<Arc<Self>> {
        let device = device.ordinal();
        // SAFETY: `physical` keeps the segment, and has its size.
        let address = unsafe {
            physical.backing.platform.backend().map_segment(physical.backing.raw, physical.bytes, device)
        }?;
        Ok(Arc::new(Self { physical, device, address }))
    }

    fn create(device: &Device, bytes: usize, sharing: Sharing) -> Result<Arc<Self>> {
        NoGrowth::check(format_args!("{bytes} more bytes of symmetric memory"))?;
        let platform = device.platform();
        let create = || platform.backend().create_segment(device.ordinal(), bytes, sharing);
        let raw = create().or_else(|error| match error.kind() {
            // What is cached, or dropped and not yet freed, may make the difference.
            ErrorKind::OutOfMemory => {
                device.trim();
                create()
            }
            _ => Err(error),
        });
        let raw =
            raw.map_err(|error| explain(&format!("cannot get {bytes} bytes of symmetric memory"), &error))?;
        Self::new(Physical::new(platform, raw, bytes), device)
    }

    fn of_peer(handle: IpcHandle<Self>, device: &Device, bytes: usize) -> Result<Arc<Self>> {
        match handle {
            IpcHandle::Local(mapping) if mapping.device == device.ordinal() => Ok(mapping),
            IpcHandle::Local(mapping) => Self::new(mapping.physical.clone(), device),
            IpcHandle::Remote(exported) => {
                let platform = device.platform();
                // SAFETY: the ranks have agreed on the backend and on the size.
                let raw = unsafe { platform.backend().import_segment(device.ordinal(), bytes, &exported) }?;
                Self::new(Physical::new(platform, raw, bytes), device)
            }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (physical, device, address) = (self.physical.clone(), self.device, self.address);
        self.physical.backing.platform.free(Reach::Everywhere, move |backend| {
            // SAFETY: work that uses a mapping keeps its `Segment`.
            unsafe { backend.unmap_segment(physical.backing.raw, physical.bytes, device, address) }
        });
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: each mapping and binding kept this until it was undone.
        self.platform.free(Reach::Everywhere, move |backend| unsafe { backend.release_segment(raw) });
    }
}

fn explain(what: &str, error: &Error) -> Error {
    Error::new(error.kind(), format!("{what}: {}", error.cause())).with_code_of(error)
}

/// Every rank's copy, as this rank maps them. Work that uses one must keep this alive.
pub(crate) struct Segment {
    mappings: Vec<Arc<Mapping>>,
    /// Where each copy starts.
    starts: Vec<Address>,
    rank: usize,
    bytes: usize,
    table: Buffer<u64>,
}

/// What it takes to make segments on one rank.
pub(crate) struct SegmentFactory {
    pub service: Arc<Stream>,
    pub health: Arc<Health>,
    /// A multiple of every rank's granularity.
    pub granularity: usize,
}

impl SegmentFactory {
    /// Makes a segment of at least `bytes`, in steps of `step`, that starts at a multiple of `align`. All ranks
    /// pass the same.
    pub fn segment(&self, call: &Call<'_>, bytes: usize, align: usize, step: usize) -> Result<Segment> {
        let (device, rank) = (self.service.device(), self.health.rank);
        let padding = align.saturating_sub(PAGE);
        let whole = (bytes.max(1) + padding).next_multiple_of(least_common_multiple(self.granularity, step));
        let sharing = if call.roster().is_one_process() { Sharing::Process } else { Sharing::Machine };
        // SAFETY: the mapping keeps its segment.
        let export =
            |own: &Mapping| unsafe { device.platform().backend().export_segment(own.physical.backing.raw) };
        let handles = call.share(Mapping::create(device, whole, sharing).map(Some), export)?;

        let map = |(peer, handle)| {
            Mapping::of_peer(handle, device, whole)
                .map_err(|error| explain(&format!("cannot map the memory of rank {peer}"), &error))
        };
        let mappings: Result<Vec<_>> = handles.into_iter().flatten().enumerate().map(map).collect();
        let addresses =
            |mappings: &Vec<Arc<Mapping>>| mappings.iter().map(|mapping| mapping.address).collect();
        // `seen[a][b]` is where rank a maps the copy of rank b.
        let seen: Vec<Vec<Address>> = call.gather(mappings.as_ref().map(addresses).map_err(Error::clone))?;
        let start = |viewer: usize, owner: usize| {
            let own = seen[owner][owner];
            seen[viewer][owner] + (own.next_multiple_of(align as u64) - own)
        };
        let starts: Vec<_> = (0..seen.len()).map(|owner| start(rank, owner)).collect();
        let row = starts.iter().copied().chain((0..seen.len()).map(|viewer| start(viewer, rank)));
        let row: Vec<_> = row.map(|address| address.wrapping_sub(starts[rank])).collect();
        let table = call.agree(self.upload(&row))?;
        Ok(Segment { mappings: mappings?, starts, rank, bytes: whole - padding, table })
    }

    fn upload(&self, row: &[u64]) -> Result<Buffer<u64>> {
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
    /// The size of each copy.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The backend's handle of this rank's copy.
    pub fn backing(&self) -> &Arc<Backing> {
        &self.mappings[self.rank].physical.backing
    }

    pub(crate) fn attach(&self, attachment: Attachment) {
        self.mappings[self.rank].physical.attachment.get_or_init(|| attachment);
    }

    /// It lives until no rank of this process maps this rank's copy.
    #[inline]
    pub fn attachment(&self) -> Option<&Attachment> {
        self.mappings[self.rank].physical.attachment.get()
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

    /// What a kernel needs to find the other copies of `local`.
    #[inline]
    pub fn handle(&self, local: Address) -> SymmetricHandle {
        SymmetricHandle { local, peer_offsets: self.table.view().address() }
    }
}

pub(crate) fn least_common_multiple(a: usize, b: usize) -> usize {
    let (mut divisor, mut rest) = (a, b);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    a / divisor * b.max(1)
}
