//! SDMA queues whose rings kernels write, through ROCr, the HSA runtime under HIP.

use std::ffi::c_void;
use std::ptr;
use std::sync::LazyLock;

use symgpu_driver::written;
use symgpu_hal::raw::{DmaQueues, Ordinal, RawDmaRing, Uuid};
use symgpu_hal::{Error, ErrorKind, Result};

use crate::Rocm;
use crate::device::pci_address;
use crate::runtime::Runtime;

/// Those whose packets `symgpu/sdma.cuh` writes.
const ARCHITECTURES: [&str; 2] = ["gfx90a", "gfx942"];

// `hsa_agent_info_t` and `hsa_amd_agent_info_t`.
const DEVICE_TYPE: u32 = 17;
const BUS_DEVICE_FUNCTION: u32 = 0xA006;
const PCI_DOMAIN: u32 = 0xA00F;
/// `HSA_DEVICE_TYPE_GPU`.
const GPU: u32 = 1;
// `hsa_queue_info_attribute_t`. The two pointers came with version 1.31 of AMD's interface.
const DOORBELL: u32 = 1;
const READ_POINTER: u32 = 15;
const WRITE_POINTER: u32 = 16;
/// `HSA_AMD_SDMA_ENGINE_ID_ANY`.
const ANY_ENGINE: u32 = u32::MAX;
/// `HSA_STATUS_ERROR_OUT_OF_RESOURCES`.
const OUT_OF_RESOURCES: i32 = 0x1008;

type Agent = u64;

/// The start of `hsa_queue_t`.
#[repr(C)]
struct Queue {
    kind: u32,
    features: u32,
    base_address: u64,
}

/// `hsa_amd_queue_create_desc_t`, for an SDMA queue.
#[repr(C)]
struct QueueDescriptor {
    version: u16,
    flags: u16,
    engine_type: [u8; 4],
    bytes: u32,
    priority: u32,
    callback: [usize; 2],
    queue: *mut Queue,
    engine: u32,
    reserved: [u32; 13],
}

const _: () = assert!(size_of::<QueueDescriptor>() == 96);

symgpu_driver::function_table! {
    struct Hsa;
    required {
        fn hsa_init();
        fn hsa_iterate_agents(visit: unsafe extern "C" fn(Agent, *mut c_void) -> i32, data: *mut c_void);
        fn hsa_agent_get_info(agent: Agent, attribute: u32, value: *mut u32);
        fn hsa_queue_destroy(queue: *mut Queue);
    }
    optional {
        fn hsa_amd_memory_get_preferred_copy_engine(to: Agent, from: Agent, mask: *mut u32);
        fn hsa_amd_queue_create(agent: Agent, descriptors: *mut QueueDescriptor, count: u32);
        fn hsa_amd_queue_get_info(queue: *mut Queue, attribute: u32, value: *mut u64);
    }
}

impl Hsa {
    fn get() -> Result<&'static Self> {
        // SAFETY: the library is ROCr, whose functions the table declares as `hsa.h` and `hsa_ext_amd.h` do.
        static LOADED: LazyLock<Result<Hsa>> = LazyLock::new(|| unsafe {
            let names = ["libhsa-runtime64.so.1".into()];
            let hsa = Hsa::resolve(&Runtime::load()?.companion("ROCr", "SYMGPU_HSA_LIBRARY", &names)?)?;
            hsa.hsa_init().map(|()| hsa)
        });
        LOADED.as_ref().map_err(Clone::clone)
    }

    fn failure(&self, call: &str, status: i32) -> Error {
        let (kind, cause) = match (call, status) {
            (_, OUT_OF_RESOURCES) => {
                (ErrorKind::LimitExceeded, "the GPU has no free SDMA queue; use fewer channels")
            }
            ("hsa_amd_queue_get_info", _) => {
                (ErrorKind::Unsupported, "this ROCr hides a queue's pointers; upgrade it")
            }
            _ => (ErrorKind::Driver, "ROCr refused"),
        };
        Error::new(kind, format!("{call} failed: {cause}")).with_vendor_code(status)
    }

    /// The one GPU at the device's PCI address, if this process sees it.
    fn agent(&self, device: Uuid) -> Result<Option<Agent>> {
        unsafe extern "C" fn collect(agent: Agent, agents: *mut c_void) -> i32 {
            // SAFETY: it is the vector below.
            unsafe { &mut *agents.cast::<Vec<Agent>>() }.push(agent);
            0
        }
        let (mut agents, mut found) = (Vec::<Agent>::new(), Vec::new());
        // SAFETY: `collect` runs only during the call.
        unsafe { self.hsa_iterate_agents(collect, (&raw mut agents).cast()) }?;
        for agent in agents {
            // SAFETY: each of these attributes has 32 bits.
            let get =
                |attribute| written(|value| unsafe { self.hsa_agent_get_info(agent, attribute, value) });
            if get(DEVICE_TYPE)? == GPU
                && (get(PCI_DOMAIN)?, get(BUS_DEVICE_FUNCTION)?) == pci_address(device)
            {
                found.push(agent);
            }
        }
        Ok(found.first().copied().filter(|_| found.len() == 1))
    }

    /// The engines that the kernel driver recommends for the link. Without any, ROCr takes all in turn.
    fn engines(&self, own: Agent, peer: Option<Agent>) -> Vec<u32> {
        // SAFETY: the call only writes its result.
        let ask =
            |peer| written(|mask| unsafe { self.hsa_amd_memory_get_preferred_copy_engine(peer, own, mask) });
        let mask = peer.filter(|&peer| peer != own).and_then(|peer| ask(peer).ok()).unwrap_or(0);
        if mask == 0 { vec![ANY_ENGINE] } else { (0..32).filter(|engine| mask >> engine & 1 != 0).collect() }
    }

    fn create_queue(&self, agent: Agent, engine: u32, bytes: usize) -> Result<*mut Queue> {
        // Version 1, in system memory, for an SDMA engine, at normal priority.
        let mut descriptor = QueueDescriptor {
            version: 1,
            flags: 0,
            engine_type: [1, 0, 0, 0],
            bytes: bytes as u32,
            priority: 1,
            callback: [0; 2],
            queue: ptr::null_mut(),
            engine,
            reserved: [0; _],
        };
        // SAFETY: there is one descriptor.
        unsafe { self.hsa_amd_queue_create(agent, &mut descriptor, 1) }.map(|()| descriptor.queue)
    }
}

// SAFETY: the defaults are ordinary copies and stream writes, and a ring's addresses are ROCr's own.
unsafe impl DmaQueues for Rocm {
    fn create_dma_ring(&self, device: Ordinal, peer: Uuid, bytes: usize) -> Result<RawDmaRing> {
        let info = self.describe(device)?;
        if !ARCHITECTURES.contains(&info.architecture.as_str()) {
            let (known, own) = (ARCHITECTURES.join(" and "), info.architecture);
            return Err(Error::unsupported(format!(
                "kernels can write SDMA packets on {known}, and not on {own}"
            )));
        }
        let hsa = Hsa::get()?;
        let unknown =
            || Error::unsupported(format!("ROCr has no single GPU at the address of device {device}"));
        let own = hsa.agent(info.uuid)?.ok_or_else(unknown)?;
        let mut queue = Err(unknown());
        for engine in hsa.engines(own, hsa.agent(peer)?) {
            queue = queue.or_else(|_| hsa.create_queue(own, engine, bytes));
        }
        let queue = queue?;
        // SAFETY: the queue is live until it is destroyed here, and each of these attributes has 64 bits.
        unsafe {
            let get = |attribute| written(|address| hsa.hsa_amd_queue_get_info(queue, attribute, address));
            let describe = || {
                Ok(RawDmaRing {
                    device,
                    id: queue as u64,
                    packets: (*queue).base_address,
                    read_pointer: get(READ_POINTER)?,
                    write_pointer: get(WRITE_POINTER)?,
                    doorbell: get(DOORBELL)?,
                })
            };
            describe().inspect_err(|_| _ = hsa.hsa_queue_destroy(queue))
        }
    }

    unsafe fn destroy_dma_ring(&self, ring: RawDmaRing) -> Result<()> {
        // SAFETY: the id is a live queue, by the caller's promise.
        unsafe { Hsa::get()?.hsa_queue_destroy(ring.id as *mut Queue) }
    }
}
