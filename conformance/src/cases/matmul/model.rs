//! A multiply with random operands, and its result on the host.

use std::fmt::Debug;

use crate::author::*;

pub(super) trait Number: MatrixElement + Debug {
    /// The distance from 1 to the next number.
    const EPSILON: f64;
    fn round(value: f64) -> Self;
    fn exact(self) -> f64;
}

macro_rules! numbers {
    ($($number:ty, $bits:literal, $round:expr;)*) => {$(
        impl Number for $number {
            const EPSILON: f64 = 1.0 / (1u64 << $bits) as f64;
            fn round(value: f64) -> Self {
                $round(value)
            }
            fn exact(self) -> f64 {
                self.into()
            }
        }
    )*};
}

numbers! {
    f32, 23, |value| value as f32;
    f16, 10, f16::from_f64;
    bf16, 7, bf16::from_f64;
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Addend {
    #[default]
    None,
    Apart,
    InPlace,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Recipe {
    /// m, k and n.
    pub sizes: [usize; 3],
    /// Matrices after the first.
    pub more: usize,
    pub transposed: [bool; 2],
    /// Whether one `b` serves the whole batch.
    pub shares_b: bool,
    /// Elements before each operand, after each row and after each matrix.
    pub padding: usize,
    pub addend: Addend,
    pub bias: bool,
    pub activation: Activation,
    pub keeps_input: bool,
    pub tf32: bool,
}

/// Random matrices, on the host and on the device.
struct Operand<T> {
    values: Vec<T>,
    buffer: Buffer<T>,
    shape: [usize; 2],
    count: usize,
    start: usize,
    leading: usize,
    stride: usize,
}

impl<T: Number> Operand<T> {
    fn new(cx: &Context, stream: &Stream, shape: [usize; 2], count: usize, padding: usize) -> Result<Self> {
        let leading = shape[1] + padding;
        let stride = shape[0] * leading + padding;
        let bits = cx.random::<i32>(padding + count * stride);
        let values: Vec<_> =
            bits.into_iter().map(|bits| T::round(f64::from(bits) / f64::from(i32::MAX))).collect();
        Ok(Self { buffer: stream.upload(&values)?, values, shape, count, start: padding, leading, stride })
    }

    fn index(&self, matrix: usize, row: usize, column: usize) -> usize {
        self.start + matrix % self.count * self.stride + row * self.leading + column
    }

    fn get(&self, matrix: usize, [row, column]: [usize; 2], transposed: bool) -> f64 {
        let (row, column) = if transposed { (column, row) } else { (row, column) };
        self.values[self.index(matrix, row, column)].exact()
    }

    fn view(&self) -> Result<View<'_, T>> {
        self.buffer.slice(self.start..)
    }

    fn matrix<'a>(&self, view: &'a View<'_, T>, transposed: bool) -> Matrix<'a> {
        let matrix = Matrix::new(view, self.shape[0], self.shape[1])
            .leading(self.leading)
            .batched(self.count, self.stride);
        if transposed { matrix.transposed() } else { matrix }
    }

    /// Checks the elements at `expected`, each within its margin, and that no other has changed.
    fn expect(&self, stream: &Stream, expected: &[([usize; 3], f64, f64)]) -> Verdict {
        let mut got = stream.download(&self.buffer)?;
        for &(at @ [matrix, row, column], value, margin) in expected {
            let index = self.index(matrix, row, column);
            let found = std::mem::replace(&mut got[index], self.values[index]).exact();
            let is_close = (found - value).abs() <= margin + value.abs() * T::EPSILON;
            if !is_close {
                return Err(Stop::Fail(format!(
                    "element {at:?} is {found}, expected {value} within {margin}"
                )));
            }
        }
        expect_same(&got, &self.values)
    }
}

impl Recipe {
    pub fn new(sizes: [usize; 3]) -> Self {
        Self { sizes, ..Self::default() }
    }

    /// Multiplies factors of `F` into a result of `R`.
    pub fn check<F: Number, R: Number>(&self, cx: &Context, stream: &Stream) -> Verdict {
        let types = [std::any::type_name::<F>(), std::any::type_name::<R>()];
        self.run::<F, R>(cx, stream).map_err(|stop| stop.within(format!("{types:?} {self:?}")))
    }

    fn run<F: Number, R: Number>(&self, cx: &Context, stream: &Stream) -> Verdict {
        const ALPHA: f32 = 0.75;
        const BETA: f32 = -1.5;
        let Self { sizes: [m, k, n], transposed: [turn_a, turn_b], padding, .. } = *self;
        let batch = self.more + 1;
        let a = Operand::<F>::new(cx, stream, if turn_a { [k, m] } else { [m, k] }, batch, padding)?;
        let b_count = if self.shares_b { 1 } else { batch };
        let b = Operand::<F>::new(cx, stream, if turn_b { [n, k] } else { [k, n] }, b_count, padding)?;
        let result = |padding| Operand::<R>::new(cx, stream, [m, n], batch, padding);
        let (addend, mut kept, mut out) = (result(2 * padding)?, result(3 * padding)?, result(padding)?);
        let bias = Operand::<R>::new(cx, stream, [1, n], 1, padding)?;

        let (views, addend_view, bias_view) =
            ([a.view()?, b.view()?], addend.view()?, bias.view()?.slice(..n)?);
        let (mut kept_view, mut out_view) =
            (kept.buffer.slice_mut(kept.start..)?, out.buffer.slice_mut(out.start..)?);
        let mut matmul = Matmul::new(a.matrix(&views[0], turn_a), b.matrix(&views[1], turn_b));
        matmul = match self.addend {
            Addend::None => matmul,
            Addend::Apart => matmul.addend(BETA, addend.matrix(&addend_view, false)),
            Addend::InPlace => matmul.accumulate(BETA),
        };
        if self.bias {
            matmul = matmul.bias(&bias_view);
        }
        if self.keeps_input {
            let to = MatrixMut::new(&mut kept_view, m, n).leading(kept.leading).batched(batch, kept.stride);
            matmul = matmul.pre_activation(to);
        }
        let to = MatrixMut::new(&mut out_view, m, n).leading(out.leading).batched(batch, out.stride);
        // A backend with a library must solve all of these, so a refusal is no reason to skip.
        stream
            .matmul(to, matmul.alpha(ALPHA).activation(self.activation).tf32(self.tf32))
            .map_err(|error| Stop::Fail(format!("{error:?}")))?;

        let (mut before, mut after) = (Vec::new(), Vec::new());
        for at @ [matrix, row, column] in (0..batch * m * n).map(|at| [at / n / m, at / n % m, at % n]) {
            let terms =
                (0..k).map(|at| a.get(matrix, [row, at], turn_a) * b.get(matrix, [at, column], turn_b));
            let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
            let added = match self.addend {
                Addend::None => 0.0,
                Addend::Apart => addend.get(matrix, [row, column], false),
                Addend::InPlace => out.get(matrix, [row, column], false),
            };
            let biased = if self.bias { bias.get(0, [0, column], false) } else { 0.0 };
            let x = f64::from(ALPHA) * sum + f64::from(BETA) * added + biased;
            let mut margin = (size + 3.0) * if self.tf32 { 2e-3 } else { 2e-6 };
            if self.bias || self.activation != Activation::None {
                // A library may round to the result's type before its epilogue.
                margin += (x.abs() + 1.0) * R::EPSILON;
            }
            before.extend(self.keeps_input.then_some((at, x, margin)));
            after.push(match self.activation {
                Activation::None => (at, x, margin),
                Activation::Relu => (at, x.max(0.0), margin),
                _ => {
                    let tanh = (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh();
                    // Hardware's tanh is good to 11 bits.
                    (at, x / 2.0 * (1.0 + tanh), 1.2 * margin + x.abs() * 5e-4)
                }
            });
        }
        kept.expect(stream, &before).map_err(|stop| stop.within("the pre-activation"))?;
        out.expect(stream, &after)
    }
}
