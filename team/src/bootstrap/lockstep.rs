//! All-gathers within subgroups, through the all-gather of the whole group.
//!
//! Each subgroup's all-gather is a round in which all ranks take part, also those that have finished or are in no
//! subgroup. So forming a subgroup needs no new connection, and a rank that can open none can still say why.

use symgpu_hal::Result;

use crate::bootstrap::gather::{AllGather, garbled};

/// In place of a length, from a rank that has nothing more to send.
const FINISHED: u32 = u32::MAX;

/// Runs `body` with the all-gather of `subgroup`, which lists ranks of the whole group. All ranks call it, and it
/// returns when every body has. The ranks of a subgroup make equally many all-gathers.
pub(crate) fn in_subgroups<T>(
    all_gather: &mut AllGather<'_>,
    subgroup: &[usize],
    body: impl FnOnce(&mut AllGather<'_>) -> T,
) -> Result<T> {
    let mut health = Ok(());
    let result = body(&mut |bytes| {
        let all = round(all_gather, Some(bytes)).inspect_err(|error| health = Err(error.clone()))?;
        let parts = subgroup.iter().map(|&rank| all.get(rank)?.as_deref());
        Ok(parts.collect::<Option<Vec<_>>>().ok_or_else(garbled)?.concat())
    });
    health?;
    while round(all_gather, None)?.iter().any(Option::is_some) {}
    Ok(result)
}

/// Every rank's message, whose lengths may differ.
fn round(all_gather: &mut AllGather<'_>, mine: Option<&[u8]>) -> Result<Vec<Option<Vec<u8>>>> {
    let lengths = all_gather(&mine.map_or(FINISHED, |mine| mine.len() as u32).to_le_bytes())?;
    let length = |bytes: &[u8; 4]| Some(u32::from_le_bytes(*bytes)).filter(|&length| length != FINISHED);
    let lengths: Vec<_> = lengths.as_chunks().0.iter().map(length).collect();
    let Some(&longest) = lengths.iter().flatten().max() else { return Ok(Vec::new()) };
    let mut padded = mine.unwrap_or_default().to_vec();
    padded.resize(longest.max(1) as usize, 0);
    let all = all_gather(&padded)?;
    let messages = all.chunks_exact(padded.len()).zip(lengths);
    Ok(messages.map(|(message, length)| Some(message[..length? as usize].to_vec())).collect())
}
