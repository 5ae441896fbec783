//! A multicast group: a table of its devices and their segments, which processes can share.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{Mode, OFlags, fstat, open};
use symgpu_hal::raw::Ordinal;
use symgpu_hal::{Error, ErrorKind, Result};

use super::pages::Pages;

/// One device's row of the table.
#[repr(C)]
pub(super) struct MemberRow {
    /// The device's ordinal plus one, or zero while the row is unused.
    device: AtomicU64,
    /// Odd while a segment is bound. It rises with each bind and unbind.
    pub generation: AtomicU64,
    /// Where another process finds the bound segment.
    process: AtomicU64,
    descriptor: AtomicU64,
    pub inode: AtomicU64,
}

impl MemberRow {
    pub fn device(&self) -> Ordinal {
        self.device.load(SeqCst).saturating_sub(1) as Ordinal
    }

    /// Opens the segment that another process has bound.
    pub fn open(&self) -> Option<OwnedFd> {
        let path = format!("/proc/{}/fd/{}", self.process.load(SeqCst), self.descriptor.load(SeqCst));
        let file = open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).ok()?;
        (inode(&file) == Some(self.inode.load(SeqCst))).then_some(file)
    }
}

pub(crate) fn inode(file: impl std::os::fd::AsFd) -> Option<u64> {
    fstat(file).ok().map(|status| status.st_ino)
}

pub(crate) struct Group {
    table: Pages,
    pub bytes: usize,
    /// For each row, the generation and the backing that this process has for it.
    pub(super) members: Vec<Option<(u64, u64)>>,
    /// Handles and mappings.
    pub users: usize,
}

fn out_of_order(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidState, cause)
}

impl Group {
    pub fn new(devices: usize, bytes: usize, shared: bool) -> Result<Self> {
        let table = Pages::visible(devices * size_of::<MemberRow>(), shared)?;
        Ok(Self { table, bytes, members: vec![None; devices], users: 0 })
    }

    pub fn open(file: OwnedFd, devices: usize, bytes: usize) -> Result<Self> {
        let table = Pages::open(file, devices * size_of::<MemberRow>())?;
        Ok(Self { table, bytes, members: vec![None; devices], users: 0 })
    }

    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.table.file()
    }

    pub(super) fn rows(&self) -> &[MemberRow] {
        // SAFETY: the table is page-aligned and this long, and any bytes are valid atomics.
        unsafe { std::slice::from_raw_parts(self.table.base().as_ptr().cast(), self.members.len()) }
    }

    pub fn devices(&self) -> usize {
        self.members.len()
    }

    pub fn add(&self, device: Ordinal) -> Result<()> {
        let name = device as u64 + 1;
        for row in self.rows() {
            match row.device.compare_exchange(0, name, SeqCst, SeqCst) {
                Ok(_) => return Ok(()),
                Err(holder) if holder == name => {
                    return Err(Error::invalid(format!("device {device} is in the multicast group already")));
                }
                Err(_) => {}
            }
        }
        Err(Error::invalid(format!("the multicast group has all its {} devices already", self.devices())))
    }

    /// The row of a device, once all have been added. A driver would block until then.
    pub fn row_of(&self, device: Ordinal) -> Result<usize> {
        let added = self.rows().iter().filter(|row| row.device.load(SeqCst) != 0).count();
        if added < self.devices() {
            return Err(out_of_order(format!(
                "only {added} of the multicast group's {} devices have been added, so a driver would block here",
                self.devices()
            )));
        }
        let row = self.rows().iter().position(|row| row.device.load(SeqCst) == device as u64 + 1);
        row.ok_or_else(|| Error::invalid(format!("device {device} is not in the multicast group")))
    }

    pub fn bind(&mut self, device: Ordinal, backing: u64, file: Option<BorrowedFd<'_>>) -> Result<()> {
        let index = self.row_of(device)?;
        let row = &self.rows()[index];
        if row.generation.load(SeqCst) % 2 == 1 {
            return Err(out_of_order(format!("device {device} has a segment bound to the group already")));
        }
        match file {
            Some(file) => {
                row.process.store(std::process::id().into(), SeqCst);
                row.descriptor.store(file.as_raw_fd() as u64, SeqCst);
                row.inode.store(inode(file).unwrap_or(0), SeqCst);
            }
            None if self.file().is_some() => {
                return Err(Error::invalid(
                    "a group that processes share takes only segments that they can share",
                ));
            }
            None => {}
        }
        self.members[index] = Some((row.generation.fetch_add(1, SeqCst) + 1, backing));
        Ok(())
    }

    pub fn unbind(&mut self, backing: u64) -> Result<()> {
        let index = self.members.iter().position(|member| member.is_some_and(|(_, bound)| bound == backing));
        let index = index.ok_or_else(|| out_of_order("the segment is not bound to this multicast group"))?;
        self.rows()[index].generation.fetch_add(1, SeqCst);
        self.members[index] = None;
        Ok(())
    }
}
