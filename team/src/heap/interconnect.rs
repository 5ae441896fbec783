//! Choosing between peer access and host memory for a team's heap, and testing peer access.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use symgpu_hal::extend::{Held, Usage};
use symgpu_hal::internal::StreamInternals;
use symgpu_hal::raw::{Address, Direction};
use symgpu_hal::{AsView, Device, Error, ErrorKind, Link, LinkKind, Result};

use crate::control::agreement::Call;
use crate::heap::segment::{Segment, SegmentFactory};
use crate::member::Roster;
use crate::options::NodeTransport;

/// How the ranks of a machine reach each other. It is the same on all of them.
#[derive(Clone)]
pub(crate) struct Interconnect {
    /// `Peer` or `Host`.
    pub transport: NodeTransport,
    pub reason: String,
    /// The slowest kind of link between two of the ranks.
    pub slowest: LinkKind,
    pub native_atomics: bool,
    /// Whether to go on with host memory if peer access fails.
    may_fall_back: bool,
}

/// What one rank asks for, and what its driver says of its link to each rank.
#[derive(Serialize, Deserialize)]
struct Survey {
    wanted: NodeTransport,
    links: Vec<Link>,
}

/// The link to a device that the driver says nothing about. The test decides on peer access.
const UNKNOWN: Link = Link::new(LinkKind::Unknown, true, false);

fn links_of(device: &Device, roster: &Roster) -> Result<Vec<Link>> {
    if roster.is_one_device() {
        return Ok(vec![Link::SAME; roster.members.len()]);
    }
    let (backend, own) = (device.platform().backend(), device.ordinal());
    let visible =
        (0..backend.device_count()).map(|ordinal| Ok((backend.device_info(ordinal)?.uuid, ordinal)));
    let visible = visible.collect::<Result<HashMap<_, _>>>()?;
    let links = roster.members.iter().map(|member| match visible.get(&member.device) {
        Some(&peer) => backend.link(own, peer),
        None => Ok(backend.link_to_hidden(own, member.device).unwrap_or(UNKNOWN)),
    });
    links.collect()
}

impl Interconnect {
    /// Decides by the ranks' wishes and their drivers' claims. `name` gives a rank's number in the whole team.
    pub fn plan(
        call: &Call<'_>,
        device: &Device,
        wanted: Result<NodeTransport>,
        name: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let survey = wanted.and_then(|wanted| Ok(Survey { wanted, links: links_of(device, call.roster())? }));
        let surveys = call.gather(survey)?;
        let links = || surveys.iter().flat_map(|survey| &survey.links);
        let slowness = |kind: &LinkKind| match kind {
            LinkKind::Same => 0,
            LinkKind::NvLink | LinkKind::Xgmi => 1,
            LinkKind::Pcie => 3,
            _ => 2,
        };
        let asks_for = |transport| surveys.iter().position(|survey| survey.wanted == transport).map(&name);
        let gap = surveys.iter().enumerate().find_map(|(rank, survey)| {
            let peer = survey.links.iter().position(|link| !link.peer_access)?;
            Some(format!(
                "the device of rank {} has no peer access to that of rank {}",
                name(rank),
                name(peer)
            ))
        });
        let is_one_device = call.roster().is_one_device();
        let peer = Self {
            transport: NodeTransport::Peer,
            reason: if is_one_device { "the ranks share one device" } else { "peer access passed its test" }
                .into(),
            slowest: links().map(|link| link.kind).max_by_key(slowness).unwrap_or(LinkKind::Same),
            native_atomics: links().all(|link| link.native_atomics),
            may_fall_back: !is_one_device && asks_for(NodeTransport::Peer).is_none(),
        };
        match (asks_for(NodeTransport::Host), asks_for(NodeTransport::Peer), gap) {
            (Some(host), Some(peer), _) => Err(Error::new(
                ErrorKind::Mismatch,
                format!(
                    "the ranks disagree on the transport: host on rank {host}; peer on rank {peer}; choose one"
                ),
            )),
            (Some(rank), None, _) => Ok(peer.through_host(format!("rank {rank} asked for it"))),
            (None, None, Some(gap)) => Ok(peer.through_host(gap)),
            (None, Some(_), Some(gap)) => {
                Err(Error::unsupported(format!("{gap}; leave the transport on auto to use host memory")))
            }
            (None, _, None) => Ok(peer),
        }
    }

    /// PCIe has no atomics on host memory.
    fn through_host(&self, reason: String) -> Self {
        Self {
            transport: NodeTransport::Host,
            reason,
            slowest: LinkKind::Pcie,
            native_atomics: false,
            may_fall_back: false,
        }
    }

    /// The plan to go on with after `error`, which all ranks have got, if host memory could help.
    pub fn fallback(&self, error: &Error) -> Option<Self> {
        let is_of_peer_access =
            matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Driver | ErrorKind::InvalidArgument);
        (self.may_fall_back && is_of_peer_access).then(|| {
            tracing::warn!(%error, "peer access does not work, so the team uses host memory");
            self.through_host(format!("peer access failed: {}", error.cause()))
        })
    }
}

/// Has every rank write a word to each copy of `state`, and read all the words of each copy.
///
/// Drivers claim peer access that loses data, for example behind an IOMMU. The words start at `offset`, and are zero.
pub(crate) fn test_peer_access(
    call: &Call<'_>,
    factory: &SegmentFactory,
    state: &Arc<Segment>,
    offset: usize,
) -> Result<()> {
    let (stream, health) = (&factory.service, &factory.health);
    let (rank, size) = (health.rank, health.control.size);
    // Memory that an earlier team left behind cannot hold these words.
    let salt: [u64; 2] = bytemuck::cast(call.roster().id().to_bytes());
    let token = |writer: usize, owner: usize| (salt[0] ^ (writer << 8 | owner) as u64) | 1 << 63;
    let words_of = |owner: usize| state.address_on(owner) + offset as u64;
    let kept = Held::new(stream.platform(), state.clone());
    let copy_all = |local: &symgpu_hal::Buffer<u64>,
                    bytes: usize,
                    ends: &dyn Fn(usize, Address) -> (Address, Address)| {
        stream.enqueue(Usage::new().keep(&kept).touch(local.view()), |backend, raw| {
            (0..size).map(|peer| ends(peer, local.view().address() + (peer * bytes) as u64)).try_for_each(
                |(to, from)| {
                    // SAFETY: one end is within `local` and the other within a copy of `state`. The usage keeps both.
                    unsafe { backend.copy(raw, to, from, bytes, Direction::DeviceToDevice) }
                },
            )
        })?;
        factory.finish(stream)
    };

    let tokens = factory.upload(&Vec::from_iter((0..size).map(|owner| token(rank, owner))));
    call.agree(
        tokens.and_then(|tokens| {
            copy_all(&tokens, 8, &|peer, local| (words_of(peer) + 8 * rank as u64, local))
        }),
    )?;
    let found = stream.device().alloc(size * size).and_then(|found| {
        copy_all(&found, 8 * size, &|peer, local| (local, words_of(peer)))?;
        stream.download(&found)
    });
    call.agree(found.and_then(|found| match (0..size * size).find(|&at| found[at] != token(at % size, at / size)) {
        None => Ok(()),
        Some(at) => Err(Error::unsupported(format!(
            "a word that rank {} wrote to the memory of rank {} did not read back; check the IOMMU and PCIe ACS settings",
            health.name(at % size),
            health.name(at / size)
        ))),
    }))
}
