//! The flags that say where ranks run.

use symgpu::{Backend, NodeTransport, Platform};

use crate::failure::Failure;

#[derive(clap::Args, Clone, Debug)]
pub struct Target {
    /// cuda, rocm or mock [default: SYMGPU_BACKEND, or the first GPU, or the mock]
    #[arg(long, value_name = "B")]
    pub backend: Option<Backend>,
    /// How many ranks
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    pub ranks: Option<u8>,
    /// Make each rank a process instead of a thread
    #[arg(long)]
    pub processes: bool,
    /// The devices that ranks take in turn, such as 0,2 [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = device_number)]
    pub devices: Vec<usize>,
    /// How ranks reach each other: auto, peer (device memory) or host (shared host memory)
    #[arg(long, value_name = "T", default_value = "auto")]
    pub transport: NodeTransport,
}

fn device_number(text: &str) -> Result<usize, &'static str> {
    text.trim().parse().map_err(|_| "list the devices' numbers with commas between, such as 0,2")
}

impl Target {
    /// Opens the backend, and says so if that is the mock for want of a GPU.
    pub fn open(&self) -> Result<(Backend, Platform), Failure> {
        let named = match self.backend {
            Some(backend) => Some(backend),
            None => Backend::from_environment().map_err(|error| Failure::Usage(error.to_string()))?,
        };
        let platform = match named {
            Some(backend) => backend.open()?,
            None => symgpu::platform_or_mock(|why| eprintln!("{}\nUsing the mock.", why.cause()))?,
        };
        let (name, count) = (platform.name(), platform.device_count());
        if let Some(device) = self.devices.iter().find(|&&device| device >= count) {
            return Err(Failure::Usage(format!(
                "--devices names {device}, but {name} has devices 0 to {}",
                count - 1
            )));
        }
        Ok((name.parse()?, platform))
    }
}
