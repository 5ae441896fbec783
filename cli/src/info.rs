//! `symgpu info`.

use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;
use symgpu::{Backend, DeviceInfo};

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
        Ok((platform.version(), devices.collect::<symgpu::Result<_>>()?))
    });
    let (version, reason, devices) = match found {
        Ok((version, devices)) => (Some(version), None, devices),
        Err(error) => (None, Some(error.cause().to_owned()), Vec::new()),
    };
    BackendReport { name: backend.name(), available: reason.is_none(), version, reason, devices }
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
    Ok(())
}
