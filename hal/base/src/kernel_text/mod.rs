//! What can be told about device code from its text alone.

mod system_atomics;
mod variables;

pub use system_atomics::SystemAtomics;
pub use variables::has_variables;

use crate::error::{Error, ErrorKind, Result};

/// PTX without a byte-order mark or trailing NULs. It starts as no binary format does, so a driver takes it as text.
pub fn clean_ptx(ptx: &[u8]) -> Result<&[u8]> {
    let ptx = ptx.strip_prefix("\u{feff}".as_bytes()).unwrap_or(ptx);
    let text = &ptx[..ptx.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    let cause = match text.first() {
        None => "the PTX is empty",
        Some(_) if text.ends_with(b".ptx") && !text.contains(&b'\n') => {
            "this is a file's name; pass its text, from include_str! or fs::read"
        }
        Some(0xfe | 0xff) => "the PTX is in UTF-16; save it as UTF-8",
        Some(first) if text.contains(&0) || !(b"/.#".contains(first) || first.is_ascii_whitespace()) => {
            "this is not PTX text; pass PTX, or load a compiled image with Device::load_binary"
        }
        Some(_) => return Ok(text),
    };
    Err(Error::new(ErrorKind::InvalidKernel, cause))
}
