//! Questions about the library and a communicator.

use std::sync::atomic::Ordering;

use symgpu::Result;

use crate::abi::{Done, Handle, VERSION, exports, required};
use crate::communicator::Comm;
use crate::status::{IN_PROGRESS, SUCCESS, report};

fn answer(comm: Handle, out: Option<&mut i32>, ask: impl FnOnce(&Comm) -> Result<usize>) -> Result<Done> {
    *required(out, "the result")? = ask(&*Comm::find(comm)?)? as i32;
    Ok(Done::Now)
}

exports! {
    fn ncclGetVersion(out: Option<&mut i32>) {
        *required(out, "the version")? = VERSION;
        Ok(Done::Now)
    }

    fn ncclCommCount(comm: Handle, out: Option<&mut i32>) { answer(comm, out, |comm| Ok(comm.joined()?.team().size())) }

    fn ncclCommUserRank(comm: Handle, out: Option<&mut i32>) { answer(comm, out, |comm| Ok(comm.joined()?.team().rank())) }

    fn ncclCommCuDevice(comm: Handle, out: Option<&mut i32>) { answer(comm, out, |comm| Ok(comm.device.ordinal())) }

    fn ncclCommGetAsyncError(comm: Handle, out: Option<&mut i32>) {
        answer(comm, out, |comm| {
            if comm.setups.load(Ordering::Acquire) > 0 || comm.joined.get().is_none() {
                return Ok(IN_PROGRESS as usize);
            }
            let failure = comm.late_error.get().cloned().or_else(|| comm.joined().and_then(|joined| joined.team().check()).err());
            Ok(failure.map_or(SUCCESS, |error| report(&error)) as usize)
        })
    }
}
