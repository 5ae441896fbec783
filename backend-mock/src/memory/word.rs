//! Loads, stores and updates of 1 to 16 bytes, atomic so that the host and other processes can take part.
//!
//! # Safety
//!
//! Each function takes a pointer to `size` mapped bytes, aligned to `size`, which is a power of two.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

#[inline(always)]
pub(crate) unsafe fn load(at: *mut u8, size: u32) -> u128 {
    // SAFETY: see the module's contract.
    unsafe {
        match size {
            1 => AtomicU8::from_ptr(at).load(Acquire) as u128,
            2 => AtomicU16::from_ptr(at.cast()).load(Acquire) as u128,
            4 => AtomicU32::from_ptr(at.cast()).load(Acquire) as u128,
            8 => AtomicU64::from_ptr(at.cast()).load(Acquire) as u128,
            _ => {
                AtomicU64::from_ptr(at.cast()).load(Acquire) as u128
                    | (AtomicU64::from_ptr(at.add(8).cast()).load(Acquire) as u128) << 64
            }
        }
    }
}

#[inline(always)]
pub(crate) unsafe fn store(at: *mut u8, size: u32, value: u128) {
    // SAFETY: see the module's contract.
    unsafe {
        match size {
            1 => AtomicU8::from_ptr(at).store(value as u8, Release),
            2 => AtomicU16::from_ptr(at.cast()).store(value as u16, Release),
            4 => AtomicU32::from_ptr(at.cast()).store(value as u32, Release),
            8 => AtomicU64::from_ptr(at.cast()).store(value as u64, Release),
            _ => {
                AtomicU64::from_ptr(at.cast()).store(value as u64, Release);
                AtomicU64::from_ptr(at.add(8).cast()).store((value >> 64) as u64, Release);
            }
        }
    }
}

/// Replaces at most 8 bytes by `change` of them, and returns what they were.
pub(crate) unsafe fn update(at: *mut u8, size: u32, change: impl Fn(u64) -> u64) -> u64 {
    macro_rules! update {
        ($atomic:ty) => {{
            // SAFETY: see the module's contract.
            let word = unsafe { <$atomic>::from_ptr(at.cast()) };
            word.update(AcqRel, Acquire, |old| change(u64::from(old)) as _).into()
        }};
    }
    match size {
        1 => update!(AtomicU8),
        2 => update!(AtomicU16),
        4 => update!(AtomicU32),
        _ => update!(AtomicU64),
    }
}
