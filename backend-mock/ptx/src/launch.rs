//! One launch of a kernel: what its blocks have in common.

use std::sync::Arc;

use crate::limits::SHARED_BYTES;
use crate::{Block, Error, ErrorKind, Kernel};

const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
const MAX_THREADS: u64 = 1024;

/// The shape of a launch, and the addresses that the machine supplies.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LaunchConfig {
    /// `gridDim`.
    pub grid: [u32; 3],
    /// `blockDim`.
    pub block: [u32; 3],
    /// Bytes of `extern __shared__` memory.
    pub dynamic_shared_bytes: u32,
    /// Where the machine put [`Module::variables_image`](crate::Module::variables_image).
    pub variables_base: u64,
    /// For a cooperative launch, the address of [`Launch::GRID_WORKSPACE_BYTES`] zeroed bytes of global
    /// memory; otherwise 0, and a grid-wide sync traps as it does on a GPU.
    pub grid_workspace: u64,
    /// `%nsmid`. Blocks take their `%smid` in turn.
    pub multiprocessors: u32,
}

impl LaunchConfig {
    /// A launch with no dynamic shared memory and no module variables, on one multiprocessor.
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self {
            grid,
            block,
            dynamic_shared_bytes: 0,
            variables_base: 0,
            grid_workspace: 0,
            multiprocessors: 1,
        }
    }
}

/// A checked launch. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Launch {
    pub(crate) kernel: Arc<Kernel>,
    pub(crate) config: LaunchConfig,
    pub(crate) parameters: Arc<[u8]>,
}

impl Launch {
    /// The size of [`LaunchConfig::grid_workspace`].
    pub const GRID_WORKSPACE_BYTES: usize = 16;

    /// Checks the shape against CUDA's limits and the kernel's launch bounds. `parameters` is laid out as
    /// [`Kernel::parameters`] says. Whether a device has that much shared memory is the machine's to check.
    pub fn new(kernel: Arc<Kernel>, config: LaunchConfig, parameters: &[u8]) -> Result<Self, Error> {
        let launch = Self { kernel, config, parameters: parameters.into() };
        match launch.objection() {
            None => Ok(launch),
            Some(why) => {
                let name = launch.kernel.name();
                Err(Error::new(ErrorKind::InvalidLaunch, format!("cannot launch `{name}`: {why}")))
            }
        }
    }

    fn objection(&self) -> Option<String> {
        let LaunchConfig { grid, block, .. } = self.config;
        let fits = |shape: [u32; 3], max: [u32; 3]| (0..3).all(|axis| (1..=max[axis]).contains(&shape[axis]));
        if !fits(grid, MAX_GRID) {
            return Some(format!("the grid {grid:?} must lie between [1, 1, 1] and {MAX_GRID:?}"));
        }
        if !fits(block, MAX_BLOCK) {
            return Some(format!("the block {block:?} must lie between [1, 1, 1] and {MAX_BLOCK:?}"));
        }
        let max_threads = self.kernel.max_threads().map_or(MAX_THREADS, |max| MAX_THREADS.min(max.into()));
        if u64::from(self.threads_per_block()) > max_threads {
            return Some(format!("the block {block:?} has more than the {max_threads} threads it allows"));
        }
        if let Some(required) = self.kernel.required_block().filter(|&required| required != block) {
            return Some(format!("it requires the block {required:?}, not {block:?}"));
        }
        if self.shared_bytes() as u64 > SHARED_BYTES {
            let bytes = self.shared_bytes();
            return Some(format!("{bytes} bytes of shared memory are past the limit of {SHARED_BYTES}"));
        }
        let (given, wanted) = (self.parameters.len(), self.kernel.parameter_bytes());
        (given != wanted).then(|| format!("it takes {wanted} bytes of parameters, and got {given}"))
    }

    /// The kernel.
    pub fn kernel(&self) -> &Arc<Kernel> {
        &self.kernel
    }

    /// The shape.
    pub fn config(&self) -> &LaunchConfig {
        &self.config
    }

    /// Blocks in the grid.
    pub fn block_count(&self) -> u64 {
        self.config.grid.iter().map(|&extent| u64::from(extent)).product()
    }

    /// Threads in each block.
    pub fn threads_per_block(&self) -> u32 {
        self.config.block.iter().product()
    }

    /// Static and dynamic shared memory of each block.
    pub fn shared_bytes(&self) -> usize {
        self.kernel.static_shared_bytes().saturating_add(self.config.dynamic_shared_bytes as usize)
    }

    /// Makes block number `index` (x fastest, below [`block_count`](Self::block_count)). A warp holds its
    /// registers only from its first instruction to its last.
    pub fn block(&self, index: u64) -> Block {
        Block::new(self.clone(), index)
    }
}
