//! The libraries that `symgpu bench --peer` runs beside symgpu.

use std::path::PathBuf;
use std::str::FromStr;

use serde::Serialize;
use symgpu_benches::Row;

/// A library with NCCL's API, as `NAME=PATH` or `PATH`.
#[derive(Clone)]
pub struct Peer {
    pub name: String,
    pub path: PathBuf,
}

impl FromStr for Peer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = text.split_once('=').filter(|(name, _)| !name.contains('/'));
        match named.unwrap_or((text.rsplit('/').next().unwrap_or(text), text)) {
            ("", _) | (_, "") => Err("give a library as PATH or NAME=PATH, such as NCCL=libnccl.so.2"),
            (name, path) => Ok(Self { name: name.into(), path: path.into() }),
        }
    }
}

#[derive(Serialize)]
pub struct PeerReport {
    pub name: String,
    pub rows: Vec<Row>,
}

/// The lines of a table with every library's time for each size, and each peer's time over symgpu's.
pub fn side_by_side(ours: &[Row], peers: &[PeerReport]) -> Vec<String> {
    let names: String = peers.iter().map(|peer| format!(" {:>14} {:>6}", peer.name, "ratio")).collect();
    let mut lines = vec![format!("#{:>11} {:>10}{names}", "size (B)", "symgpu")];
    for (index, row) in ours.iter().enumerate() {
        let times = peers.iter().map(|peer| peer.rows[index].time_us);
        let cells: String = times.map(|time| format!(" {time:>14.2} {:>6.2}", time / row.time_us)).collect();
        lines.push(format!("{:>12} {:>10.2}{cells}", row.bytes, row.time_us));
    }
    lines
}
