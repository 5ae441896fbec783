//! `ncclMemAlloc`, registration and windows, suspend and resume.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use symgpu::prelude::*;
use symgpu::{Buffer, Error, ErrorKind, Result, Team, Uncached};

use crate::abi::{Done, Handle, exports, required};
use crate::communicator::{Comm, Window, new_handle, platform};
use crate::group::{Setup, add_setup};

/// Whole pages of virtual memory, so that each allocation can be shared on its own.
const PAGE: usize = 2 << 20;
/// `NCCL_WIN_COLL_SYMMETRIC`: every rank passes the same offsets of the window to each collective.
const SYMMETRIC: i32 = 1;
const SUSPEND_MEMORY: i32 = 1;

static ALLOCATIONS: Mutex<BTreeMap<u64, Buffer<u8>>> = Mutex::new(BTreeMap::new());

fn on_team(comm: Handle, call: impl FnOnce(&Team) -> Result<()> + Send + 'static) -> Result<Done> {
    let comm = Comm::find(comm)?;
    let team = comm.joined()?.team().clone();
    add_setup(Setup { comms: vec![comm], task: Box::new(move || call(&team)) })
}

exports! {
    fn ncclMemAlloc(out: Option<&mut u64>, bytes: usize) {
        let (out, _from_the_driver) = (required(out, "the pointer")?, Uncached::enter());
        let buffer = platform()?.current_device()?.alloc::<u8>(bytes.div_ceil(PAGE).saturating_mul(PAGE))?;
        *out = buffer.view().address();
        ALLOCATIONS.lock().insert(*out, buffer);
        Ok(Done::Now)
    }

    fn ncclMemFree(address: u64) {
        let freed = ALLOCATIONS.lock().remove(&address);
        if freed.is_none() && address != 0 {
            return Err(Error::invalid(format!("{address:#x} is not from ncclMemAlloc, or was freed already")));
        }
        Ok(Done::Now)
    }

    fn ncclCommSuspend(comm: Handle, flags: i32) {
        on_team(comm, move |team| if flags & SUSPEND_MEMORY != 0 { team.sleep().map(drop) } else { Ok(()) })
    }

    fn ncclCommResume(comm: Handle) { on_team(comm, Team::wake) }

    // This registration involves no other rank, so it cannot make the memory reachable. It is only a hint in NCCL too.
    fn ncclCommRegister(comm: Handle, _address: u64, _bytes: usize, out: Option<&mut Handle>) {
        Comm::find(comm)?;
        *required(out, "the handle")? = new_handle();
        Ok(Done::Now)
    }

    fn ncclCommDeregister(comm: Handle, _registration: Handle) { Comm::find(comm).map(|_| Done::Now) }

    fn ncclCommWindowRegister(comm: Handle, address: u64, bytes: usize, out: Option<&mut Handle>, flags: i32) {
        let (comm, out, handle) = (Comm::find(comm)?, required(out, "the window")?, new_handle());
        // SAFETY: no work uses this view. It only refuses a bad pointer before the other ranks are involved.
        unsafe { comm.device.raw_view::<u8>(address, bytes) }?;
        let owner = comm.clone();
        *out = handle;
        let task = Box::new(move || {
            let joined = owner.joined()?;
            // SAFETY: the caller keeps the memory until it has deregistered the window and its work is done.
            let mut memory = unsafe { owner.device.raw_view::<u8>(address, bytes) }?;
            let register = || joined.team().register(&joined.team().agree(owner.device.stream())?, &mut memory);
            let registered = match (flags & SYMMETRIC != 0).then(register).transpose() {
                Err(error) if error.kind() == ErrorKind::Unsupported => None,
                other => other?,
            };
            joined.windows.write().push(Window { handle, address, registered });
            Ok(())
        });
        add_setup(Setup { comms: vec![comm], task })
    }

    fn ncclCommWindowDeregister(comm: Handle, window: Handle) {
        let removed = Comm::find(comm)?.joined()?.windows.write().extract_if(.., |known| known.handle == window).count();
        if removed == 0 && window != 0 {
            return Err(Error::invalid(format!("{window:#x} is no window of this communicator")));
        }
        Ok(Done::Now)
    }

    fn ncclWinGetUserPtr(comm: Handle, window: Handle, out: Option<&mut u64>) {
        let address = Comm::find(comm)?.joined()?.windows.read().iter().find(|known| known.handle == window).map(|known| known.address);
        *required(out, "the pointer")? = address.ok_or_else(|| Error::invalid(format!("{window:#x} is no window of this communicator")))?;
        Ok(Done::Now)
    }
}
