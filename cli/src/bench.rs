//! `symgpu bench`.

use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;
use symgpu::{Algorithm, Backend, Collective, DataType, Job, Reduce, Team};
use symgpu_benches::{Op, Row, Series, Size, Sweep, plot};

use crate::failure::{Failure, Outcome, OutputFile};
use crate::peer::{Peer, PeerReport, side_by_side};
use crate::target::Target;
use crate::team::{self, placement, print};

#[derive(clap::Args)]
pub struct Args {
    /// all-reduce, reduce-scatter, all-gather, broadcast, reduce, all-to-all, all-to-all-v, send-receive, barrier,
    /// team-barrier, put-signal, heap-alloc, copy, dma-put-signal or dma-wake
    op: Op,
    #[command(flatten)]
    pub target: Target,
    /// The smallest size [default: 1K, or MAX if that is less]
    #[arg(short = 'b', long, value_name = "MIN")]
    minbytes: Option<Size>,
    /// The largest size [default: 32M, or 32K on the mock, or MIN if that is more]
    #[arg(short = 'e', long, value_name = "MAX")]
    maxbytes: Option<Size>,
    /// The step between sizes
    #[arg(short = 'f', long, value_name = "FACTOR", default_value_t = 2, value_parser = clap::value_parser!(u64).range(2..))]
    stepfactor: u64,
    /// The element type, such as f32, float, bf16 or int8
    #[arg(short = 'd', long, value_name = "DTYPE", default_value = "f32")]
    datatype: DataType,
    /// sum, mean, product, min or max
    #[arg(short = 'o', long = "op", value_name = "REDUCTION", default_value = "sum")]
    reduction: Reduce,
    /// Calls in each timed round [default: 100, or 10 past 32M]
    #[arg(short = 'n', long, value_name = "ITERS", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    iters: Option<u32>,
    /// Calls before the first round
    #[arg(short = 'w', long, value_name = "WARMUPS", default_value_t = 5, value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    warmup_iters: u32,
    /// Capture each round in a graph
    #[arg(long)]
    graph: bool,
    /// Replay the graphs of all ranks from one thread
    #[arg(long, requires = "graph", conflicts_with = "processes")]
    one_thread: bool,
    /// Force a collective's algorithm
    #[arg(long, value_name = "A", default_value = "auto")]
    algorithm: Algorithm,
    /// Give a collective ordinary buffers instead of symmetric ones
    #[arg(long)]
    ordinary: bool,
    /// Also time this library, which has NCCL's API. Several add up
    #[arg(long = "peer", value_name = "[NAME=]PATH")]
    peers: Vec<Peer>,
    /// Write the rows as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw latency and bandwidth against size, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Also draw this file's lines of bytes and microseconds, under its name. Several add up
    #[arg(long, value_name = "FILE", requires = "plot", value_parser = crate::beside::read)]
    beside: Vec<Series>,
}

#[derive(Serialize)]
struct Report {
    device: String,
    /// How the ranks were placed, in words.
    placement: String,
    rows: Vec<Row>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    peers: Vec<PeerReport>,
}

pub fn run(args: &Args) -> Outcome {
    if args.graph && !args.op.can_be_captured() {
        return Err(Failure::Usage(format!("{} cannot be captured; leave out --graph", args.op)));
    }
    if !args.peers.is_empty() && !matches!(args.op, Op::Collective(kind) if kind != Collective::Barrier) {
        return Err(Failure::Usage(format!("NCCL's API has no {}; leave out --peer", args.op)));
    }
    let (backend, platform) = args.target.open()?;
    if !args.peers.is_empty() && backend == Backend::Mock {
        return Err(Failure::Usage("a peer library needs a GPU; on the mock, leave out --peer".into()));
    }
    let sweep = args.sweep(backend)?;
    let job = if args.target.processes { Job::from_env()? } else { None };
    let reserve = |path: &Option<PathBuf>| {
        path.as_deref()
            .filter(|_| job.as_ref().is_none_or(|job| job.rank == 0))
            .map(OutputFile::reserve)
            .transpose()
    };
    let (json, svg) = (reserve(&args.json)?, reserve(&args.plot)?);

    let body = |team: &Team| compare(&sweep, &args.peers, team);
    team::on_ranks(&args.target, backend, &platform, body, |report| conclude(args, &report, json, svg))
}

/// Writes the files, and fails if any library's result was wrong.
fn conclude(args: &Args, report: &Report, json: Option<OutputFile>, svg: Option<OutputFile>) -> Outcome {
    json.iter().try_for_each(|file| file.write_json(report))?;
    let peers = report.peers.iter().map(|peer| (peer.name.as_str(), &peer.rows));
    let libraries: Vec<_> = [("symgpu", &report.rows)].into_iter().chain(peers).collect();
    if let Some(file) = svg {
        let points = |rows: &[Row]| Vec::from_iter(rows.iter().map(|row| (row.bytes, row.time_us)));
        let lines = libraries.iter().map(|(name, rows)| Series::new(*name, points(rows)));
        let title = format!("{} of {}. {}: {}", args.op, args.datatype, report.device, report.placement);
        file.write(&plot(&title, &Vec::from_iter(lines.chain(args.beside.iter().cloned()))))?;
    }
    for (name, rows) in libraries {
        if let wrong @ 1.. = rows.iter().map(|row| row.wrong).sum::<u64>() {
            return Err(Failure::Run(format!("{wrong} elements were wrong from {name}")));
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn sweep(&self, backend: Backend) -> Result<Sweep, Failure> {
        let min = self.minbytes.unwrap_or(Size(1 << 10).min(self.maxbytes.unwrap_or(Size(u64::MAX))));
        let usual_max = Size(if backend == Backend::Mock { 32 << 10 } else { 32 << 20 });
        let max = self.maxbytes.unwrap_or(if self.op == Op::DmaWake { min } else { usual_max.max(min) });
        if min > max {
            return Err(Failure::Usage(format!(
                "the smallest size, {min}, is larger than the largest, {max}"
            )));
        }
        let sizes = std::iter::successors(Some(min.0), |&size| {
            size.checked_mul(self.stepfactor).map(|next| next.max(1))
        });
        let mut sweep = Sweep::new(self.op, sizes.take_while(|&size| size <= max.0).collect());
        sweep.data_type = self.datatype;
        sweep.reduce = self.reduction;
        sweep.iterations = self.iters;
        sweep.warmups = self.warmup_iters;
        sweep.graph = self.graph;
        sweep.one_thread = self.one_thread;
        sweep.algorithm = self.algorithm;
        sweep.ordinary = self.ordinary;
        Ok(sweep)
    }
}

/// Runs the sweep with symgpu, and then with each peer.
fn compare(sweep: &Sweep, peers: &[Peer], team: &Team) -> symgpu::Result<Report> {
    let (device, rows) = (team.device().info().name.clone(), measure("symgpu", sweep, team)?);
    let mut report = Report { device, placement: placement(team), rows, peers: Vec::new() };
    for Peer { name, path } in peers {
        let mut sweep = sweep.clone();
        sweep.peer = Some(path.clone());
        report.peers.push(PeerReport { name: name.clone(), rows: measure(name, &sweep, team)? });
    }
    if !peers.is_empty() {
        side_by_side(&report.rows, &report.peers).iter().for_each(|line| print(team, line));
    }
    Ok(report)
}

/// Runs the sweep, and prints each row as it comes.
fn measure(library: &str, sweep: &Sweep, team: &Team) -> symgpu::Result<Vec<Row>> {
    let (mut rows, print) = (Vec::new(), |line: String| print(team, &line));
    let manner = match (sweep.graph, sweep.one_thread) {
        (true, true) => "in graphs that one thread replays",
        (true, false) => "in a graph",
        (false, _) => "eager",
    };
    print(format!("# {library} {}, {manner}. {}: {}", sweep.op, team.device().info().name, placement(team)));
    print(format!(
        "#{:>11} {:>12} {:>5} {:>7} {:>16} {:>10} {:>8} {:>8} {:>8} {:>7}",
        "size", "count", "type", "redop", "algorithm", "time", "algbw", "busbw", "membw", "#wrong"
    ));
    print(format!(
        "#{:>11} {:>12} {:>41} {:>8} {:>8} {:>8}",
        "(B)", "(elements)", "(us)", "(GB/s)", "(GB/s)", "(GB/s)"
    ));
    sweep.run(team, |row| {
        let Row { bytes, dtype, algorithm, time_us, wrong, ranks, .. } = &row;
        let rate = if sweep.op == Op::HeapAlloc { 0.0 } else { *bytes as f64 / time_us / 1e3 };
        let (bus, memory) = (rate * sweep.op.bus_factor(*ranks), rate * sweep.op.memory_factor(*ranks));
        let count = bytes / sweep.data_type.size() as u64;
        let reduce = if sweep.op.reduces() { sweep.reduce.to_string() } else { "none".into() };
        print(format!(
            "{bytes:>12} {count:>12} {dtype:>5} {reduce:>7} {algorithm:>16} {time_us:>10.2} {rate:>8.2} {bus:>8.2} \
             {memory:>8.1} {wrong:>7}"
        ));
        row.link_bytes.iter().for_each(|link| print(format!("# busiest link: {link} bytes")));
        row.idle_cpu.iter().for_each(|share| print(format!("# idle: {:.2}% of a core for each proxy thread", share * 100.0)));
        rows.push(row);
    })?;
    Ok(rows)
}
