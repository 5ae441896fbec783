//! Choosing an algorithm, and the one interface that all of them have.

use enum_dispatch::enum_dispatch;
use symgpu_hal::Result;

use super::bulk::{OneShot, TwoShot};
use super::dma::Dma;
use super::multicast::{InHardware, Multicast};
use super::packets::Packets;
use super::request::Request;
use super::session::Session;
use super::state::State;
use super::{Algorithm, Collective};

/// Packets win while all that a rank receives fits in this.
const PACKET_BYTES: usize = 256 << 10;
/// One shot saves ordinary buffers a copy, which pays while all that a rank reads fits in this.
const ONE_SHOT_BYTES: usize = 1 << 20;

#[enum_dispatch]
pub trait Enqueue {
    /// Queues this rank's part of the request.
    fn enqueue(&self, session: &Session<'_>, request: &Request<'_>) -> Result<()>;
}

#[enum_dispatch(Enqueue)]
pub enum Route {
    Packets,
    OneShot,
    TwoShot,
    Multicast,
    Dma,
}

impl Route {
    /// Ranks that agree on the request get the same answer.
    pub fn for_request(state: &State, forced: Algorithm, request: &Request<'_>) -> Self {
        let route = Self::choose(state, forced, request.collective, request.piece);
        // Between two ranks the switch saves no traffic.
        let may_improve =
            forced == Algorithm::Auto && state.layout.ranks > 2 && !matches!(route, Self::Packets(_));
        if may_improve && InHardware::of(state, request).is_some() { Multicast.into() } else { route }
    }

    /// The choice before the buffers are known.
    pub fn choose(state: &State, forced: Algorithm, collective: Collective, piece: usize) -> Self {
        let layout = &state.layout;
        let has_slices = !collective.scatters() && !collective.gathers();
        match forced {
            _ if piece == 0 => Packets.into(),
            Algorithm::Packets => Packets.into(),
            Algorithm::OneShot => OneShot.into(),
            Algorithm::TwoShot if has_slices => TwoShot.into(),
            Algorithm::Multicast if collective == Collective::AllReduce => Multicast.into(),
            Algorithm::Dma if collective.gathers() => Dma.into(),
            _ if piece <= layout.packet_capacity().min(PACKET_BYTES / layout.ranks) => Packets.into(),
            _ if has_slices && piece > ONE_SHOT_BYTES / layout.ranks => TwoShot.into(),
            _ => OneShot.into(),
        }
    }

    pub fn algorithm(&self) -> Algorithm {
        match self {
            Self::Packets(_) => Algorithm::Packets,
            Self::OneShot(_) => Algorithm::OneShot,
            Self::TwoShot(_) => Algorithm::TwoShot,
            Self::Multicast(_) => Algorithm::Multicast,
            Self::Dma(_) => Algorithm::Dma,
        }
    }
}
