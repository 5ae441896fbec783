//! Choices that were timed on the user's machine, and their place in the disk cache.

use std::collections::BTreeMap;
use std::fmt::Write;

use symgpu_hal::extend::DiskCache;
use symgpu_hal::{Error, ErrorKind, Result};
use symgpu_team::Team;

use super::{Algorithm, BufferKind, Choice, Collective};

/// Raise it when the format changes, or when the kernels change so much that old timings mislead.
const VERSION: u32 = 1;

/// A table of [`Choice`]s by collective, kind of buffer and size, as `symgpu tune` makes it.
///
/// A call that it has no entry for takes the built-in choice. It holds only algorithms that reduce in rank order, so
/// results never depend on it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tuning(BTreeMap<[u8; 3], Choice>);

fn entry(collective: Collective, kind: BufferKind, bytes: usize) -> [u8; 3] {
    let size_class = usize::BITS - bytes.saturating_sub(1).leading_zeros();
    [collective as u8, kind as u8, size_class as u8]
}

impl Tuning {
    /// The collectives that have choices.
    pub const COLLECTIVES: &[Collective] = Collective::ALL.split_at(6).0;

    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the choice for calls whose larger buffer rounds up to the same power of two as `bytes`.
    ///
    /// A choice of [`Algorithm::Auto`], [`Algorithm::Multicast`] or [`Algorithm::Dma`] is ignored.
    pub fn set(&mut self, collective: Collective, kind: BufferKind, bytes: usize, choice: Choice) {
        if !matches!(choice.algorithm, Algorithm::Auto | Algorithm::Multicast | Algorithm::Dma) {
            self.0.insert(entry(collective, kind, bytes), choice);
        }
    }

    /// The choice for a call whose larger buffer has `bytes` bytes.
    pub fn get(&self, collective: Collective, kind: BufferKind, bytes: usize) -> Option<Choice> {
        self.0.get(&entry(collective, kind, bytes)).copied()
    }

    /// Gives every rank the table that rank 0 finds in its cache, or an empty one. Collective.
    pub(super) fn load(team: &Team) -> Result<Self> {
        let key = key(team)?;
        let found = (team.rank() == 0).then(|| cache().get(&key)).flatten();
        let texts = team.all_gather_bytes(&found.unwrap_or_default())?;
        Ok(texts.first().and_then(|text| Self::parse(str::from_utf8(text).ok()?)).unwrap_or_default())
    }

    /// Has rank 0 write the table to its cache. Collective.
    pub(super) fn save(&self, team: &Team) -> Result<()> {
        let (key, text) = (key(team)?, self.text().into_bytes());
        let is_saved = team.rank() != 0 || {
            cache().put(&key, &text);
            cache().get(&key) == Some(text)
        };
        let cause = "the table cannot be written to the cache; set SYMGPU_CACHE_DIR to a writable folder";
        team.agree(if is_saved { Ok(()) } else { Err(Error::new(ErrorKind::InvalidState, cause)) })
    }

    /// A line for each entry: collective, kind of buffer, largest size, algorithm, blocks and step.
    fn text(&self) -> String {
        let mut text = String::new();
        for (&[collective, kind, size_class], Choice { algorithm, blocks, step_bytes }) in &self.0 {
            let (collective, kind) =
                (Collective::ALL[usize::from(collective)], BufferKind::ALL[usize::from(kind)]);
            let bytes = 1_usize.checked_shl(size_class.into()).unwrap_or(usize::MAX);
            _ = writeln!(text, "{collective} {kind} {bytes} {algorithm} {blocks} {step_bytes}");
        }
        text
    }

    fn parse(text: &str) -> Option<Self> {
        let mut table = Self::new();
        for line in text.lines() {
            let [collective, kind, bytes, algorithm, blocks, step_bytes] =
                Vec::from_iter(line.split(' ')).try_into().ok()?;
            let (algorithm, blocks, step_bytes) =
                (algorithm.parse().ok()?, blocks.parse().ok()?, step_bytes.parse().ok()?);
            let choice = Choice { algorithm, blocks, step_bytes };
            table.set(collective.parse().ok()?, kind.parse().ok()?, bytes.parse().ok()?, choice);
        }
        Some(table)
    }
}

fn cache() -> DiskCache {
    DiskCache::named("collectives", VERSION)
}

/// What timings depend on: each rank's GPU, and how the ranks reach each other. Collective.
fn key(team: &Team) -> Result<Vec<u8>> {
    let info = team.device().info();
    let own = format!(
        "{} {} with {} multiprocessors for {} ranks, spinning {}, {:?} transport over {:?}\n",
        team.platform().name(),
        info.name,
        info.multiprocessors,
        team.ranks_on_card(),
        team.may_spin(),
        team.transport(),
        team.link_kind(),
    );
    let mut lines = team.all_gather_bytes(own.as_bytes())?;
    lines.sort();
    Ok(lines.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHOICE: Choice = Choice { algorithm: Algorithm::TwoShotPackets, blocks: 3, step_bytes: 4096 };

    #[test]
    fn an_entry_covers_the_sizes_above_half_of_its_own_and_survives_as_text() {
        let mut table = Tuning::new();
        table.set(Collective::AllReduce, BufferKind::Ordinary, 1000, CHOICE);
        table.set(Collective::Reduce, BufferKind::Symmetric, usize::MAX, CHOICE);
        let found =
            [512, 513, 1024, 1025].map(|bytes| table.get(Collective::AllReduce, BufferKind::Ordinary, bytes));
        assert_eq!(found, [None, Some(CHOICE), Some(CHOICE), None]);
        assert_eq!(Tuning::parse(&table.text()), Some(table));
    }

    #[test]
    fn text_cannot_bring_in_another_order_of_sums() {
        assert_eq!(Tuning::parse("all-reduce ordinary 1024 multicast 1 1"), Some(Tuning::new()));
        assert_eq!(Tuning::parse("all-reduce ordinary 1024 packets"), None);
    }
}
