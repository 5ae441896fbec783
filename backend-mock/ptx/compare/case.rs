//! One line of a `.cases` file: a kernel `(a, b, c, out)`, how to launch it, and how close it must be.

use crate::Result;
use crate::inputs::Kind;

/// The size of each of the four buffers.
pub const BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Agreement {
    Exact,
    Close,
    Skipped,
}

pub struct Case {
    pub kernel: String,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    pub cooperative: bool,
    pub inputs: [Kind; 3],
    output: Kind,
    /// With a tolerance, even of 0, any NaN matches any other.
    ulps: Option<u64>,
    absolute: f64,
}

fn shape(text: &str) -> Result<[u32; 3]> {
    let mut shape = [1; 3];
    for (extent, text) in shape.iter_mut().zip(text.split(',')) {
        *extent = text.parse()?;
    }
    Ok(shape)
}

impl Case {
    /// Reads `NAME in=f32,u32 out=f32 grid=4 block=256 shared=0 cooperative=false ulps=2 abs=1e-6`.
    pub fn parse(line: &str) -> Result<Self> {
        let mut words = line.split_whitespace();
        let word = Kind::parse("u32")?;
        let mut case = Self {
            kernel: words.next().ok_or("an empty case")?.into(),
            grid: [4, 1, 1],
            block: [256, 1, 1],
            shared: 0,
            cooperative: false,
            inputs: [word; 3],
            output: word,
            ulps: None,
            absolute: 0.0,
        };
        for setting in words {
            match setting.split_once('=') {
                Some(("grid", value)) => case.grid = shape(value)?,
                Some(("block", value)) => case.block = shape(value)?,
                Some(("shared", value)) => case.shared = value.parse()?,
                Some(("cooperative", value)) => case.cooperative = value.parse()?,
                Some(("out", value)) => case.output = Kind::parse(value)?,
                Some(("ulps", value)) => case.ulps = Some(value.parse()?),
                Some(("abs", value)) => case.absolute = value.parse()?,
                Some(("in", value)) => {
                    for (kind, name) in case.inputs.iter_mut().zip(value.split(',').cycle()) {
                        *kind = Kind::parse(name)?;
                    }
                }
                _ => return Err(format!("unknown setting `{setting}`").into()),
            }
        }
        Ok(case)
    }

    pub fn has_tolerance(&self) -> bool {
        self.ulps.is_some()
    }

    fn is_close(&self, expected: u64, found: u64) -> bool {
        let (Some(ulps), Some(x), Some(y)) =
            (self.ulps, self.output.value(expected), self.output.value(found))
        else {
            return false;
        };
        if x.is_nan() || y.is_nan() {
            return x.is_nan() && y.is_nan();
        }
        let same_sign = x.is_sign_negative() == y.is_sign_negative();
        same_sign && expected.abs_diff(found) <= ulps || self.absolute > 0.0 && (x - y).abs() <= self.absolute
    }

    pub fn compare(&self, inputs: &[Vec<u8>; 3], expected: &[u8], found: &[u8]) -> Result<Agreement> {
        if expected == found {
            return Ok(Agreement::Exact);
        }
        let pairs = (0..BUFFER_BYTES / self.output.bytes)
            .map(|i| (i, self.output.get(expected, i), self.output.get(found, i)));
        let wrong: Vec<_> = pairs.filter(|&(_, x, y)| x != y && !self.is_close(x, y)).collect();
        if wrong.is_empty() {
            return Ok(Agreement::Close);
        }
        let mut message = format!("{} elements differ", wrong.len());
        for &(index, expected, found) in wrong.iter().step_by(wrong.len().div_ceil(6)) {
            let operands = [0, 1, 2].map(|operand| self.inputs[operand].get(&inputs[operand], index));
            message +=
                &format!("\n    [{index}] inputs {operands:x?}: GPU {expected:x}, interpreter {found:x}");
        }
        Err(message.into())
    }
}
