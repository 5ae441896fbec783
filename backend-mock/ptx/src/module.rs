//! A PTX text, indexed.

use std::sync::Arc;

use crate::{Error, Kernel};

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
}

/// A PTX module whose kernels are decoded on first use. `Send` and `Sync`.
#[derive(Debug)]
pub struct Module(());

impl Module {
    /// Reads the declarations of a PTX text, and skips the bodies of its functions.
    pub fn parse(_bytes: &[u8]) -> Result<Self, Error> {
        unimplemented!()
    }
    /// The number in `.target`: 70 for `sm_70`.
    pub fn target(&self) -> u32 {
        unimplemented!()
    }
    /// The names of its kernels, in the order of the text.
    pub fn kernel_names(&self) -> impl Iterator<Item = &str> {
        std::iter::empty()
    }
    /// Decodes a kernel, once. If it cannot run, the error names the instruction and its line.
    pub fn kernel(&self, _name: &str) -> Result<Arc<Kernel>, Error> {
        unimplemented!()
    }
    /// Decodes every kernel, to list which can run and why the others cannot.
    pub fn survey(&self) -> impl Iterator<Item = (&str, Result<Arc<Kernel>, Error>)> {
        self.kernel_names().map(|name| (name, self.kernel(name)))
    }
    /// Bytes of `.global` and `.const` variables; often 0.
    pub fn variables_size(&self) -> usize {
        unimplemented!()
    }
    /// The variables' initial bytes, for global memory at `base`, a multiple of 256.
    pub fn variables_image(&self, _base: u64) -> Vec<u8> {
        unimplemented!()
    }
    /// Finds a `.global` or `.const` variable.
    pub fn variable(&self, _name: &str) -> Option<Variable> {
        unimplemented!()
    }
    /// The text of a line, trimmed, for reports. Takes time in proportion to the module.
    pub fn line_text(&self, _line: u32) -> Option<&str> {
        unimplemented!()
    }
    /// The source of a line, if the PTX has line information. Takes time in proportion to the module.
    pub fn source_location(&self, _line: u32) -> Option<SourceLocation> {
        unimplemented!()
    }
}
