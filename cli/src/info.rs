//! `symgpu info`.

use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;
use symgpu::{Backend, DeviceInfo, Link, LinkKind};

use crate::failure::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Show only this backend, and fail if it is absent
    #[arg(long, value_name = "B")]
    backend: Option<Backend>,
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    backends: Vec<BackendReport>,
}

#[derive(Serialize)]
struct BackendReport {
    name: &'static str,
    available: bool,
    version: Option<String>,
    reason: Option<String>,
    devices: Vec<DeviceInfo>,
    /// A row for each device, with its link to each device.
    links: Vec<Vec<Link>>,
}

pub fn run(args: &Args) -> Outcome {
    let shown = Backend::ALL.iter().filter(|&&backend| args.backend.is_none_or(|named| named == backend));
    let report = Report { version: env!("CARGO_PKG_VERSION"), backends: shown.copied().map(probe).collect() };
    let mut out = io::stdout().lock();
    if args.json {
        serde_json::to_writer_pretty(&mut out, &report).map_err(io::Error::from)?;
        writeln!(out)?;
    } else {
        report.backends.iter().try_for_each(|backend| print(&mut out, backend))?;
    }
    let any_available = report.backends.iter().any(|backend| backend.available);
    Ok(if any_available { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn probe(backend: Backend) -> BackendReport {
    let found = backend.open().and_then(|platform| {
        let devices =
            (0..platform.device_count()).map(|ordinal| Ok(platform.device(ordinal)?.info().clone()));
        let row = |device| (0..platform.device_count()).map(|peer| platform.link(device, peer)).collect();
        let links = (0..platform.device_count()).map(row).collect::<symgpu::Result<_>>()?;
        Ok((platform.version(), devices.collect::<symgpu::Result<_>>()?, links))
    });
    let (version, reason, devices, links) = match found {
        Ok((version, devices, links)) => (Some(version), None, devices, links),
        Err(error) => (None, Some(error.cause().to_owned()), Vec::new(), Vec::new()),
    };
    BackendReport { name: backend.name(), available: reason.is_none(), version, reason, devices, links }
}

fn print(out: &mut impl Write, backend: &BackendReport) -> io::Result<()> {
    match &backend.reason {
        Some(reason) => writeln!(out, "{}: unavailable: {reason}", backend.name)?,
        None => writeln!(out, "{}: {}", backend.name, backend.version.as_deref().unwrap_or_default())?,
    }
    for (ordinal, device) in backend.devices.iter().enumerate() {
        let DeviceInfo { name, architecture, multiprocessors, uuid, .. } = device;
        let gibibytes = device.total_memory as f64 / f64::from(1 << 30);
        let multicast = if device.multicast { "hardware" } else { "emulated" };
        writeln!(
            out,
            "  {ordinal}: {name}, {architecture}, {multiprocessors} SMs, {gibibytes:.1} GiB, {multicast} multicast, {uuid}"
        )?;
    }
    if backend.links.len() > 1 { print_links(out, &backend.links) } else { Ok(()) }
}

fn print_links(out: &mut impl Write, links: &[Vec<Link>]) -> io::Result<()> {
    let cell = |link: &Link| match (link.kind, link.peer_access, link.native_atomics) {
        (LinkKind::Same, ..) => "-".to_owned(),
        (kind, true, true) => format!("{kind}+PA"),
        (kind, true, false) => format!("{kind}+P"),
        (kind, false, _) => kind.to_string(),
    };
    let columns = |cells: Vec<String>| cells.iter().map(|cell| format!(" {cell:>10}")).collect::<String>();
    writeln!(out, "  links from each row to each column (P: peer access, A: native atomics)")?;
    writeln!(out, "     {}", columns((0..links.len()).map(|peer| peer.to_string()).collect()))?;
    for (device, row) in links.iter().enumerate() {
        writeln!(out, "  {device:>3}{}", columns(row.iter().map(cell).collect()))?;
    }
    Ok(())
}
