//! Gathering values and errors through a plain all-gather of bytes.

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use serde::de::DeserializeOwned;
use symgpu_hal::{Error, ErrorKind, Result};

use crate::bootstrap::{MAGIC, PROTOCOL};
use crate::errors::{blame, decode, encode, require_equal};

const MAX_MESSAGE: usize = 8 << 10;

/// Gathers equally many bytes from each rank, and returns them joined in rank order.
pub(crate) type AllGather<'a> = dyn FnMut(&[u8]) -> Result<Vec<u8>> + 'a;

/// The first thing that any version sends, so that versions can tell each other apart.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    protocol: u32,
    rank: u32,
    size: u32,
    /// Of the message that follows.
    length: u32,
}

/// Every rank's value, or the lowest rank's error.
pub(crate) fn gather_values<T: Serialize + DeserializeOwned>(
    all_gather: &mut AllGather<'_>,
    rank: usize,
    size: usize,
    outcome: Result<T>,
) -> Result<Vec<T>> {
    let outcome = outcome.map_err(|error| match error.cause().floor_char_boundary(MAX_MESSAGE / 8) {
        end if end < error.cause().len() => Error::new(error.kind(), &error.cause()[..end]),
        _ => error,
    });
    let mut message = encode(&outcome)?;
    let narrow = |number: usize| number.try_into().unwrap_or(u32::MAX);
    let header = Header {
        magic: MAGIC,
        protocol: PROTOCOL,
        rank: narrow(rank),
        size: narrow(size),
        length: narrow(message.len()),
    };
    let headers = all_gather(bytemuck::bytes_of(&header))?;
    let headers: Vec<_> =
        headers.chunks_exact(size_of::<Header>()).map(bytemuck::pod_read_unaligned).collect();
    check_headers(&headers, size)?;

    let longest = headers.iter().map(|header| header.length as usize).max().unwrap_or(1);
    message.resize(longest, b' ');
    let messages = all_gather(&message)?;
    if messages.len() != longest * size {
        return Err(garbled());
    }
    let outcomes = messages
        .chunks(longest)
        .enumerate()
        .map(|(rank, message)| decode::<Result<T>>((rank, message))?.map_err(|error| blame(rank, &error)));
    outcomes.collect()
}

pub(crate) fn garbled() -> Error {
    Error::invalid("the all-gather returned other bytes than it was given; join every rank's, in rank order")
}

fn check_headers(headers: &[Header], size: usize) -> Result<()> {
    if headers.iter().any(|header| header.magic != MAGIC) {
        return Err(garbled());
    }
    let protocols = headers.iter().map(|header| header.protocol);
    require_equal("the protocol version", protocols, "run one version of symgpu on all ranks")?;
    require_equal("the team's size", headers.iter().map(|header| header.size), "pass the same on all ranks")?;
    if headers.len() != size {
        let count = headers.len();
        return Err(Error::invalid(format!(
            "the all-gather has {count} ranks and the team {size}; make them equal"
        )));
    }
    if let Some((position, header)) =
        headers.iter().enumerate().find(|&(at, header)| header.rank as usize != at)
    {
        let cause = format!(
            "the all-gather's rank {position} calls itself rank {}; give each rank once, in the all-gather's order",
            header.rank
        );
        return Err(Error::new(ErrorKind::Mismatch, cause).with_rank(position));
    }
    let sane = |header: &Header| (1..=MAX_MESSAGE).contains(&(header.length as usize));
    if headers.iter().all(sane) { Ok(()) } else { Err(garbled()) }
}
