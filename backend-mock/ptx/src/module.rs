//! A PTX text, indexed.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use crate::error::{Error, ErrorKind, Result, excerpt};
use crate::index::{Index, Symbol};
use crate::{Kernel, decode, limits};

/// Where a `.global` or `.const` variable lies in its module's image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Variable {
    /// Its first byte.
    pub offset: usize,
    /// Its length in bytes.
    pub size: usize,
}

/// A place in the source from which the PTX was compiled.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SourceLocation {
    /// The file, as the compiler named it.
    pub file: String,
    /// The line, from 1.
    pub line: u32,
    /// The file and line of the function that was inlined there, if the instruction is from one.
    pub inlined: Option<(String, u32)>,
}

/// A PTX module whose kernels are decoded on first use. `Send` and `Sync`.
pub struct Module {
    text: String,
    index: Index,
    /// One for each of the index's functions.
    kernels: Vec<OnceLock<Result<Arc<Kernel>>>>,
}

impl Module {
    /// Reads the declarations of a PTX text, and skips the bodies of its functions.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        if let Some(kind) = binary_kind(bytes) {
            let message = format!("this is {kind}, which cannot be interpreted: pass PTX text (`nvcc -ptx`)");
            return Err(Error::new(ErrorKind::NotPtx, message));
        }
        if bytes.len() > limits::TEXT_BYTES {
            return Err(Error::limit("bytes of PTX", limits::TEXT_BYTES));
        }
        let mut bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        while let [rest @ .., 0] = bytes {
            bytes = rest;
        }
        // Comments and file names may be in any encoding.
        let text =
            str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes).into_owned(), str::to_owned);
        let index = Index::build(&text)?;
        let kernels = index.functions.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { text, index, kernels })
    }

    /// The number in `.target`: 70 for `sm_70`.
    pub fn target(&self) -> u32 {
        self.index.target
    }

    /// The names of its kernels, in the order of the text.
    pub fn kernel_names(&self) -> impl Iterator<Item = &str> {
        self.index
            .functions
            .iter()
            .filter(|function| function.is_runnable_kernel())
            .map(|function| &*function.name)
    }

    /// Decodes a kernel, once. If it cannot run, the error names the instruction and its line.
    pub fn kernel(&self, name: &str) -> Result<Arc<Kernel>, Error> {
        match self.index.symbols.get(name) {
            Some(&Symbol::Function(id)) if self.index.functions[id].is_runnable_kernel() => self.kernels[id]
                .get_or_init(|| decode::kernel(&self.text, &self.index, id).map(Arc::new))
                .clone(),
            _ => Err(self.no_such_kernel(name)),
        }
    }

    fn no_such_kernel(&self, name: &str) -> Error {
        let mut message = format!("the module has no kernel `{}`", excerpt(name));
        if let Some(mangled) =
            self.kernel_names().find(|known| known.starts_with("_Z") && known.contains(name))
        {
            message += &format!("; it has `{}`, so declare the kernel `extern \"C\"`", excerpt(mangled));
        } else {
            let known: Vec<_> = self.kernel_names().take(8).map(excerpt).collect();
            let more = if self.kernel_names().nth(8).is_some() { ", ..." } else { "" };
            message += &format!("; its kernels are [{}{more}]", known.join(", "));
        }
        Error::new(ErrorKind::NotFound, message)
    }

    /// Decodes every kernel, to list which can run and why the others cannot.
    ///
    /// The module keeps none of them: each has its own copy of the functions that it calls, so together they can be
    /// thousands of times larger than the text.
    pub fn survey(&self) -> impl Iterator<Item = (&str, Result<Arc<Kernel>, Error>)> {
        let kernels =
            self.index.functions.iter().enumerate().filter(|(_, function)| function.is_runnable_kernel());
        kernels.map(|(id, function)| {
            (&*function.name, decode::kernel(&self.text, &self.index, id).map(Arc::new))
        })
    }

    /// Bytes of `.global` and `.const` variables; often 0.
    pub fn variables_size(&self) -> usize {
        self.index.image.size()
    }

    /// The variables' initial bytes, for global memory at `base`, a multiple of 256.
    pub fn variables_image(&self, base: u64) -> Vec<u8> {
        self.index.image.bytes(base)
    }

    /// Finds a `.global` or `.const` variable.
    pub fn variable(&self, name: &str) -> Option<Variable> {
        match self.index.symbols.get(name)? {
            &Symbol::Global { offset, size } => {
                Some(Variable { offset: offset as usize, size: size as usize })
            }
            _ => None,
        }
    }

    /// The `.global` and `.const` variables, in no order.
    pub fn variables(&self) -> impl Iterator<Item = (&str, Variable)> {
        self.index.symbols.keys().filter_map(|name| Some((&**name, self.variable(name)?)))
    }

    /// The text of a line, trimmed, for reports. Takes time in proportion to the module.
    pub fn line_text(&self, line: u32) -> Option<&str> {
        self.text.lines().nth(line.checked_sub(1)? as usize).map(str::trim)
    }

    /// The source of a line, if the PTX has line information. Takes time in proportion to the module.
    pub fn source_location(&self, line: u32) -> Option<SourceLocation> {
        if self.index.files.is_empty() {
            return None;
        }
        let bodies = self.index.functions.iter().filter_map(|function| function.definition);
        let first = bodies.map(|start| start.line()).filter(|&start| start <= line).max()?;
        let lines = self.text.lines().take(line as usize).skip(first as usize);
        let directives =
            lines.filter_map(|text| text.trim_start().strip_prefix(".loc")?.strip_prefix([' ', '\t']));
        // Each place, with the line of the function itself that it was inlined at.
        let mut outermost = HashMap::new();
        let mut latest = None;
        for directive in directives {
            let Some(place) = position(directive).filter(|&[_, line, _]| line > 0) else { continue };
            let caller = directive.split_once("inlined_at").and_then(|(_, caller)| position(caller));
            let own = caller.map_or(place, |caller| outermost.get(&caller).copied().unwrap_or(caller));
            outermost.insert(place, own);
            latest = Some((own, place));
        }
        let named = |[file, line, _]: [u32; 3]| Some((self.index.files.get(&file.into())?.clone(), line));
        let (own, place) = latest?;
        let (file, line) = named(own)?;
        Some(SourceLocation { file, line, inlined: named(place).filter(|_| place != own) })
    }
}

/// The file, line and column with which `text` starts.
fn position(text: &str) -> Option<[u32; 3]> {
    let mut numbers =
        text.split([' ', '\t', ',']).filter(|word| !word.is_empty()).map(|word| word.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next().flatten().unwrap_or(0)])
}

impl fmt::Display for SourceLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)?;
        let Some((path, line)) = &self.inlined else { return Ok(()) };
        write!(f, ", in {}:{line}", path.rsplit('/').next().unwrap_or(path))
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module").field("kernels", &self.kernel_names().count()).finish_non_exhaustive()
    }
}

fn binary_kind(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x7f, b'E', b'L', b'F', ..] => Some("a cubin or another ELF file"),
        [0x50, 0xed, 0x55, 0xba, ..] | [0xb1, 0x43, 0x62, 0x46, ..] => Some("a fatbin"),
        [b'B', b'C', 0xc0, 0xde, ..] => Some("LLVM bitcode"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Some("UTF-16"),
        _ if bytes.starts_with(b"__CLANG_OFFLOAD_BUNDLE__") => Some("an offload bundle"),
        _ => None,
    }
}
