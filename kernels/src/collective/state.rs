//! What the clones of a communicator share, and its collective set-up.

use bytemuck::{Pod, Zeroable};
use symgpu_hal::extend::Serial;
use symgpu_hal::{AsView, Device, Error, ErrorKind, Kernel, Module, Result, View};
use symgpu_team::{AllocOptions, DmaOptions, DmaQueues, SymmetricBuffer, Team};

use super::abi::{self, BULK_THREADS, LINE_COUNT_WORDS, MAILBOX_SLOTS, QUICK_RANKS};
use super::layout::{Cards, Layout};
use super::turn::Turns;
use super::{Algorithm, CommunicatorOptions, DataType, Reduce, ReduceAs};
use crate::library;

pub struct State {
    pub team: Team,
    pub layout: Layout,
    pub kernels: Kernels,
    pub dma: Option<DmaQueues>,
    /// Desks, tickets, lines and mailboxes, as the layout places them.
    pub control: SymmetricBuffer<u8>,
    pub scratch: SymmetricBuffer<u8>,
    control_handle: abi::Symmetric,
    scratch_handle: abi::Symmetric,
    /// The first of the control memory's distances.
    pub near_distances: [u64; QUICK_RANKS],
    /// Orders the communicator's work across streams and graphs.
    pub serial: Serial,
    pub turns: Turns,
}

/// Those in arrays are indexed by [`fast_sum`].
pub struct Kernels {
    pub quick_copy: Kernel,
    pub quick_sum: [Kernel; 3],
    pub quick_scatter: [Kernel; 3],
    pub small_copy: Kernel,
    pub small_reduce: Kernel,
    pub bulk_copy: Kernel,
    pub bulk_sum: [Kernel; 3],
    pub bulk_reduce: Kernel,
    pub meet: Kernel,
    pub transfer: Kernel,
    /// Only where hardware multicast may be used.
    pub multimem_sum: Option<[Kernel; 3]>,
}

/// Which of the kernels for sums of floats does this reduction, if one does.
pub fn fast_sum(reduction: ReduceAs) -> Option<usize> {
    let index =
        [DataType::F32, DataType::F16, DataType::BF16].iter().position(|&fast| fast == reduction.data_type);
    index.filter(|_| matches!(reduction.reduce, Reduce::Sum | Reduce::Mean))
}

impl Kernels {
    fn load(device: &Device, multicast: bool) -> Result<Self> {
        let module = library::module(device, "collectives")?;
        let sums = |module: &Module, family: &str| -> Result<_> {
            let of = |data_type: &str| module.kernel(&format!("{family}_{data_type}"));
            Ok([of("f32")?, of("f16")?, of("bf16")?])
        };
        Ok(Self {
            quick_copy: module.kernel("quick_copy")?,
            quick_sum: sums(&module, "quick_sum")?,
            quick_scatter: sums(&module, "quick_scatter")?,
            small_copy: module.kernel("small_copy")?,
            small_reduce: module.kernel("small_reduce")?,
            bulk_copy: module.kernel("bulk_copy")?,
            bulk_sum: sums(&module, "bulk_sum")?,
            bulk_reduce: module.kernel("bulk_reduce")?,
            meet: module.kernel("meet")?,
            transfer: module.kernel("transfer")?,
            multimem_sum: match multicast {
                true => Some(sums(&library::module(device, "collectives_multimem")?, "multimem_sum")?),
                false => None,
            },
        })
    }

    /// Refuses a card on which the waiting blocks of its ranks could keep each other from starting.
    fn require_room(&self, team: &Team, layout: &Layout) -> Result<()> {
        let info = team.device().info();
        let packet_threads = MAILBOX_SLOTS as u32 + info.warp_size;
        for (kernel, threads, blocks) in [
            (&self.small_reduce, packet_threads, layout.packet_blocks),
            (&self.bulk_reduce, BULK_THREADS, layout.bulk_blocks),
            (&self.transfer, BULK_THREADS, 2 * layout.lanes),
        ] {
            let room = kernel.blocks_per_multiprocessor(threads, 0)? as usize * info.multiprocessors as usize;
            let ranks = team.ranks_on_card();
            if team.may_spin() && ranks * blocks > room {
                return Err(Error::new(
                    ErrorKind::LimitExceeded,
                    format!(
                        "{ranks} ranks on {} need {} blocks of {threads} threads resident at once, and {room} \
                         fit; put fewer ranks on it",
                        info.name,
                        ranks * blocks
                    ),
                ));
            }
        }
        Ok(())
    }
}

/// What each rank tells the others first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    options: [u64; OPTION_NAMES.len()],
    multiprocessors_each: u64,
    total_memory: u64,
    multicast: u64,
}

const MULTIMEM_TARGET: u32 = 90;
const OPTION_NAMES: [&str; 6] =
    ["algorithm", "deterministic", "dma", "scratch_bytes", "max_blocks", "first_epoch"];

/// Makes sure that all ranks have the same options, and finds the least that their cards offer.
pub fn negotiate(team: &Team, options: &CommunicatorOptions) -> Result<Cards> {
    let info = team.device().info();
    let offers = team.all_gather(Offer {
        options: [
            options.algorithm as u64,
            options.deterministic.into(),
            options.dma.into(),
            options.scratch_bytes.map_or(u64::MAX, |bytes| bytes as u64),
            options.max_blocks.map_or(u64::MAX, u64::from),
            options.first_epoch.into(),
        ],
        multiprocessors_each: u64::from(info.multiprocessors) / team.ranks_on_card() as u64,
        total_memory: info.total_memory,
        multicast: (info.multicast && info.ptx_target >= Some(MULTIMEM_TARGET)).into(),
    })?;
    for (index, name) in OPTION_NAMES.iter().enumerate() {
        if let Some(rank) = offers.iter().position(|offer| offer.options[index] != offers[0].options[index]) {
            let cause =
                format!("rank {rank} and rank 0 differ in the option {name}; give all ranks the same");
            return Err(Error::new(ErrorKind::Mismatch, cause).with_rank(rank));
        }
    }
    let least = |field: fn(&Offer) -> u64| offers.iter().map(field).min().unwrap_or_default();
    let multiprocessors_each = least(|offer| offer.multiprocessors_each) as usize;
    Ok(Cards {
        multiprocessors_each,
        total_memory: least(|offer| offer.total_memory),
        multicast: least(|offer| offer.multicast) != 0,
    })
}

impl State {
    pub fn new(team: &Team, options: CommunicatorOptions) -> Result<Self> {
        let cards = negotiate(team, &options)?;
        let layout = Layout::new(team.size(), cards, &options)?;
        // A load waits for running kernels, so no rank may go on to a call until all have loaded.
        let kernels = team.agree(
            Kernels::load(team.device(), cards.multicast && !options.deterministic).and_then(|kernels| {
                kernels.require_room(team, &layout)?;
                Ok(kernels)
            }),
        )?;
        let wants_dma = options.dma || options.algorithm == Algorithm::Dma;
        let dma = wants_dma
            .then(|| DmaQueues::with_options(team, DmaOptions::new().host_only(true)))
            .transpose()?;
        let aligned = || AllocOptions::new().align(4096);
        let mut control = team
            .alloc_with(layout.control_bytes(), aligned().zeroed(true))?
            .labelled("a communicator's control words");
        let scratch =
            team.alloc_with(layout.scratch_bytes, aligned())?.labelled("a communicator's scratch memory");
        if options.first_epoch != 0 {
            team.agree(start_counts_at(options.first_epoch, team, &layout, &mut control))?;
        }
        let mut near_distances = [0; QUICK_RANKS];
        for (peer, distance) in near_distances.iter_mut().enumerate().take(team.size()) {
            *distance = team.peer_address(control.view(), peer)?.wrapping_sub(control.view().address());
        }
        let handle = |buffer: &SymmetricBuffer<u8>| {
            let located =
                team.locate(buffer.view()).ok_or_else(|| Error::invalid("the heap lost a buffer"))?;
            Ok::<_, Error>(bytemuck::cast(located.handle))
        };
        Ok(Self {
            team: team.clone(),
            layout,
            kernels,
            dma,
            control_handle: handle(&control)?,
            scratch_handle: handle(&scratch)?,
            control,
            scratch,
            near_distances,
            serial: Serial::new(),
            turns: Turns::default(),
        })
    }

    /// The table that finds the peers' copies of `view`, or zero if it is not in the team's heap.
    pub fn distances(&self, view: View<'_, u8>) -> u64 {
        self.team
            .locate(view)
            .map_or(0, |located| bytemuck::cast::<_, abi::Symmetric>(located.handle).distances)
    }

    pub fn desks(&self) -> abi::Symmetric {
        self.control_handle
    }

    pub fn tickets(&self) -> u64 {
        self.control_handle.local + self.layout.tickets_offset() as u64
    }

    pub fn lines(&self) -> abi::Symmetric {
        abi::Symmetric {
            local: self.control_handle.local + self.layout.lines_offset() as u64,
            ..self.control_handle
        }
    }

    pub fn mailboxes(&self) -> u64 {
        self.control_handle.local + self.layout.mailboxes_offset() as u64
    }

    pub fn scratch(&self) -> abi::Symmetric {
        self.scratch_handle
    }
}

/// Sets the counts of meetings, packet rounds and messages.
fn start_counts_at(
    epoch: u32,
    team: &Team,
    layout: &Layout,
    control: &mut SymmetricBuffer<u8>,
) -> Result<()> {
    let stream = team.device().stream()?;
    let mut write = |offset: usize, bytes: &[u8]| {
        stream.write(&mut control.slice_mut(offset..offset + bytes.len())?, bytes)
    };
    for desk in 0..layout.desks() {
        write(desk * layout.desk_bytes(), bytemuck::bytes_of(&[epoch; 2]))?;
    }
    for peer in 0..layout.ranks {
        let counts = [u64::from(epoch); LINE_COUNT_WORDS];
        write(layout.lines_offset() + peer * layout.line_bytes(), bytemuck::bytes_of(&counts))?;
    }
    stream.synchronize()
}
