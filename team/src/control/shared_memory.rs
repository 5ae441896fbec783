//! Host memory that the processes of a team map and pin: an anonymous file, which has no name to leave behind.
//!
//! Unpinning waits for running kernels, so it is deferred while a kernel waits for a peer, which in a server is always.
//! Until then a dropped region stays in a list, and later teams take it from there instead of pinning more.
//!
//! CUDA's own shareable host memory needs no unpinning, but GPUs without peer access can fail to import it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use symgpu_hal::internal::PlatformInternals;
use symgpu_hal::raw::{RawPinned, Release};
use symgpu_hal::{Device, Error, ErrorKind, Platform, Result};

use crate::errors::system;
use crate::os::{Process, syscall};

/// A whole page, on machines with pages of 64 KiB too.
const PAGE: usize = 64 << 10;

/// One use of a region. Its contents start unspecified.
pub(crate) struct SharedMemory {
    platform: Platform,
    region: Arc<Region>,
    process: Process,
}

/// A file as this process maps it. Its last page is not pinned, and counts the uses that have not ended.
struct Region {
    pages: Pages,
    pinned: RawPinned,
    device: usize,
    /// The file system and the inode.
    identity: (u64, u64),
    /// Only the process that created the file starts new uses of it.
    is_own: bool,
    /// The file, if this process created it for others to open.
    file: Option<OwnedFd>,
    state: Mutex<State>,
}

struct State {
    stage: Stage,
    is_unpin_queued: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    InUse,
    Idle,
    Unpinned,
}

/// The regions of a device. An idle one is kept only by its queued unpin.
#[derive(Default)]
struct Regions(Mutex<Vec<Weak<Region>>>);

struct Pages {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: the hosts use the pages only through atomics.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own mapping, which is no longer pinned.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}

impl Region {
    fn map(device: &Device, file: BorrowedFd<'_>) -> Result<Self> {
        let failed = |errno| system("map the team's shared memory", errno);
        let (identity, bytes) = inspect(file)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free range.
        let start = syscall(|| unsafe { mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0) });
        let start = start.and_then(|start| NonNull::new(start.cast()).ok_or(Errno::NOMEM)).map_err(failed)?;
        let pages = Pages { start, bytes };
        // SAFETY: the region keeps the pages mapped, and its queued unpin keeps the region.
        let pinned = unsafe { device.platform().backend().pin(device.ordinal(), start, bytes - PAGE) }?;
        let state = Mutex::new(State { stage: Stage::InUse, is_unpin_queued: false });
        Ok(Self { pages, pinned, device: device.ordinal(), identity, is_own: false, file: None, state })
    }

    fn capacity(&self) -> usize {
        self.pages.bytes - PAGE
    }

    fn uses(&self) -> &AtomicU64 {
        // SAFETY: the last page is mapped and aligned, and all hosts use it atomically.
        unsafe { self.pages.start.add(self.capacity()).cast().as_ref() }
    }

    /// Moves on to `next` if the region is idle.
    fn leave_idle(&self, next: Stage) -> bool {
        let mut state = self.state.lock();
        state.is_unpin_queued &= next != Stage::Unpinned;
        let was_idle = state.stage == Stage::Idle;
        if was_idle {
            state.stage = next;
        }
        was_idle
    }
}

/// A file's identity and size.
fn inspect(file: BorrowedFd<'_>) -> Result<((u64, u64), usize)> {
    let status =
        syscall(|| fstat(file)).map_err(|errno| system("inspect the team's shared memory", errno))?;
    match status.st_size as usize {
        bytes if bytes > PAGE => Ok(((status.st_dev, status.st_ino), bytes)),
        _ => Err(Error::invalid("a rank sent another file than the team's shared memory")),
    }
}

impl SharedMemory {
    /// At least `bytes`, of which there will be `uses` in all: this one, and each [`open`](Self::open).
    ///
    /// `copies` such regions are being created on the machine at this moment.
    pub fn create(device: &Device, bytes: usize, uses: usize, copies: usize) -> Result<Self> {
        let bytes = bytes.next_multiple_of(PAGE);
        let fits = |region: &Region| {
            region.is_own
                && (uses == 1 || region.file.is_some())
                && (bytes..=2 * bytes).contains(&region.capacity())
                && region.uses().load(Ordering::Acquire) == 0
        };
        let memory = Self::reuse_or(device, fits, || {
            require_host_memory(bytes, copies)?;
            let failed = |errno| system("create the team's shared memory", errno);
            let file = syscall(|| memfd_create("symgpu-team", MemfdFlags::CLOEXEC)).map_err(failed)?;
            syscall(|| ftruncate(&file, (bytes + PAGE) as u64)).map_err(failed)?;
            let region = Region::map(device, file.as_fd())?;
            Ok(Region { is_own: true, file: (uses > 1).then_some(file), ..region })
        })?;
        memory.region.uses().store(uses as u64, Ordering::Release);
        Ok(memory)
    }

    /// The memory behind another process's [`descriptor`](Self::descriptor), which holds at least `bytes`.
    pub fn open(device: &Device, file: impl AsFd, bytes: usize) -> Result<Self> {
        let (identity, size) = inspect(file.as_fd())?;
        if size - PAGE < bytes {
            return Err(Error::invalid(format!("a rank sent shared memory of fewer than {bytes} bytes")));
        }
        Self::reuse_or(device, |region| region.identity == identity, || Region::map(device, file.as_fd()))
    }

    fn reuse_or(
        device: &Device,
        fits: impl Fn(&Region) -> bool,
        map: impl FnOnce() -> Result<Region>,
    ) -> Result<Self> {
        let regions = device.extension::<Regions>();
        let known: Vec<_> = regions.0.lock().iter().filter_map(Weak::upgrade).collect();
        let region = match known.into_iter().find(|region| fits(region) && region.leave_idle(Stage::InUse)) {
            Some(region) => region,
            None => {
                let (region, mut regions) = (Arc::new(map()?), regions.0.lock());
                regions.retain(|region| region.strong_count() > 0);
                regions.push(Arc::downgrade(&region));
                region
            }
        };
        Ok(Self { platform: device.platform().clone(), region, process: Process::current() })
    }

    /// What another process opens. Only the creator has it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let file = self.region.file.as_ref().map(AsFd::as_fd);
        file.ok_or_else(|| Error::invalid("the memory was not created for other processes"))
    }

    /// Where the host and all devices of this process see it.
    #[inline]
    pub fn pinned(&self) -> RawPinned {
        self.region.pinned
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // A forked child has no driver, and its parent still uses the memory.
        if self.process.is_parent() {
            return;
        }
        let region = self.region.clone();
        let was_queued = {
            let mut state = region.state.lock();
            state.stage = Stage::Idle;
            std::mem::replace(&mut state.is_unpin_queued, true)
        };
        region.uses().fetch_sub(1, Ordering::AcqRel);
        if !was_queued {
            self.platform.release(Release::PinnedMemory, region.device, move |backend| {
                match region.leave_idle(Stage::Unpinned) {
                    // SAFETY: all work on the memory keeps its `SharedMemory`, and no new one can be made now.
                    true => unsafe { backend.unpin(region.device, region.pinned) },
                    false => Ok(()),
                }
            });
        }
    }
}

/// Pinning touches every page, and the kernel answers too many of those by killing a process.
fn require_host_memory(bytes: usize, copies: usize) -> Result<()> {
    // Too little to be worth reading three files for.
    if bytes <= 4 << 20 {
        return Ok(());
    }
    let field = |path: &str, name: &str| {
        let text = std::fs::read_to_string(path).ok()?;
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    let machine = field("/proc/meminfo", "MemAvailable:").map(|kibibytes| kibibytes << 10);
    // The page cache counts against a container's limit too, but it gives way.
    let held = ["anon ", "shmem "].iter().filter_map(|name| field("/sys/fs/cgroup/memory.stat", name)).sum();
    let container = field("/sys/fs/cgroup/memory.max", "").map(|limit| limit.saturating_sub(held));
    match machine.into_iter().chain(container).min().map(|available| available / copies as u64) {
        Some(share) if share < bytes as u64 => Err(Error::new(
            ErrorKind::OutOfMemory,
            format!(
                "the heap is in host memory, of which {share} bytes are left for each rank; ask for less"
            ),
        )),
        _ => Ok(()),
    }
}
