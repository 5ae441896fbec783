//! Forming a team that spans machines: a team on each, and an engine between them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use symgpu_hal::extend::{Held, Serial};
use symgpu_hal::{Error, Platform, Result};

use crate::bootstrap::JOIN;
use crate::bootstrap::local_rank;
use crate::bootstrap::lockstep::in_subgroups;
use crate::errors::{blame, require_equal};
use crate::id::TeamId;
use crate::member::Member;
use crate::multinode::proxy::NetworkProxy;
use crate::multinode::transport::{Channel, Transport, WaitLimit};
use crate::multinode::vendor::Vendor;
use crate::multinode::{Hosts, MultiNode, machines_of, position_of};
use crate::options::{Engine, MAX_RANKS, TeamOptions, require_rank_in};
use crate::team::form::{Parent, TeamBuilder};
use crate::team::handle::Team;

/// What a rank says in a round of [`MultiNodeBuilder::link`].
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum LinkMessage {
    Offer {
        member: Member,
        checked: bool,
        engine: Engine,
        free_tag: u32,
        /// The vendor's engine's name with, from rank 0, the ids of two networks.
        vendor: Result<(String, Vec<Vec<u8>>)>,
    },
    Opened(Result<()>),
}

/// How many times [`MultiNodeBuilder::link`] gathers, unless one of them fails.
pub(crate) const ROUNDS: usize = 4;

/// The ranks of a spanning team to be, each with its team on its machine.
pub(crate) struct MultiNodeBuilder<'a> {
    /// Gives an error to all, or every rank's message.
    pub gather: &'a mut dyn FnMut(Result<LinkMessage>) -> Result<Vec<LinkMessage>>,
    /// A channel, and these ranks' numbers in it.
    pub channel: Option<(&'a Channel, &'a [usize])>,
    pub origin: (TeamId, Vec<usize>),
}

impl MultiNodeBuilder<'_> {
    pub fn link(self, node: Result<Team>) -> Result<Team> {
        let mine = node.as_ref().map_err(Error::clone).map(|node| offer(node, &self));
        let offers = (self.gather)(mine)?;
        let node = node?;
        let (mut members, mut engines, mut vendors) = (Vec::new(), Vec::new(), Vec::new());
        let (mut any_checked, mut first_tag) = (false, 0);
        for message in offers {
            let LinkMessage::Offer { member, checked, engine, free_tag, vendor } = message else { continue };
            (any_checked, first_tag) = (any_checked || checked, first_tag.max(free_tag));
            members.push(member);
            engines.push(format!("{engine:?}"));
            vendors.push(vendor.map_err(|error| blame(vendors.len(), &error)));
        }
        let (wanted, size) = (node.0.options.engine, members.len());
        let channel = self.channel.map(|(channel, ranks)| channel.part(ranks, first_tag));
        let vendor =
            vendors.into_iter().collect::<Result<Vec<_>>>().map(|mut vendors| vendors.swap_remove(0));
        let tries_vendor = vendor.is_ok() && wanted != Engine::Transport;

        let hosts =
            require_equal("the engine", engines, "choose the same on all ranks").and_then(|()| {
                match (&channel, &vendor) {
                    (_, Err(error)) if wanted == Engine::Vendor || channel.is_none() => {
                        Err(no_engine(error.cause()))
                    }
                    (None, _) if wanted == Engine::Transport => {
                        Err(no_engine("the team was not joined over a transport"))
                    }
                    (Some(channel), _) => Ok(Hosts::Transport(
                        channel.clone(),
                        NetworkProxy::start(node.device(), node.health(), channel, size)?,
                    )),
                    (None, vendor) => {
                        Ok(Hosts::Vendor(open_vendor(&node, vendor, 1, size)?, node.device().stream()?))
                    }
                }
            });
        // A network waits for all its ranks, so each is awaited only once all have said that they started it.
        (self.gather)(hosts.as_ref().map(|_| LinkMessage::Opened(Ok(()))).map_err(Error::clone))?;
        let hosts = hosts?;
        let hosts_are_ready = match &hosts {
            Hosts::Vendor(vendor, _) => vendor.await_ready(),
            Hosts::Transport(..) => Ok(()),
        };
        // With a transport to fall back on, the vendor's failure is only a vote against it.
        let may_fall_back = wanted == Engine::Auto && channel.is_some();
        let mut vote = |streams: Result<Option<Vendor>>| {
            let vote = streams.as_ref().map(|_| ()).map_err(Error::clone);
            let votes = (self.gather)(match vote {
                Err(error) if !may_fall_back => Err(error),
                vote => Ok(LinkMessage::Opened(vote)),
            })?;
            for message in votes {
                if let LinkMessage::Opened(Err(error)) = message {
                    tracing::warn!(%error, "the vendor's network engine could not be used, so the transport is");
                    return Ok(None);
                }
            }
            streams
        };
        let open = || tries_vendor.then(|| open_vendor(&node, &vendor, 0, size)).transpose();
        let streams = vote(hosts_are_ready.and_then(|()| open()))?;
        let streams = vote(streams.iter().try_for_each(Vendor::await_ready).map(|()| streams))?;
        let engine = match (&streams, vendor, &channel) {
            (None, _, Some(channel)) => channel.transport.name().to_owned(),
            (_, vendor, _) => vendor?.0,
        };
        let multi_node = MultiNode {
            machines: machines_of(members.iter().map(|member| &member.machine)),
            members,
            origin: self.origin,
            checked: any_checked,
            engine,
            hosts,
            streams,
            serial: Serial::new(),
        };
        Ok(Team(node.0.clone(), Some(Held::new(node.platform(), multi_node))))
    }
}

fn offer(node: &Team, builder: &MultiNodeBuilder<'_>) -> LinkMessage {
    let (backend, engine) = (node.platform().backend(), node.0.options.engine);
    let vendor = || {
        let name = backend.network_engine()?;
        if node.ranks_on_card() > 1 {
            return Err(Error::unsupported(format!("{name} needs a device for each rank of a machine")));
        }
        let needed =
            if node.health().name(node.rank()) != 0 { 0 } else { 1 + usize::from(builder.channel.is_none()) };
        Ok((name, (0..needed).map(|_| backend.network_id()).collect::<Result<_>>()?))
    };
    LinkMessage::Offer {
        member: node.members()[node.rank()].clone(),
        checked: node.is_checked(),
        engine,
        free_tag: builder.channel.map_or(0, |(channel, _)| channel.free_tag()),
        vendor: if engine == Engine::Transport { Ok(Default::default()) } else { vendor() },
    }
}

/// Starts to open one of the two networks, and does not wait for the other ranks.
fn open_vendor(
    node: &Team,
    offer: &Result<(String, Vec<Vec<u8>>)>,
    index: usize,
    size: usize,
) -> Result<Vendor> {
    let id =
        offer.as_ref().map_err(Error::clone)?.1.get(index).ok_or_else(|| no_engine("rank 0 made no id"))?;
    Vendor::open(node.device(), node.health(), id, size)
}

fn no_engine(reason: &str) -> Error {
    Error::unsupported(format!(
        "the team spans machines and has no engine between them ({reason}); join through MPI, or install the \
         vendor's collective library"
    ))
}

impl TeamOptions {
    /// Joins the ranks of `transport`, which may be on several machines, and keeps it if they are. Collective.
    #[track_caller]
    pub fn join_over(&self, platform: &Platform, transport: Arc<dyn Transport>) -> Result<Team> {
        platform.call(JOIN, || {
            platform.wait_for(&"the other ranks to join", self.timeout, || {
                Ok(transport.is_ready()?.then_some(()))
            })?;
            let (rank, size, channel) = (transport.rank(), transport.size(), Channel::new(transport));
            require_rank_in(rank, size, usize::MAX)?;
            let limit = WaitLimit { platform, timeout: self.timeout, interrupt: &|| Ok(()) };
            let builder = TeamBuilder {
                rank,
                size,
                names: &[],
                all_gather: &mut |bytes| channel.all_gather(&limit, bytes),
            };
            builder.form_anywhere(platform, self, Parent::new(), Some(&channel))
        })
    }
}

impl TeamBuilder<'_, '_> {
    /// Forms a team of ranks that may be on several machines.
    pub fn form_anywhere(
        mut self,
        platform: &Platform,
        options: &TeamOptions,
        parent: Parent,
        channel: Option<&Channel>,
    ) -> Result<Team> {
        let places = self.gather(options.machine_name().and_then(|machine| {
            Ok((machine, platform.name().to_owned(), TeamId::new()?, local_rank::from_environment()))
        }))?;
        require_equal(
            "the backend",
            places.iter().map(|place| &place.1),
            "choose the same one in every process",
        )?;
        let machines = machines_of(places.iter().map(|place| &place.0));
        machines.iter().try_for_each(|ranks| require_rank_in(0, ranks.len(), MAX_RANKS))?;
        let (machine, rank) = position_of(&machines, self.rank);
        let is_placed = local_rank::are_distinct(machines[machine].iter().map(|&rank| places[rank].3));
        let device = options.place(platform, rank, places[self.rank].3.filter(|_| is_placed));
        if machines.len() == 1 {
            return self.form(device, options, parent);
        }

        let (names, root, everyone) = (machines[machine].clone(), places[0].2, Vec::from_iter(0..self.size));
        let parent = Parent { origin: Some((root, names.clone())), names: Some(names.clone()), ..parent };
        let node = in_subgroups(self.all_gather, &names, |all_gather| {
            TeamBuilder { rank, size: names.len(), names: &names, all_gather }.form(device, options, parent)
        })?;
        let channel = channel.map(|channel| (channel, &everyone[..]));
        MultiNodeBuilder {
            gather: &mut |message| self.gather(message),
            channel,
            origin: (root, everyone.clone()),
        }
        .link(node)
    }
}
