//! Matrix multiply on the host, as stream work.

use symgpu_hal::raw::{
    Activation, Address, Matmul, MatmulAlgorithm, MatmulOperands, MatmulProblem, MatrixLayout, Ordinal,
    RawStream, Scalar,
};
use symgpu_hal::{Result, bf16, f16};

use crate::MockBackend;
use crate::work::DeviceMemory;

impl Matmul for MockBackend {
    fn matmul_library(&self, _: Ordinal) -> Result<String> {
        Ok("the mock's reference multiply".into())
    }

    fn matmul_algorithms(
        &self,
        _: Ordinal,
        problem: &MatmulProblem,
        _: usize,
    ) -> Result<Vec<MatmulAlgorithm>> {
        // No vendor's library keeps ReLU's input, so programs take the same two passes here as there.
        let is_solved = problem.pre_activation.is_none() || problem.activation != Activation::Relu;
        Ok(Vec::from_iter(is_solved.then(MatmulAlgorithm::default)))
    }

    unsafe fn matmul(
        &self,
        stream: RawStream,
        problem: &MatmulProblem,
        _: &MatmulAlgorithm,
        operands: &MatmulOperands,
    ) -> Result<()> {
        let (problem, operands) = (*problem, *operands);
        self.queue_closure(stream, "matmul", move |mut memory| {
            (0..problem.batch).try_for_each(|matrix| multiply(&mut memory, &problem, &operands, matrix))
        })
    }
}

fn multiply(
    memory: &mut DeviceMemory<'_>,
    problem: &MatmulProblem,
    at: &MatmulOperands,
    matrix: usize,
) -> Result<()> {
    let (mut a, mut b) = (load(memory, at.a, &problem.a, matrix)?, load(memory, at.b, &problem.b, matrix)?);
    if problem.tf32 {
        a.iter_mut().chain(&mut b).for_each(|value| *value = to_tf32(*value));
    }
    let ([m, k], n) = (problem.a.shape(), problem.out.columns);
    let mut out = vec![0.0; m * n];
    for (sums, a_row) in out.chunks_mut(n).zip(a.chunks(k)) {
        for (factor, b_row) in a_row.iter().zip(b.chunks(n)) {
            sums.iter_mut().zip(b_row).for_each(|(sum, other)| *sum += factor * other);
        }
        sums.iter_mut().for_each(|sum| *sum *= at.alpha);
    }
    for (layout, address, scale) in [(problem.addend, at.addend, at.beta), (problem.bias, at.bias, 1.0)] {
        let Some(layout) = layout else { continue };
        let terms = load(memory, address, &layout, matrix)?;
        out.iter_mut().zip(terms.iter().cycle()).for_each(|(sum, term)| *sum += scale * term);
    }
    if let Some(layout) = &problem.pre_activation {
        store(memory, at.pre_activation, layout, matrix, &out)?;
    }
    out.iter_mut().for_each(|value| *value = activate(problem.activation, *value));
    store(memory, at.out, &problem.out, matrix, &out)
}

fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::Relu => x.max(0.0),
        Activation::Gelu => {
            x / 2.0 * (1.0 + (std::f32::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh())
        }
        _ => x,
    }
}

/// Rounds to 10 bits of mantissa.
fn to_tf32(value: f32) -> f32 {
    if value.is_nan() { value } else { f32::from_bits((value.to_bits() + 0x1000) & !0x1fff) }
}

fn row_address(start: Address, layout: &MatrixLayout, matrix: usize, row: usize) -> Address {
    start + ((matrix * layout.batch_stride + row * layout.leading) * layout.scalar.size()) as u64
}

/// One matrix as the multiply sees it, densely and row by row. The gaps between stored rows are not read.
fn load(
    memory: &mut DeviceMemory<'_>,
    start: Address,
    layout: &MatrixLayout,
    matrix: usize,
) -> Result<Vec<f32>> {
    let MatrixLayout { rows, columns, .. } = *layout;
    let mut stored = Vec::with_capacity(rows * columns);
    for address in (0..rows).map(|row| row_address(start, layout, matrix, row)) {
        match layout.scalar {
            Scalar::F16 => stored.extend(memory.read(address, columns)?.into_iter().map(f16::to_f32)),
            Scalar::BF16 => stored.extend(memory.read(address, columns)?.into_iter().map(bf16::to_f32)),
            _ => stored.extend(memory.read::<f32>(address, columns)?),
        }
    }
    if !layout.transposed {
        return Ok(stored);
    }
    Ok((0..stored.len()).map(|at| stored[at % rows * columns + at / rows]).collect())
}

fn store(
    memory: &mut DeviceMemory<'_>,
    start: Address,
    layout: &MatrixLayout,
    matrix: usize,
    values: &[f32],
) -> Result<()> {
    values.chunks(layout.columns).enumerate().try_for_each(|(row, values)| {
        let (address, each) = (row_address(start, layout, matrix, row), values.iter().copied());
        match layout.scalar {
            Scalar::F16 => memory.write(address, &Vec::from_iter(each.map(f16::from_f32))),
            Scalar::BF16 => memory.write(address, &Vec::from_iter(each.map(bf16::from_f32))),
            _ => memory.write(address, values),
        }
    })
}
