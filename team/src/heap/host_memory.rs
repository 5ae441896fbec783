//! A rank's copy of a segment in host memory, for teams without peer access.
//!
//! The copy is an anonymous file, which every process maps and pins. Kernels then reach it across PCIe.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use symgpu_hal::internal::{PlatformInternals, Reach};
use symgpu_hal::raw::{Address, Exported, RawPinned};
use symgpu_hal::{Device, Error, ErrorKind, Platform, Result};

use crate::control::agreement::IpcHandle;
use crate::errors::system;
use crate::os::syscall;

/// One copy, as this process maps it.
pub(crate) struct HostMapping {
    platform: Platform,
    device: usize,
    pinned: RawPinned,
    pages: Arc<Pages>,
    /// The file, until it has been sent to the other processes.
    file: Mutex<Option<OwnedFd>>,
}

struct Pages {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: the host never reads or writes the pages, and only unmaps them.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own mapping, which is no longer pinned.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}

impl HostMapping {
    /// Makes this rank's copy. `ranks` make one at the same time, and other processes want it if it is `shared`.
    pub fn create(device: &Device, bytes: usize, ranks: usize, shared: bool) -> Result<Arc<Self>> {
        // Pinning touches every page, and the kernel answers too many of those by killing a process.
        let share = available_host_memory() / ranks as u64;
        if bytes as u64 > share {
            let cause = format!(
                "the heap is in host memory, of which {share} bytes are left for each rank; ask for less"
            );
            return Err(Error::new(ErrorKind::OutOfMemory, cause));
        }
        let failed = |errno| system("create shared host memory", errno);
        let file = syscall(|| memfd_create("symgpu-heap", MemfdFlags::CLOEXEC)).map_err(failed)?;
        syscall(|| ftruncate(&file, bytes as u64)).map_err(failed)?;
        let mapping = Self::map(device, &file, bytes)?;
        *mapping.file.lock() = shared.then_some(file);
        Ok(mapping)
    }

    pub fn export(&self) -> Result<Exported> {
        Ok(Exported { bytes: Vec::new(), descriptor: self.file.lock().take() })
    }

    /// Pinned memory serves every device of a process, so only another process's copy is mapped anew.
    pub fn of_peer(handle: IpcHandle<Self>, device: &Device, bytes: usize) -> Result<Arc<Self>> {
        match handle {
            IpcHandle::Local(mapping) => Ok(mapping),
            IpcHandle::Remote(Exported { descriptor: Some(file), .. }) => Self::map(device, file, bytes),
            IpcHandle::Remote(_) => Err(Error::invalid("the rank sent no descriptor of its memory")),
        }
    }

    fn map(device: &Device, file: impl AsFd, bytes: usize) -> Result<Arc<Self>> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free range.
        let start = syscall(|| unsafe { mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0) });
        let start = start.and_then(|start| NonNull::new(start.cast()).ok_or(Errno::NOMEM));
        let start = start.map_err(|errno| system("map shared host memory", errno))?;
        let (pages, platform, device) =
            (Arc::new(Pages { start, bytes }), device.platform().clone(), device.ordinal());
        // SAFETY: the drop keeps the pages mapped until they have been unpinned.
        let pinned = unsafe { platform.backend().pin(device, start, bytes) }?;
        Ok(Arc::new(Self { platform, device, pinned, pages, file: Mutex::default() }))
    }

    pub fn address(&self) -> Address {
        self.pinned.address
    }
}

impl Drop for HostMapping {
    fn drop(&mut self) {
        let (pages, device, pinned) = (self.pages.clone(), self.device, self.pinned);
        self.platform.free(Reach::Everywhere, move |backend| {
            let _mapped_until_unpinned = pages;
            // SAFETY: work that uses a mapping keeps its `Segment`.
            unsafe { backend.unpin(device, pinned) }
        });
    }
}

/// The bytes that can be taken without swapping, within the container's limit if there is one.
fn available_host_memory() -> u64 {
    let field = |path: &str, name: &str| {
        let text = std::fs::read_to_string(path).ok()?;
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    let machine = field("/proc/meminfo", "MemAvailable:").map(|kibibytes| kibibytes << 10);
    // The page cache counts against the limit too, but it gives way.
    let held = ["anon ", "shmem "].iter().filter_map(|name| field("/sys/fs/cgroup/memory.stat", name)).sum();
    let container = field("/sys/fs/cgroup/memory.max", "").map(|limit| limit.saturating_sub(held));
    machine.into_iter().chain(container).min().unwrap_or(u64::MAX)
}
