//! The safetensors files.

use std::ffi::OsString;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use symgpu::{bf16, f16};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const NAMES: [&str; 4] = ["c_fc.weight", "c_fc.bias", "c_proj.weight", "c_proj.bias"];

/// As GPT-2 stores it: each weight has a row for each of its inputs.
pub struct Layer {
    pub up: Vec<f32>,
    pub up_bias: Vec<f32>,
    pub down: Vec<f32>,
    pub down_bias: Vec<f32>,
}

fn shapes(width: usize, hidden: usize) -> [Vec<usize>; 4] {
    [vec![width, hidden], vec![hidden], vec![hidden, width], vec![width]]
}

impl Layer {
    /// The file's first layer.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let file = SafeTensors::deserialize(bytes)?;
        let prefix = file.names().into_iter().filter_map(|name| name.strip_suffix(NAMES[0])).min();
        let prefix = prefix.ok_or("no tensor's name ends in c_fc.weight; pass a GPT-2 model")?;
        let &[width @ (1..), hidden @ (1..)] = file.tensor(&format!("{prefix}{}", NAMES[0]))?.shape() else {
            return Err("c_fc.weight is no matrix".into());
        };
        let shapes = shapes(width, hidden);
        let get = |index: usize| values(&file, &format!("{prefix}{}", NAMES[index]), &shapes[index]);
        Ok(Self { up: get(0)?, up_bias: get(1)?, down: get(2)?, down_bias: get(3)? })
    }
}

/// The inputs and the outputs.
pub fn reference(bytes: &[u8], width: usize) -> Result<[Vec<f32>; 2]> {
    let file = SafeTensors::deserialize(bytes)?;
    let shape = [file.tensor("input")?.shape().first().copied().unwrap_or(0).max(1), width];
    Ok([values(&file, "input", &shape)?, values(&file, "output", &shape)?])
}

fn values(file: &SafeTensors<'_>, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
    let tensor = file.tensor(name)?;
    if tensor.shape() != shape {
        return Err(format!("{name} has the shape {:?}, not {shape:?}", tensor.shape()).into());
    }
    let (words, halves) = (tensor.data().as_chunks().0.iter(), tensor.data().as_chunks().0.iter());
    match tensor.dtype() {
        Dtype::F32 => Ok(words.map(|bytes| f32::from_le_bytes(*bytes)).collect()),
        Dtype::F16 => Ok(halves.map(|bytes| f16::from_le_bytes(*bytes).into()).collect()),
        Dtype::BF16 => Ok(halves.map(|bytes| bf16::from_le_bytes(*bytes).into()).collect()),
        other => Err(format!("{name} holds {other:?}; convert it to F32, F16 or BF16").into()),
    }
}

pub fn read(path: &OsString) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()).into())
}

pub fn noise(len: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.f32() - 0.5).collect()
}

/// The file of a small layer, which four ranks do not divide evenly.
pub fn generate() -> Result<Vec<u8>> {
    let shapes = shapes(32, 130);
    let bytes = |(seed, shape): (u64, &Vec<usize>)| {
        noise(shape.iter().product(), seed).into_iter().flat_map(f32::to_le_bytes).collect()
    };
    let data: Vec<Vec<u8>> = (1..).zip(&shapes).map(bytes).collect();
    let tensors =
        (0..4).map(|at| Ok((NAMES[at], TensorView::new(Dtype::F32, shapes[at].clone(), &data[at])?)));
    Ok(safetensors::serialize(tensors.collect::<Result<Vec<_>>>()?, None)?)
}
