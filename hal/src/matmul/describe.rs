//! Describing a multiply, and checking the description.

use symgpu_base::error::{Error, ErrorKind, Result};

use crate::device::Device;
use crate::matmul::matrix::{Matrix, MatrixElement, MatrixMut};
use crate::raw::{Activation, MatmulProblem, MatrixLayout, Scalar};
use crate::stream::queue::Stream;
use crate::submit::Usage;
use crate::view::AsView;

/// The zero factors that stand in for a product with no terms have this inner dimension.
const ZERO_DEPTH: usize = 8;

/// `activation(alpha * a * b + beta * addend + bias)`, summed in f32. [`Stream::matmul`] queues it.
///
/// `a` and `b` have one type. The result, the addend and the bias have that type too, or are all f32.
///
/// ```no_run
/// # use symgpu_hal::*;
/// # fn layer(stream: &Stream, x: &Buffer<bf16>, w: &Buffer<bf16>, bias: &Buffer<bf16>) -> Result<()> {
/// let mut y = stream.alloc::<bf16>(32 * 3072)?;
/// let product = Matmul::new(Matrix::new(x, 32, 768), Matrix::new(w, 3072, 768).transposed());
/// stream.matmul(MatrixMut::new(&mut y, 32, 3072), product.bias(bias).activation(Activation::Gelu))
/// # }
/// ```
#[derive(Debug)]
#[must_use = "nothing happens until it is given to Stream::matmul"]
pub struct Matmul<'a>(Terms<'a>);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms<'a> {
    pub a: Matrix<'a>,
    pub b: Matrix<'a>,
    pub alpha: f32,
    pub beta: f32,
    /// `None` with a `beta` that is not 0 adds the result's old values.
    pub addend: Option<Matrix<'a>>,
    pub bias: Option<Matrix<'a>>,
    activation: Activation,
    pub pre_activation: Option<Matrix<'a>>,
    tf32: bool,
    pub tuned: bool,
}

impl<'a> Matmul<'a> {
    /// The product of an m by k and a k by n matrix.
    pub fn new(a: Matrix<'a>, b: Matrix<'a>) -> Self {
        Self(Terms {
            a,
            b,
            alpha: 1.0,
            beta: 0.0,
            addend: None,
            bias: None,
            activation: Activation::None,
            pre_activation: None,
            tf32: false,
            tuned: true,
        })
    }

    /// Scales the product.
    pub fn alpha(self, alpha: f32) -> Self {
        Self(Terms { alpha, ..self.0 })
    }

    /// Adds `beta` times an m by n matrix. With a `beta` of 0 that matrix is not read.
    pub fn addend(self, beta: f32, addend: Matrix<'a>) -> Self {
        Self(Terms { beta, addend: Some(addend), ..self.0 })
    }

    /// Adds `beta` times what the result's memory holds, in place of an [`addend`](Self::addend).
    pub fn accumulate(self, beta: f32) -> Self {
        Self(Terms { beta, addend: None, ..self.0 })
    }

    /// Adds n elements to every row.
    pub fn bias<T: MatrixElement>(self, bias: &'a impl AsView<T>) -> Self {
        Self(Terms { bias: Some(Matrix::new(bias, 1, bias.view().len())), ..self.0 })
    }

    /// Applies a function to each element, last.
    pub fn activation(self, activation: Activation) -> Self {
        Self(Terms { activation, ..self.0 })
    }

    /// Also stores the values before the activation, as a backward pass needs them.
    pub fn pre_activation(self, to: MatrixMut<'a>) -> Self {
        Self(Terms { pre_activation: Some(to.0), ..self.0 })
    }

    /// Lets f32 factors be rounded to 10 bits of mantissa, for the tensor cores. It is off by default.
    pub fn tf32(self, allowed: bool) -> Self {
        Self(Terms { tf32: allowed, ..self.0 })
    }

    /// Whether a new shape is worth timing the library's algorithms for. Turn it off where shapes keep changing.
    pub fn tuned(self, tuned: bool) -> Self {
        Self(Terms { tuned, ..self.0 })
    }
}

impl Device {
    /// The name and version of the library behind [`Stream::matmul`], or why there is none.
    #[track_caller]
    pub fn matmul_library(&self) -> Result<String> {
        let platform = self.platform();
        platform.call("Device::matmul_library", || platform.backend().matmul_library(self.ordinal()))
    }
}

impl Stream {
    /// Queues a matrix multiply into `out`.
    ///
    /// The first with these shapes and settings builds a plan, which loads code: like
    /// [`Device::load_ptx`], it waits until no work on the device waits for a peer.
    #[track_caller]
    pub fn matmul(&self, out: MatrixMut<'_>, matmul: Matmul<'_>) -> Result<()> {
        self.platform().call("Stream::matmul", || self.multiply(out.0, matmul.0))
    }

    fn multiply(&self, out: Matrix<'_>, terms: Terms<'_>) -> Result<()> {
        let problem = terms.problem(out)?;
        let ([m, k], [_, n]) = (problem.a.shape(), problem.b.shape());
        self.check_usage(&terms.usage(out))?;
        if [m, n, problem.batch].contains(&0) {
            return Ok(());
        }
        if k == 0 {
            return self.multiply_zeros(out, &problem, terms);
        }
        if self.run_plan(&problem, out, &terms)? {
            return Ok(());
        }
        let Some(pre_activation) = terms.pre_activation else {
            let library = self.platform().backend().matmul_library(self.device().ordinal())?;
            return Err(Error::unsupported(format!(
                "{library} has no algorithm for this {m} by {k} by {n} multiply of {:?} into {:?}; align its \
                 operands and leading dimensions to 16 bytes, or drop the bias and the activation",
                problem.a.scalar, problem.out.scalar
            )));
        };
        // No library keeps ReLU's input, and GELU's only where it is well aligned. A second pass activates.
        let (addend, activation) = (terms.addend.or(Some(out)), Activation::None);
        self.multiply(pre_activation, Terms { addend, activation, pre_activation: None, ..terms })?;
        let second =
            Terms { beta: 1.0, addend: Some(pre_activation), bias: None, pre_activation: None, ..terms };
        self.multiply_zeros(out, &problem, second)
    }

    /// Applies all of `terms` but the product.
    fn multiply_zeros(&self, out: Matrix<'_>, problem: &MatmulProblem, terms: Terms<'_>) -> Result<()> {
        let (scalar, [m, n]) = (problem.out.scalar, problem.out.shape());
        let zeros = self.zeros::<u8>(m.max(n) * ZERO_DEPTH * scalar.size())?;
        let factor = |rows| Matrix::over(zeros.view(), scalar, rows, ZERO_DEPTH);
        self.multiply(out, Terms { a: factor(m), b: factor(n).transposed(), alpha: 1.0, ..terms })
    }
}

impl<'a> Terms<'a> {
    fn problem(&self, out: Matrix<'a>) -> Result<MatmulProblem> {
        let (a, b) = (self.a.checked("a")?, self.b.checked("b")?);
        let ([m, k], [rows, n]) = (a.shape(), b.shape());
        if k != rows {
            return Err(Error::invalid(format!(
                "the shapes do not fit: a is {m} by {k} and b is {rows} by {n}; b needs {k} rows"
            )));
        }
        let result = MatrixMut(out).checked("the result")?;
        if a.scalar != b.scalar || ![a.scalar, Scalar::F32].contains(&result.scalar) {
            return Err(Error::unsupported(format!(
                "no library multiplies {:?} by {:?} into {:?}; give a and b one type, and the result that or F32",
                a.scalar, b.scalar, result.scalar
            )));
        }
        let like_result = |role: &str, layout: MatrixLayout, rows: usize| {
            let [height, width] = layout.shape();
            if [height, width] != [rows, n] || layout.transposed {
                let how = if layout.transposed { ", transposed" } else { "" };
                return Err(Error::invalid(format!(
                    "the shapes do not fit: {role} is {height} by {width}{how}; store it as {rows} by {n}"
                )));
            }
            if layout.scalar != result.scalar {
                let (own, wanted) = (layout.scalar, result.scalar);
                return Err(Error::unsupported(format!(
                    "{role} is {own:?}; give it the result's type, {wanted:?}"
                )));
            }
            Ok(layout)
        };
        like_result("the result", result, m)?;
        let addend = self.addend.map(|it| like_result("the addend", it.checked("the addend")?, m));
        let bias = self.bias.map(|it| like_result("the bias", it.checked("the bias")?, 1));
        let role = "the pre-activation";
        let pre_activation = self.pre_activation.map(|it| like_result(role, MatrixMut(it).checked(role)?, m));
        if pre_activation.is_some() && self.activation == Activation::None {
            return Err(Error::invalid(
                "there is a pre-activation and no activation; set one, or drop the other",
            ));
        }
        self.check_neighbours(out)?;
        Ok(MatmulProblem {
            batch: out.batch,
            a,
            b,
            addend: Some(addend.transpose()?.unwrap_or(result)).filter(|_| self.beta != 0.0),
            bias: bias.transpose()?,
            activation: self.activation,
            pre_activation: pre_activation.transpose()?,
            out: result,
            tf32: self.tf32 && a.scalar == Scalar::F32,
        })
    }

    /// Checks the batch counts, and that nothing is read where it is written.
    fn check_neighbours(&self, out: Matrix<'a>) -> Result<()> {
        let refuse = |cause| Err(Error::new(ErrorKind::InvalidArgument, cause));
        let inputs =
            [("a", Some(self.a)), ("b", Some(self.b)), ("the addend", self.addend), ("the bias", self.bias)];
        let second_output = ("the pre-activation", self.pre_activation);
        for (index, (role, operand)) in [second_output].into_iter().chain(inputs).enumerate() {
            let (Some(operand), is_input) = (operand, index > 0) else { continue };
            if operand.batch != out.batch && !(is_input && operand.batch == 1) {
                let (own, wanted) = (operand.batch, out.batch);
                return refuse(format!(
                    "{role} is a batch of {own} and the result of {wanted}; make them equal"
                ));
            }
            let mut outputs = [Some(out), self.pre_activation.filter(|_| is_input)].into_iter().flatten();
            if outputs.any(|output| output.bytes.overlaps(&operand.bytes)) {
                return refuse(format!("{role} overlaps an output; give each output memory of its own"));
            }
        }
        Ok(())
    }

    pub fn usage(&self, out: Matrix<'a>) -> Usage<'a> {
        let mut usage = Usage::new();
        let optional = [self.addend, self.bias, self.pre_activation].into_iter().flatten();
        for operand in [self.a, self.b, out].into_iter().chain(optional) {
            usage.touch(operand.bytes);
        }
        usage
    }
}
