//! The device code that is built into the library.

use symgpu_hal::raw::Source;

include!(concat!(env!("OUT_DIR"), "/embedded.rs"));

/// The files of the device header, as include name and text. Kernels include `symgpu.cuh`.
pub fn headers() -> impl Iterator<Item = (&'static str, &'static str)> {
    HEADERS.iter().copied()
}

/// Source to compile at run time, which may `#include "symgpu.cuh"`.
pub fn source_with_header(name: impl Into<String>, text: impl Into<String>) -> Source {
    headers()
        .fold(Source::new(name, text), |source, (name, text)| source.header(name, text))
        .option("-std=c++17")
}

/// One file of the library's own kernels.
#[derive(Clone, Copy, Debug)]
pub struct DeviceCode {
    name: &'static str,
    text: &'static str,
    ptx: &'static str,
}

impl DeviceCode {
    /// All of the library's files.
    pub fn all() -> impl Iterator<Item = Self> {
        SOURCES.iter().filter_map(|&(file, text)| {
            let name = file.strip_suffix(".cu")?;
            let &(_, ptx) = PTX.iter().find(|(file, _)| file.strip_suffix(".ptx") == Some(name))?;
            Some(Self { name, text, ptx })
        })
    }

    /// The file's name, without its ending.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The PTX that was generated from it.
    pub fn ptx(&self) -> &'static str {
        self.ptx
    }

    /// The oldest target that runs the PTX, such as 70.
    pub fn ptx_target(&self) -> u32 {
        let target = self.ptx.lines().find_map(|line| line.strip_prefix(".target sm_"));
        target.and_then(|target| target.trim().parse().ok()).unwrap_or(u32::MAX)
    }

    /// Its source, with all that it includes.
    pub fn source(&self) -> Source {
        let private = SOURCES.iter().filter(|(file, _)| file.ends_with(".cuh"));
        let source = source_with_header(format!("{}.cu", self.name), self.text);
        private.fold(source, |source, &(name, text)| source.header(name, text))
    }
}
