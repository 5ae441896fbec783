//! Named scratch memory with stable addresses.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::Mutex;
use symgpu_base::error::{Error, ErrorKind, Result};

use crate::allocator::{Allocation, Space, size_in_bytes};
use crate::device::Device;
use crate::memory::buffer::Buffer;

/// Scratch buffers by name. They grow during a warm-up pass, and never move once [frozen](Self::freeze).
///
/// Graphs that are captured after that share the same memory, however many there are.
///
/// ```no_run
/// # fn run(stream: &symgpu_hal::Stream) -> symgpu_hal::Result<()> {
/// let workspace = stream.device().workspace();
/// let step = |stream: &symgpu_hal::Stream| stream.fill(&mut workspace.buffer("scores", 4096)?, 0.0f32);
/// step(stream)?;
/// workspace.freeze();
/// stream.replay(&stream.capture(step)?)
/// # }
/// ```
pub struct Workspace {
    device: Device,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    buffers: BTreeMap<String, Arc<Allocation>>,
    is_frozen: bool,
}

impl State {
    /// The memory of `name`, if it is large enough. `None` lets the caller grow it.
    fn find(&self, name: &str, bytes: usize) -> Result<Option<Arc<Allocation>>> {
        let known = self.buffers.get(name);
        match known.filter(|memory| memory.bytes >= bytes) {
            None if self.is_frozen => Err(Error::new(
                ErrorKind::GrowthForbidden,
                format!(
                    "the workspace is frozen with {} bytes for '{name}', and the call needs {bytes}; warm up \
                     with the largest sizes",
                    known.map_or(0, |memory| memory.bytes)
                ),
            )),
            found => Ok(found.cloned()),
        }
    }
}

impl Device {
    /// An empty workspace.
    pub fn workspace(&self) -> Workspace {
        Workspace { device: self.clone(), state: Mutex::default() }
    }
}

impl Workspace {
    /// The first `len` elements of the buffer `name`. Asking again gives the same memory, so two uses of one
    /// name need ordering as two uses of one buffer do. Growing moves it and loses its values.
    #[track_caller]
    pub fn buffer<T: Pod>(&self, name: &str, len: usize) -> Result<Buffer<T>> {
        self.device.platform().call("Workspace::buffer", || {
            let bytes = size_in_bytes::<T>(len)?;
            if let Some(memory) = self.state.lock().find(name, bytes)? {
                return Ok(Buffer::from_allocation(memory, len));
            }
            let grown = self.device.pool(Space::Device).allocate(bytes, None)?;
            grown.label(name);
            // Another thread may have grown or frozen it meanwhile.
            let mut state = self.state.lock();
            let memory = state.find(name, bytes)?.unwrap_or(grown);
            state.buffers.insert(name.to_owned(), memory.clone());
            Ok(Buffer::from_allocation(memory, len))
        })
    }

    /// Ends the warm-up. From now on, a new name or a larger size is an [`ErrorKind::GrowthForbidden`].
    pub fn freeze(&self) {
        self.state.lock().is_frozen = true;
    }

    /// Each name, with the most bytes that were asked for.
    pub fn needs(&self) -> BTreeMap<String, usize> {
        self.state.lock().buffers.iter().map(|(name, memory)| (name.clone(), memory.bytes)).collect()
    }
}

impl fmt::Debug for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Workspace").field(&self.needs()).finish()
    }
}
