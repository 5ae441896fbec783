//! Loaded device code.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use symgpu_base::error::{Error, ErrorKind, Result};
use symgpu_base::kernel_text::{SystemAtomics, clean_ptx, has_variables};

use crate::device::Device;
use crate::lifetime::Held;
use crate::platform::Platform;
use crate::raw::{Backend, KernelInfo, RawKernel, RawModule, Release, Source};

/// Device code, loaded on one device. Its kernels, and the work that runs them, keep it loaded.
///
/// A driver loads code only while no kernel runs, so loading waits until no work on the device waits for a peer. PTX
/// that is loaded already and has no variables needs no such wait, so ranks that share a GPU can run the same program.
///
/// ```
/// # use symgpu_hal::Launch;
/// # symgpu_mock::Mock::new().run_platform(|platform| {
/// # let stream = platform.device(0)?.stream()?;
/// const PTX: &str = ".version 7.0 .target sm_70 .address_size 64
///     .visible .entry set(.param .u64 to, .param .u32 value) {
///         .reg .u64 %to; .reg .u32 %value;
///         ld.param.u64 %to, [to]; ld.param.u32 %value, [value]; st.u32 [%to], %value; ret;
///     }";
/// let kernel = stream.device().load_ptx(PTX)?.kernel("set")?;
/// let word = stream.alloc::<u32>(1)?;
/// // SAFETY: the arguments match the kernel, which writes one word.
/// unsafe { stream.launch(&kernel, Launch::new(1, 1), &[&word, &7_u32]) }?;
/// assert_eq!(stream.download(&word)?, [7]);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("module {:#x} on device {}", self.0.raw.id, self.0.raw.device)]
pub struct Module(Held<Arc<Loaded>>);

pub(crate) struct Loaded {
    pub platform: Platform,
    raw: RawModule,
    /// Empty for a binary image. Few programs need it looked through, so that waits until one does.
    ptx: Box<[u8]>,
    system_atomics: OnceLock<SystemAtomics>,
    entries: Mutex<FxHashMap<String, Arc<Entry>>>,
}

pub(crate) struct Entry {
    pub name: String,
    pub raw: RawKernel,
    pub info: KernelInfo,
}

/// A kernel that is ready to [launch](crate::Stream::launch). Clones are cheap.
#[derive(Clone, derive_more::Debug)]
#[debug("kernel {} on device {}", self.entry.name, self.entry.raw.device)]
pub struct Kernel {
    pub(crate) module: Held<Arc<Loaded>>,
    pub(crate) entry: Arc<Entry>,
}

impl Device {
    /// Loads PTX text. A byte-order mark and trailing NULs are ignored.
    #[track_caller]
    pub fn load_ptx(&self, ptx: impl AsRef<[u8]>) -> Result<Module> {
        self.platform().call("Device::load_ptx", || {
            if self.info().ptx_target.is_none() {
                return Err(Error::unsupported(
                    "this device does not run PTX; use Device::compile on the source",
                ));
            }
            self.load_text(clean_ptx(ptx.as_ref())?)
        })
    }

    /// Loads an image that the vendor's compiler made for this device.
    ///
    /// # Safety
    ///
    /// The image is whole and well formed: drivers trust the sizes in its header.
    #[track_caller]
    pub unsafe fn load_binary(&self, image: &[u8]) -> Result<Module> {
        self.platform().call("Device::load_binary", || match image {
            [] => Err(Error::new(ErrorKind::InvalidKernel, "the image is empty")),
            // SAFETY: the caller's promise.
            _ => unsafe { self.load(image, SystemAtomics::default()) },
        })
    }

    /// Compiles source for this device and loads it. An error holds the compiler's log.
    #[track_caller]
    pub fn compile(&self, source: &Source) -> Result<Module> {
        self.platform().call("Device::compile", || {
            let _span = tracing::debug_span!("compile", source.name).entered();
            let image = self.platform().backend().compile(self.ordinal(), source)?;
            // SAFETY: the backend's own compiler made the image.
            unsafe { self.load(&image, SystemAtomics::of_source(&source.text, &source.headers)) }
        })
    }

    fn load_text(&self, ptx: &[u8]) -> Result<Module> {
        let (platform, known) = (self.platform(), self.extension::<LoadedTexts>());
        // Only a load that would otherwise wait pays for looking through the text.
        let find = || {
            let modules: Vec<_> = known.0.lock().iter().filter_map(Weak::upgrade).collect();
            modules.into_iter().find(|loaded| *loaded.ptx == *ptx)
        };
        let is_stateless = std::cell::LazyCell::new(|| !has_variables(ptx));
        let loaded = platform.when_quiet_unless(
            self.ordinal(),
            || find().filter(|_| *is_stateless),
            || {
                // SAFETY: `clean_ptx` gave this, so the driver takes it as text.
                let loaded = unsafe { self.load_now(ptx, None) }?;
                let mut texts = known.0.lock();
                texts.retain(|loaded| loaded.strong_count() > 0);
                texts.push(Arc::downgrade(&loaded));
                Ok(loaded)
            },
        )?;
        Ok(Module(Held::new(platform, loaded)))
    }

    /// # Safety
    ///
    /// As for [`load_binary`](Self::load_binary).
    unsafe fn load(&self, image: &[u8], system_atomics: SystemAtomics) -> Result<Module> {
        // SAFETY: the caller's promise.
        let loaded = self
            .platform()
            .when_quiet(self.ordinal(), || unsafe { self.load_now(image, Some(system_atomics)) })?;
        Ok(Module(Held::new(self.platform(), loaded)))
    }

    /// # Safety
    ///
    /// As for [`load_binary`](Self::load_binary). The device is quiet. `system_atomics` is `None` for PTX.
    unsafe fn load_now(&self, image: &[u8], system_atomics: Option<SystemAtomics>) -> Result<Arc<Loaded>> {
        let _span = tracing::debug_span!("load a module", bytes = image.len()).entered();
        let platform = self.platform().clone();
        // SAFETY: the caller's promise.
        let raw = unsafe { platform.backend().load_module(self.ordinal(), image) }?;
        let ptx = if system_atomics.is_none() { image.into() } else { Box::default() };
        let system_atomics = system_atomics.map_or_else(OnceLock::new, OnceLock::from);
        Ok(Arc::new(Loaded { platform, raw, ptx, system_atomics, entries: Mutex::default() }))
    }
}

/// A device's modules that were loaded from PTX. If it has no variables, nobody can tell two loads of it apart.
#[derive(Default)]
struct LoadedTexts(Mutex<Vec<Weak<Loaded>>>);

impl Module {
    /// The kernel with this name, which `extern "C"` keeps as it is in the source.
    #[track_caller]
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let Loaded { platform, raw, entries, .. } = &**self.0;
        platform.call("Module::kernel", || {
            let mut entries = entries.lock();
            let entry = match entries.get(name) {
                Some(entry) => entry.clone(),
                None => {
                    // SAFETY: `self` keeps the module.
                    let (raw, info) = unsafe { platform.backend().kernel(*raw, name) }?;
                    let entry = Arc::new(Entry { name: name.to_owned(), raw, info });
                    entries.insert(name.to_owned(), entry.clone());
                    entry
                }
            };
            Ok(Kernel { module: self.0.clone(), entry })
        })
    }
}

impl Kernel {
    pub(crate) fn has_system_atomics(&self) -> bool {
        self.module
            .system_atomics
            .get_or_init(|| SystemAtomics::of_ptx(&self.module.ptx))
            .contains(self.name())
    }

    /// Its name in the module.
    pub fn name(&self) -> &str {
        &self.entry.name
    }

    /// How many blocks of `threads` threads and this much dynamic shared memory fit on one multiprocessor.
    #[track_caller]
    pub fn blocks_per_multiprocessor(&self, threads: u32, shared_memory: usize) -> Result<u32> {
        let platform = &self.module.platform;
        platform.call("Kernel::blocks_per_multiprocessor", || match threads {
            0 => Err(Error::invalid("a block needs at least one thread")),
            // SAFETY: `self` keeps the module.
            _ => unsafe {
                platform.backend().blocks_per_multiprocessor(self.entry.raw, threads, shared_memory)
            },
        })
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: `Held` drops this once no kernel, queued work or graph uses the module.
        let unload = move |backend: &dyn Backend| unsafe { backend.unload_module(raw) };
        self.platform.release(Release::Module, raw.device, unload);
    }
}
