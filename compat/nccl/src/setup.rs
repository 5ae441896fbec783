//! Making and ending communicators.

use std::hash::Hasher;
use std::sync::Arc;

use symgpu::{Device, Error, MAX_RANKS, Result, Team, TeamId, TeamOptions};

use crate::abi::{self, Config, Done, Handle, UniqueId, exports, required};
use crate::communicator::{Comm, Joined, platform};
use crate::group::{Setup, add_setup, grouped};

const MAGIC: [u8; 8] = *b"symgpu\0\x01";
const NO_COLOR: i32 = -1;
const SHRINK_ABORT: i32 = 1;

fn this_machine() -> [u8; 104] {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    std::array::from_fn(|index| boot.get(index).copied().unwrap_or(0))
}

fn team_id(id: &UniqueId) -> Result<TeamId> {
    if id.magic != MAGIC {
        return Err(Error::invalid(
            "the id is not from this library's ncclGetUniqueId; load libsymgpu_nccl.so on every rank",
        ));
    }
    if id.machine != this_machine() {
        return Err(Error::unsupported(
            "the id is from another machine, and symgpu opens no network port; start the job with torchrun, mpirun or srun, \
             so that it is handed to NCCL, or run it without libsymgpu_nccl.so",
        ));
    }
    Ok(TeamId::from_bytes(id.team))
}

fn join(device: &Device, id: TeamId, rank: usize, size: usize) -> Result<Team> {
    let options =
        TeamOptions::new().devices([device.ordinal()]).timeout(abi::timeout()?.min(symgpu::DEFAULT_TIMEOUT));
    options.join(device.platform(), &id, rank, size)
}

/// Makes a communicator of the team that `form` gives. `parent` is in progress meanwhile.
fn create(
    out: &mut Handle,
    parent: Option<Arc<Comm>>,
    (device, blocking): (Device, bool),
    form: impl FnOnce(&Device) -> Result<Team> + Send + 'static,
) -> Result<Done> {
    let comm = Comm::new(device, blocking);
    let (handle, made) = (comm.handle, comm.clone());
    *out = handle;
    let task = Box::new(move || {
        let joined = form(&made.device).and_then(|team| Joined::new(&team));
        made.joined.get_or_init(|| joined).as_ref().map(drop).map_err(Error::clone)
    });
    add_setup(Setup { comms: parent.into_iter().chain([comm]).collect(), task }).inspect_err(|_| {
        *out = 0;
        let _ = Comm::remove(handle);
    })
}

fn init_rank(
    out: Option<&mut Handle>,
    size: i32,
    id: &UniqueId,
    rank: i32,
    config: Option<&Config>,
) -> Result<Done> {
    let (out, id, size) = (required(out, "the communicator")?, team_id(id)?, size.max(0) as usize);
    let (rank, blocking) = (abi::rank(rank, size)?, abi::blocking(config)?.unwrap_or(true));
    create(out, None, (platform()?.current_device()?, blocking), move |device| join(device, id, rank, size))
}

fn inherited(parent: &Comm, config: Option<&Config>) -> Result<(Device, bool)> {
    Ok((parent.device.clone(), abi::blocking(config)?.unwrap_or(parent.blocking)))
}

/// # Safety
///
/// `list` is null or holds `count` numbers.
unsafe fn numbers<'a>(list: *const i32, count: i32) -> Result<Option<&'a [i32]>> {
    let count = usize::try_from(count).ok().filter(|&count| count <= MAX_RANKS);
    let count = count
        .ok_or_else(|| Error::invalid(format!("a list of ranks or devices has 0 to {MAX_RANKS} entries")))?;
    // SAFETY: the caller's promise.
    Ok((!list.is_null()).then(|| unsafe { std::slice::from_raw_parts(list, count) }))
}

exports! {
    fn ncclGetUniqueId(out: Option<&mut UniqueId>) {
        *required(out, "the id")? = UniqueId { magic: MAGIC, team: TeamId::new()?.to_bytes(), machine: this_machine() };
        Ok(Done::Now)
    }

    fn ncclCommInitRank(out: Option<&mut Handle>, size: i32, id: UniqueId, rank: i32) {
        init_rank(out, size, &id, rank, None)
    }

    fn ncclCommInitRankConfig(out: Option<&mut Handle>, size: i32, id: UniqueId, rank: i32, config: Option<&Config>) {
        init_rank(out, size, &id, rank, config)
    }

    fn ncclCommInitRankScalable(
        out: Option<&mut Handle>, size: i32, rank: i32, count: i32, first_id: Option<&UniqueId>, config: Option<&Config>,
    ) {
        let id = first_id.filter(|_| count > 0).ok_or_else(|| Error::invalid("there is no id; pass at least one"))?;
        init_rank(out, size, id, rank, config)
    }

    fn ncclCommInitAll(out: *mut Handle, count: i32, ordinals: *const i32) {
        // SAFETY: the caller passes `count` devices, or none.
        let ordinals = unsafe { numbers(ordinals, count) }?.map_or_else(|| Vec::from_iter(0..count), <[i32]>::to_vec);
        let devices = ordinals.iter().map(|&ordinal| platform()?.device(ordinal as usize)).collect::<Result<Vec<_>>>()?;
        if out.is_null() {
            return Err(Error::invalid("the array of communicators is null; pass a place for the results"));
        }
        // SAFETY: the caller passes room for `count` communicators.
        let (handles, id, size) = (unsafe { std::slice::from_raw_parts_mut(out, devices.len()) }, TeamId::new()?, devices.len());
        grouped(|| {
            handles.iter_mut().zip(devices).enumerate().try_for_each(|(rank, (out, device))| {
                create(out, None, (device, true), move |device| join(device, id, rank, size)).map(drop)
            })
        })
    }

    fn ncclCommSplit(comm: Handle, color: i32, key: i32, out: Option<&mut Handle>, config: Option<&Config>) {
        let (parent, out) = (Comm::find(comm)?, required(out, "the new communicator")?);
        let (team, settings) = (parent.joined()?.team().clone(), inherited(&parent, config)?);
        let (part, key) = (color as u32 as usize, key.abs_diff(i32::MIN) as usize);
        if color == NO_COLOR {
            *out = 0;
            return add_setup(Setup { comms: vec![parent], task: Box::new(move || team.split(part, key).map(drop)) });
        }
        create(out, Some(parent), settings, move |_| team.split(part, key))
    }

    fn ncclCommShrink(
        comm: Handle, excluded: *const i32, count: i32, out: Option<&mut Handle>, config: Option<&Config>, flags: i32,
    ) {
        let (parent, out) = (Comm::find(comm)?, required(out, "the new communicator")?);
        let (joined, settings) = (parent.joined()?, inherited(&parent, config)?);
        // SAFETY: the caller passes `count` ranks.
        let (team, excluded) = (joined.team(), unsafe { numbers(excluded, count) }?.unwrap_or_default());
        let excluded = excluded.iter().map(|&rank| abi::rank(rank, team.size())).collect::<Result<Vec<_>>>()?;
        let kept = Vec::from_iter((0..team.size()).filter(|rank| !excluded.contains(rank)));
        let rank = kept.iter().position(|&rank| rank == team.rank());
        let rank = rank.ok_or_else(|| Error::invalid("this rank is excluded; only the ranks that stay make the call"))?;
        if flags & SHRINK_ABORT != 0 {
            team.abort("ncclCommShrink was called with NCCL_SHRINK_ABORT");
        }
        // The excluded ranks take no part, so those that stay meet anew, under an id that each can work out.
        let attempt = *joined.shrinks.lock().entry(kept.clone()).and_modify(|attempts| *attempts += 1).or_insert(1);
        let mut hasher = rustc_hash::FxHasher::with_seed(attempt as usize);
        kept.iter().for_each(|&rank| hasher.write_usize(rank));
        let id = TeamId::from_bytes((u128::from_le_bytes(joined.id.to_bytes()) ^ u128::from(hasher.finish())).to_le_bytes());
        create(out, Some(parent.clone()), settings, move |device| join(device, id, rank, kept.len()))
    }

    // Queued work keeps all that it needs, so there is nothing to flush.
    fn ncclCommFinalize(comm: Handle) { Comm::find(comm).map(|_| Done::Now) }

    fn ncclCommDestroy(comm: Handle) {
        if comm != 0 {
            Comm::remove(comm)?;
        }
        Ok(Done::Now)
    }

    fn ncclCommAbort(comm: Handle) {
        let Some(comm) = (comm != 0).then(|| Comm::remove(comm)).transpose()? else { return Ok(Done::Now) };
        // Programs also abort to shut down. With nothing left to end, this rank only leaves, and its peers' last calls finish.
        if let Ok(joined) = comm.joined() && comm.may_wait() {
            joined.team().abort("it called ncclCommAbort");
        }
        Ok(Done::Now)
    }
}
