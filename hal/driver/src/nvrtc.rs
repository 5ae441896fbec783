//! Run-time compilers. The vendors' libraries have one C interface under different names.

use std::ffi::{CStr, CString, c_char, c_void};

use crate::{Library, c_string, text_of, undo};
use symgpu_hal::extend::DiskCache;
use symgpu_hal::raw::Source;
use symgpu_hal::{Error, ErrorKind, Result};

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, i32, Strings, Strings) -> i32;

/// How a library spells the compiler's functions.
#[derive(Clone, Copy, Debug)]
pub struct CompilerSymbols<'a> {
    prefix: &'a str,
    output: &'a str,
}

impl<'a> CompilerSymbols<'a> {
    /// Functions named `{prefix}CreateProgram` and so on, with the image in `{prefix}Get{output}`.
    pub fn new(prefix: &'a str, output: &'a str) -> Self {
        Self { prefix, output }
    }
}

/// A pair of functions that give a buffer's size and its bytes.
#[derive(Debug)]
struct Getter {
    size: unsafe extern "C" fn(Program, *mut usize) -> i32,
    bytes: unsafe extern "C" fn(Program, *mut u8) -> i32,
}

impl Getter {
    unsafe fn resolve(library: &Library, name: &str) -> Result<Self> {
        // SAFETY: the caller vouches for the library.
        unsafe {
            Ok(Self { size: library.function(&format!("{name}Size"))?, bytes: library.function(name)? })
        }
    }

    unsafe fn read(&self, program: Program) -> Result<Vec<u8>, i32> {
        let mut size = 0;
        // SAFETY: the program is live, and the buffer has the size that the library asked for.
        unsafe {
            status((self.size)(program, &mut size))?;
            let mut bytes = vec![0; size + 1];
            status((self.bytes)(program, bytes.as_mut_ptr()))?;
            bytes.truncate(size);
            Ok(bytes)
        }
    }
}

/// Editors on Windows start a file with a byte-order mark, which these compilers refuse in text from memory.
fn without_mark(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

fn status(code: i32) -> Result<(), i32> {
    if code == 0 { Ok(()) } else { Err(code) }
}

/// A compiler from [`Source`] to a module's image, with its results cached on disk.
#[derive(Debug)]
pub struct Compiler {
    create: Create,
    compile: unsafe extern "C" fn(Program, i32, Strings) -> i32,
    destroy: unsafe extern "C" fn(*mut Program) -> i32,
    describe: unsafe extern "C" fn(i32) -> *const c_char,
    log: Getter,
    image: Getter,
    identity: String,
    cache: DiskCache,
}

impl Compiler {
    /// Finds the functions. `release` is whatever tells this build from another beyond its own version.
    ///
    /// # Safety
    ///
    /// The library's functions of these names have the usual signatures.
    pub unsafe fn new(library: &Library, symbols: CompilerSymbols<'_>, release: &str) -> Result<Self> {
        let CompilerSymbols { prefix, output } = symbols;
        let named = |name: &str| format!("{prefix}{name}");
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the caller vouches for the signatures.
        unsafe {
            let version: unsafe extern "C" fn(*mut i32, *mut i32) -> i32 =
                library.function(&named("Version"))?;
            version(&mut major, &mut minor);
            Ok(Self {
                create: library.function(&named("CreateProgram"))?,
                compile: library.function(&named("CompileProgram"))?,
                destroy: library.function(&named("DestroyProgram"))?,
                describe: library.function(&named("GetErrorString"))?,
                log: Getter::resolve(library, &named("GetProgramLog"))?,
                image: Getter::resolve(library, &format!("{prefix}Get{output}"))?,
                identity: format!("{prefix} {output} {major}.{minor} {release} {}", library.path()),
                cache: DiskCache::named("kernels", 1),
            })
        }
    }

    /// Compiles `source` with the backend's `options` before its own. A failure holds the compiler's log.
    pub fn compile(&self, source: &Source, options: &[String]) -> Result<Vec<u8>> {
        let key = is_self_contained(source).then(|| self.key(source, options));
        if let Some(image) = key.as_ref().and_then(|key| self.cache.get(key)) {
            return Ok(image);
        }
        let _span = tracing::info_span!("compile", source = source.name).entered();
        let image = self.run(source, options)?;
        if let Some(key) = key {
            self.cache.put(&key, &image);
        }
        Ok(image)
    }

    fn key(&self, source: &Source, options: &[String]) -> Vec<u8> {
        let Source { name, text, headers, options: own, .. } = source;
        format!("{:?}", (&self.identity, options, own, name, text, headers)).into_bytes()
    }

    fn run(&self, source: &Source, options: &[String]) -> Result<Vec<u8>> {
        let name = c_string("the source's name", &source.name)?;
        let text = c_string("the source", without_mark(&source.text))?;
        let names = CStrings::new("a header's name", source.headers.iter().map(|(name, _)| name))?;
        let headers = CStrings::new("a header", source.headers.iter().map(|(_, text)| without_mark(text)))?;
        let options = CStrings::new("an option", options.iter().chain(&source.options))?;
        let failed = |code, log: &str| self.failure(&source.name, code, log);

        let mut program = std::ptr::null_mut();
        // SAFETY: all strings outlive the program, which is destroyed once, after its last use.
        unsafe {
            let (text, name) = (text.as_ptr(), name.as_ptr());
            status((self.create)(&mut program, text, name, names.len(), headers.array(), names.array()))
                .map_err(|code| failed(code, ""))?;
            let _destroy = undo(move || {
                let mut program = program;
                (self.destroy)(&mut program);
                Ok(())
            });
            status((self.compile)(program, options.len(), options.array()))
                .map_err(|code| failed(code, &text_of(&self.log.read(program).unwrap_or_default())))?;
            let image = self.image.read(program).map_err(|code| failed(code, ""))?;
            if image.is_empty() {
                let cause =
                    format!("{} compiled to no code; remove options that change the target", source.name);
                return Err(Error::new(ErrorKind::InvalidKernel, cause));
            }
            Ok(image)
        }
    }

    fn failure(&self, name: &str, code: i32, log: &str) -> Error {
        // SAFETY: the library returns a static string or null for a status of its own.
        let described = unsafe { (self.describe)(code).as_ref().map(|text| CStr::from_ptr(text)) };
        let described = described.map_or("unknown status".into(), CStr::to_string_lossy);
        let cause = format!("{name} did not compile ({described})\n{log}");
        Error::new(ErrorKind::InvalidKernel, cause.trim_end()).with_vendor_code(code)
    }
}

/// Whether the result depends on no file but the compiler's own, so that a cached one cannot be stale.
fn is_self_contained(source: &Source) -> bool {
    let is_plain = |option: &String| {
        ["-D", "-U", "-O", "-W", "-std=", "--std=", "--use_fast_math", "-ffast-math", "-ffp-contract="]
            .iter()
            .any(|prefix| option.starts_with(prefix))
    };
    let is_given = |name: &str| source.headers.iter().any(|(given, _)| given == name);
    let is_known = |operand: &str| match operand.split_at_checked(1) {
        Some(("\"", rest)) => rest.split('"').next().is_some_and(is_given),
        Some(("<", rest)) => !rest.starts_with(['/', '.']),
        _ => false,
    };
    let texts = source.headers.iter().map(|(_, text)| text).chain([&source.text]);
    let mut includes = texts
        .flat_map(|text| text.lines())
        .filter_map(|line| line.trim_start().strip_prefix('#')?.trim_start().strip_prefix("include"));
    source.options.iter().all(is_plain) && includes.all(|operand| is_known(operand.trim_start()))
}

/// An array of C strings.
struct CStrings {
    _owners: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStrings {
    fn new(what: &str, texts: impl Iterator<Item = impl AsRef<str>>) -> Result<Self> {
        let owners = texts.map(|text| c_string(what, text.as_ref())).collect::<Result<Vec<_>>>()?;
        Ok(Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners })
    }

    fn len(&self) -> i32 {
        self.pointers.len().try_into().unwrap_or(i32::MAX)
    }

    fn array(&self) -> Strings {
        if self.pointers.is_empty() { std::ptr::null() } else { self.pointers.as_ptr() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sources_that_read_no_file_are_cached() {
        let source = |text: &str| Source::new("a.cu", text).header("given.h", "#include <stdint.h>");
        assert!(is_self_contained(&source("#include \"given.h\"").option("-DWIDTH=4")));
        assert!(!is_self_contained(&source(" # include \"other.h\"")));
        assert!(!is_self_contained(&source("#include </tmp/other.h>")));
        assert!(!is_self_contained(&source("#include COMPUTED")));
        assert!(!is_self_contained(&source("").header("second.h", "#include \"other.h\"")));
        assert!(!is_self_contained(&source("#include <other.h>").option("-I/tmp")));
    }
}
