//! Rust closures that run on a stream, in place of a kernel.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use symgpu_hal::raw::{Address, Launch};
use symgpu_hal::{Error, Result};

use crate::work::DeviceMemory;

pub(crate) type StandIn = Arc<dyn Fn(&mut KernelCall<'_>) -> Result<()> + Send + Sync>;

/// One launch of a kernel that has a [stand-in](crate::Mock::stand_in).
///
/// Its accesses are checked as a kernel's are. One that is refused loses the device, and so does any error
/// that the stand-in returns.
pub struct KernelCall<'a> {
    pub(crate) launch: Launch,
    pub(crate) arguments: Vec<u8>,
    pub(crate) fields: Vec<Range<usize>>,
    pub(crate) memory: DeviceMemory<'a>,
}

impl KernelCall<'_> {
    /// The shape of the launch.
    pub fn launch(&self) -> &Launch {
        &self.launch
    }

    /// The argument at `index`. A buffer arrives as its address, a `u64`.
    pub fn argument<T: Pod>(&self, index: usize) -> Result<T> {
        let field = self.fields.get(index).and_then(|field| self.arguments.get(field.clone()));
        let bytes = field.ok_or_else(|| {
            Error::invalid(format!("there is no argument {index}: the launch has {}", self.fields.len()))
        })?;
        bytemuck::try_pod_read_unaligned(bytes).map_err(|_| {
            Error::invalid(format!("argument {index} has {} bytes, not {}", bytes.len(), size_of::<T>()))
        })
    }

    /// Reads `count` elements.
    pub fn read<T: Pod>(&mut self, address: Address, count: usize) -> Result<Vec<T>> {
        self.memory.read(address, count)
    }

    /// Writes elements.
    pub fn write<T: Pod>(&mut self, address: Address, values: &[T]) -> Result<()> {
        self.memory.write(address, values)
    }

    /// Stores a 64-bit word as a release at system scope, as a kernel does to set a signal.
    pub fn signal(&mut self, address: Address, value: u64) -> Result<()> {
        self.memory.signal(address, value)
    }
}

impl fmt::Debug for KernelCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KernelCall").field("launch", self.launch()).finish_non_exhaustive()
    }
}
