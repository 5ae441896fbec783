//! Sizes as nccl-tests writes them.

use std::fmt;
use std::str::FromStr;

use symgpu::{Error, Result};

const UNITS: [(char, u32); 4] = [('T', 40), ('G', 30), ('M', 20), ('K', 10)];

/// A number of bytes, such as `1K`, `1.5M` or `256MiB`. Every unit is a power of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let upper = text.trim().to_ascii_uppercase();
        let bare = upper.strip_suffix("IB").or(upper.strip_suffix('B')).unwrap_or(&upper);
        let with_unit = UNITS.iter().find_map(|&(unit, shift)| Some((bare.strip_suffix(unit)?, shift)));
        let (number, shift) = with_unit.unwrap_or((bare, 0));
        let bytes = number.trim().parse::<f64>().map(|number| number * (1u64 << shift) as f64);
        match bytes {
            Ok(bytes) if (0.0..=(1u64 << 50) as f64).contains(&bytes) => Ok(Self(bytes as u64)),
            _ => Err(Error::invalid(format!(
                "{text:?} is not a size from 0 to 1024T, such as 4096, 1K or 256M"
            ))),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match UNITS.iter().find(|&&(_, shift)| self.0 > 0 && self.0.trailing_zeros() >= shift) {
            Some((unit, shift)) => write!(f, "{}{unit}", self.0 >> shift),
            None => self.0.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_write_them() {
        for (text, bytes) in
            [("0", 0), ("8B", 8), ("1k", 1024), ("1.5M", 3 << 19), ("2 GiB", 2 << 30), ("4KB", 4096)]
        {
            assert_eq!(text.parse(), Ok(Size(bytes)));
        }
        for text in ["", "K", "-1", "nan", "1X", "1,5M", "99999999T"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
