//! The memory behind a buffer of any kind.

use std::any::Any;
use std::mem::{self, ManuallyDrop};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use symgpu_base::error::{Error, Result};

use crate::allocator::{Block, Pool};
use crate::lifetime::{Place, Resource};
use crate::platform::Platform;
use crate::raw::{ALIGNMENT, Address, Ordinal};
use crate::timeline::{Use, UseLog};

/// A range of memory with the work that uses it. Buffers and graphs share it.
#[allow(missing_debug_implementations)]
pub struct Allocation {
    /// For pooled memory, a copy of the pool's handle that holds no share: two atomic updates fewer.
    pub platform: ManuallyDrop<Platform>,
    /// Where kernels see it.
    pub address: Address,
    /// Its size.
    pub bytes: usize,
    pub(crate) place: Place,
    pub(crate) uses: UseLog,
    /// For pinned memory: whether work that may write it was queued since the host last wrote it.
    pub(crate) may_be_written: AtomicBool,
    origin: Origin,
}

enum Origin {
    None,
    /// Lent for the length of a call.
    Scoped,
    Pool(Arc<Pool>, Block),
    /// Dropped once the uses are over. Symmetric memory also has peers.
    Owner(Box<dyn Any + Send + Sync>, Option<Peers>),
}

/// How kernels reach the other ranks' copies of symmetric memory.
#[derive(Clone, Copy)]
pub(crate) struct Peers {
    /// The address of the table of peer offsets.
    pub offsets: Address,
    pub native_atomics: bool,
}

impl Allocation {
    /// It has address 0 and keeps no memory, so its views are empty or stand for a caller's raw pointers.
    pub(crate) fn unowned(platform: &Platform, place: Place) -> Arc<Self> {
        Self::new(platform, 0, 0, place, Origin::None)
    }

    #[inline]
    pub(crate) fn pooled(pool: &Arc<Pool>, block: Block, bytes: usize, earlier: Option<Use>) -> Arc<Self> {
        Arc::new(Self {
            // SAFETY: the origin keeps the pool and its handle, and the drop leaves this copy alone.
            platform: ManuallyDrop::new(unsafe { std::ptr::read(&pool.platform) }),
            address: block.address(),
            bytes,
            place: pool.place(),
            uses: UseLog::new(earlier),
            may_be_written: AtomicBool::new(false),
            origin: Origin::Pool(pool.clone(), block),
        })
    }

    /// Memory that stays valid until `owner` is dropped. That drop must not block.
    ///
    /// # Safety
    ///
    /// The range is valid in `place` for as long as `owner` lives.
    pub(crate) unsafe fn owned(
        platform: &Platform,
        address: Address,
        bytes: usize,
        place: Place,
        owner: impl Any + Send + Sync,
    ) -> Arc<Self> {
        Self::new(platform, address, bytes, place, Origin::Owner(Box::new(owner), None))
    }

    /// As `owned`, for device memory of which other ranks have copies.
    ///
    /// # Safety
    ///
    /// The range and its table of peer offsets are valid on `device` for as long as `owner` lives.
    pub unsafe fn symmetric(
        platform: &Platform,
        address: Address,
        peer_offsets: Address,
        native_atomics: bool,
        bytes: usize,
        device: Ordinal,
        owner: impl Any + Send + Sync,
    ) -> Arc<Self> {
        let origin = Origin::Owner(Box::new(owner), Some(Peers { offsets: peer_offsets, native_atomics }));
        Self::new(platform, address, bytes, Place::Device(device), origin)
    }

    #[inline]
    pub(crate) fn is_unowned(&self) -> bool {
        matches!(self.origin, Origin::None)
    }

    pub(crate) fn peers(&self) -> Option<Peers> {
        match self.origin {
            Origin::Owner(_, peers) => peers,
            _ => None,
        }
    }

    /// Memory that no graph may use.
    ///
    /// # Safety
    ///
    /// The range is valid in `place` until the work that uses the result is done.
    pub(crate) unsafe fn scoped(
        platform: &Platform,
        address: Address,
        bytes: usize,
        place: Place,
    ) -> Arc<Self> {
        Self::new(platform, address, bytes, place, Origin::Scoped)
    }

    fn new(platform: &Platform, address: Address, bytes: usize, place: Place, origin: Origin) -> Arc<Self> {
        let platform = ManuallyDrop::new(platform.clone());
        Arc::new(Self {
            platform,
            address,
            bytes,
            place,
            uses: UseLog::default(),
            may_be_written: AtomicBool::new(false),
            origin,
        })
    }

    /// Its owner, if that is an `O`.
    pub fn owner<O: Any>(&self) -> Option<&O> {
        match &self.origin {
            Origin::Owner(owner, _) => owner.downcast_ref(),
            _ => None,
        }
    }

    /// Where the host sees pooled pinned memory.
    pub fn host(&self) -> Option<NonNull<u8>> {
        match &self.origin {
            Origin::Pool(_, block) => block.host(),
            _ => None,
        }
    }

    /// Names it in a checker's reports.
    pub fn label(&self, label: &str) {
        if self.bytes > 0 {
            self.platform.inspect(|inspector| inspector.label_memory(self.address, label));
        }
    }
}

impl Resource for Allocation {
    #[inline]
    fn platform(&self) -> &Platform {
        &self.platform
    }

    #[inline]
    fn uses(&self) -> &UseLog {
        &self.uses
    }

    #[inline]
    fn place(&self) -> Place {
        self.place
    }

    fn lies_in(&self, segments: &[Address]) -> bool {
        self.peers().is_some_and(|peers| segments.contains(&peers.offsets))
    }

    fn is_scoped(&self) -> bool {
        matches!(self.origin, Origin::Scoped)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let uses = self.uses.take();
        match mem::replace(&mut self.origin, Origin::None) {
            Origin::None | Origin::Scoped => {}
            Origin::Pool(pool, block) => return pool.give_back(block, uses),
            Origin::Owner(owner, None) => self.platform.after(uses, move || drop(owner)),
            Origin::Owner(owner, Some(_)) => {
                self.platform.give_back_after(uses, self.place, self.bytes, move || drop(owner))
            }
        }
        // SAFETY: memory that is not pooled has a share of its own, which nothing uses after this.
        unsafe { ManuallyDrop::drop(&mut self.platform) };
    }
}

/// The size of `len` elements, or why no buffer can hold them.
#[inline]
pub fn size_in_bytes<T>(len: usize) -> Result<usize> {
    let (size, align) = (size_of::<T>(), align_of::<T>());
    if align > ALIGNMENT {
        return Err(Error::invalid(format!(
            "elements need an alignment of {align}; at most {ALIGNMENT} is offered"
        )));
    }
    len.checked_mul(size).filter(|&bytes| bytes <= isize::MAX as usize).ok_or_else(|| {
        Error::invalid(format!("the size of {len} elements of {size} bytes overflows; ask for fewer"))
    })
}
