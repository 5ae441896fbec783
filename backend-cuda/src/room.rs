//! Growing the driver's pools for streams and graphs ahead of need.
//!
//! One pool serves streams and the branches of executable graphs, and grows about every 42nd time. Another serves
//! graphs' kernels, and grows at every 4,096th. To grow one, the driver waits for all running kernels and blocks every
//! other thread's calls meanwhile, so a kernel that waits for one of those threads never ends.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use symgpu_driver::{undo, written};
use symgpu_hal::Result;
use symgpu_hal::raw::{Graphs, Launch, Modules, Ordinal, Priority, RawArguments, Streams};

use crate::Cuda;

/// What a stream takes of the first pool, and what a graph is taken to, as copies add branches.
pub(crate) const STREAM: usize = 1;
pub(crate) const GRAPH: usize = 4;

/// The room that is kept free. Twice as much is made, so that it is seldom made.
const SPARE: usize = 256;
const KERNELS_IN_A_FILLER: usize = 16;
const NOTHING: &str =
    ".version 7.0\n.target sm_50\n.address_size 64\n.visible .entry nothing()\n{\nret;\n}\n";

/// One device's use of the pools.
#[derive(Default)]
pub(crate) struct Room {
    taken: AtomicUsize,
    made: AtomicUsize,
}

impl Room {
    pub(crate) fn take(&self, amount: usize) {
        self.taken.fetch_add(amount, Relaxed);
    }

    pub(crate) fn give_back(&self, amount: usize) {
        self.taken.fetch_sub(amount, Relaxed);
    }

    pub(crate) fn is_short(&self) -> bool {
        self.taken.load(Relaxed) + SPARE > self.made.load(Relaxed)
    }
}

impl Cuda {
    /// Makes many graphs and destroys them. As many streams would do too, and take five times the memory.
    pub(crate) fn grow_pools(&self, device: Ordinal) -> Result<()> {
        let _current = self.enter_relaxed(device)?;
        let (api, room) = (&self.api, &self.card(device)?.room);
        // Counted first, so that a failure is not repeated for every stream.
        room.made.store(room.taken.load(Relaxed) + 2 * SPARE, Relaxed);
        // SAFETY: the kernel takes nothing and is never run, and each object is destroyed once, after its last use.
        unsafe {
            let module = self.load_module(device, NOTHING.as_bytes())?;
            let _unload = undo(|| self.unload_module(module));
            let (kernel, _) = self.kernel(module, "nothing")?;
            let stream = self.create_stream(device, Priority::Normal)?;
            let _destroy_stream = undo(|| self.destroy_stream(stream));

            self.begin_capture(stream)?;
            let launch =
                |_| self.launch(stream, kernel, &Launch::new(1, 1), RawArguments { bytes: &[], fields: &[] });
            let (captured, mut graph) = ((0..KERNELS_IN_A_FILLER).try_for_each(launch), null_mut());
            api.cuStreamEndCapture(stream.id as _, &mut graph)?;
            let _destroy_graph = undo(|| api.cuGraphDestroy(graph));
            captured?;

            let fill = |_| {
                let filler = written(|filler| api.cuGraphInstantiateWithFlags(filler, graph, 0))?;
                Ok(undo(move || api.cuGraphExecDestroy(filler)))
            };
            (0..2 * SPARE).map(fill).collect::<Result<Vec<_>>>().map(drop)
        }
    }
}
