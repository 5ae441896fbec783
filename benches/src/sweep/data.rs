//! Random inputs, and the host's reference for their reduction.

use symgpu::{AsView, AsViewMut, DataType, F8E4M3, F8E5M2, Reduce, Result, Stream, bf16, f16};

/// A rank's input repeats after this many elements, so gigabytes are checked at the speed of a comparison.
/// It is prime, so no tile or slice that lands in the wrong place lines up with it.
const PERIOD: usize = 262_147;
/// Transfers go in pieces, to bound the host's memory.
const PIECE: usize = 16 << 20;

/// An endless sequence of elements, as bytes.
pub(super) struct Sequence {
    data_type: DataType,
    period: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Value {
    Float(f64),
    Integer(i128),
}

impl Sequence {
    /// The input of `rank`, good for its first `bytes`.
    pub fn input(data_type: DataType, rank: usize, bytes: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(rank as u64 + 1);
        let draw = |_| match data_type {
            // Near 1 in size, so that a product of many neither overflows nor vanishes.
            _ if is_float(data_type) => Value::Float((random.f64() + 0.5).copysign(random.f64() - 0.5)),
            _ => Value::Integer(random.i64(..).into()),
        };
        Self::of(data_type, (0..(bytes / data_type.size()).clamp(1, PERIOD)).map(draw))
    }

    /// The ranks' inputs, combined in rank order as the library promises.
    pub fn reduced(data_type: DataType, reduce: Reduce, ranks: usize, bytes: usize) -> Self {
        let inputs: Vec<_> = (0..ranks).map(|rank| Self::input(data_type, rank, bytes)).collect();
        // Every float but f64 accumulates in f32, and 64-bit integers wrap, except in a mean.
        let round = |value: Value| match (value, data_type) {
            (Value::Float(value), _) if data_type != DataType::F64 => Value::Float((value as f32).into()),
            _ if reduce == Reduce::Mean => value,
            (Value::Integer(value), DataType::I64) => Value::Integer((value as i64).into()),
            (Value::Integer(value), DataType::U64) => Value::Integer((value as u64).into()),
            _ => value,
        };
        let element = |index| {
            let rest = inputs[1..].iter().map(|input| input.get(index));
            match rest.fold(inputs[0].get(index), |so_far, next| round(combine(reduce, so_far, next))) {
                Value::Float(sum) if reduce == Reduce::Mean => round(Value::Float(sum / ranks as f64)),
                Value::Integer(sum) if reduce == Reduce::Mean => Value::Integer(sum / ranks as i128),
                total => total,
            }
        };
        Self::of(data_type, (0..inputs[0].period.len() / data_type.size()).map(element))
    }

    fn of(data_type: DataType, values: impl Iterator<Item = Value>) -> Self {
        let bits = |value| match (value, data_type) {
            (Value::Float(value), DataType::F16) => f16::from_f32(value as f32).to_bits().into(),
            (Value::Float(value), DataType::BF16) => bf16::from_f32(value as f32).to_bits().into(),
            (Value::Float(value), DataType::F32) => (value as f32).to_bits().into(),
            (Value::Float(value), DataType::F8E4M3) => F8E4M3::from_f32(value as f32).0.into(),
            (Value::Float(value), DataType::F8E5M2) => F8E5M2::from_f32(value as f32).0.into(),
            (Value::Float(value), _) => value.to_bits(),
            (Value::Integer(value), _) => value as u64,
        };
        let bytes = values.flat_map(|value| bits(value).to_le_bytes().into_iter().take(data_type.size()));
        Self { data_type, period: bytes.collect() }
    }

    fn get(&self, index: usize) -> Value {
        let size = self.data_type.size();
        decode(self.data_type, &self.period[index * size..][..size])
    }

    fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            let rest = &self.period[(offset + bytes.len()) % self.period.len()..];
            bytes.extend_from_slice(&rest[..rest.len().min(len - bytes.len())]);
        }
        bytes
    }

    /// Queues filling `buffer` with the sequence's start.
    pub fn write(&self, stream: &Stream, buffer: &mut impl AsViewMut<u8>) -> Result<()> {
        let mut buffer = buffer.view_mut();
        (0..buffer.len()).step_by(PIECE).try_for_each(|start| {
            let len = PIECE.min(buffer.len() - start);
            stream.write(&mut buffer.slice_mut(start..start + len)?, &self.bytes(start, len))
        })
    }

    /// Counts the elements of `buffer` that differ by more than `tolerance` from the sequence at byte `offset`.
    pub fn count_wrong(
        &self,
        stream: &Stream,
        buffer: &impl AsView<u8>,
        offset: usize,
        tolerance: f64,
    ) -> Result<u64> {
        let (buffer, size, mut wrong) = (buffer.view(), self.data_type.size(), 0);
        let close = |a: &[u8], b: &[u8]| match (decode(self.data_type, a), decode(self.data_type, b)) {
            (Value::Float(a), Value::Float(b)) => (a - b).abs() < tolerance,
            _ => false,
        };
        for start in (0..buffer.len()).step_by(PIECE) {
            let got = stream.download(&buffer.slice(start..buffer.len().min(start + PIECE))?)?;
            let wanted = self.bytes(offset + start, got.len());
            if got != wanted {
                wrong +=
                    got.chunks(size).zip(wanted.chunks(size)).filter(|(a, b)| a != b && !close(a, b)).count();
            }
        }
        Ok(wrong as u64)
    }
}

fn is_float(data_type: DataType) -> bool {
    matches!(decode(data_type, &[]), Value::Float(_))
}

fn decode(data_type: DataType, bytes: &[u8]) -> Value {
    let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match data_type {
        DataType::F16 => Value::Float(f16::from_bits(bits as u16).to_f64()),
        DataType::BF16 => Value::Float(bf16::from_bits(bits as u16).to_f64()),
        DataType::F32 => Value::Float(f32::from_bits(bits as u32).into()),
        DataType::F64 => Value::Float(f64::from_bits(bits)),
        DataType::F8E4M3 => Value::Float(F8E4M3(bits as u8).to_f32().into()),
        DataType::F8E5M2 => Value::Float(F8E5M2(bits as u8).to_f32().into()),
        DataType::I8 => Value::Integer((bits as i8).into()),
        DataType::I32 => Value::Integer((bits as i32).into()),
        DataType::I64 => Value::Integer((bits as i64).into()),
        _ => Value::Integer(bits.into()),
    }
}

fn combine(reduce: Reduce, a: Value, b: Value) -> Value {
    use Value::{Float, Integer};
    match (reduce, a, b) {
        (Reduce::Product, Float(a), Float(b)) => Float(a * b),
        (Reduce::Min, Float(a), Float(b)) => Float(a.min(b)),
        (Reduce::Max, Float(a), Float(b)) => Float(a.max(b)),
        (_, Float(a), Float(b)) => Float(a + b),
        (Reduce::Product, Integer(a), Integer(b)) => Integer(a.wrapping_mul(b)),
        (Reduce::Min, Integer(a), Integer(b)) => Integer(a.min(b)),
        (Reduce::Max, Integer(a), Integer(b)) => Integer(a.max(b)),
        (_, Integer(a), Integer(b)) => Integer(a + b),
        _ => unreachable!("both values have the sequence's type"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_element_is_counted() -> Result<()> {
        symgpu::Mock::new().run(|team| {
            let (stream, sequence) = (team.device().stream()?, Sequence::input(DataType::F32, 0, 400));
            let mut buffer = stream.alloc::<u8>(400)?;
            sequence.write(&stream, &mut buffer)?;
            assert_eq!(sequence.count_wrong(&stream, &buffer, 0, 0.0)?, 0);
            assert_eq!(sequence.count_wrong(&stream, &buffer.slice(..396)?, 4, 0.0)?, 99);
            stream.fill(&mut buffer.slice_mut(8..16)?, 0xff)?;
            assert_eq!(sequence.count_wrong(&stream, &buffer, 0, 1e9)?, 2);
            Ok(())
        })?;
        Ok(())
    }
}
