//! The cases of `docs/contract/matmul.md`.

mod model;
mod plans;

use self::model::{Addend, Number, Recipe};
use crate::author::*;

/// A stream, or a skip where there is no library.
fn multiplier(cx: &Context) -> Verdict<Stream> {
    match cx.device().matmul_library() {
        Err(error) if error.kind() == ErrorKind::Unavailable => skip(error.cause()),
        found => Ok(found.and_then(|_| cx.stream())?),
    }
}

pub(super) fn cases() -> Vec<Case> {
    fn typed<F: Number, R: Number>(types: &str) -> Vec<Case> {
        vec![
            Case::on_device(1, format!("layouts_of_{types}"), layouts::<F, R>),
            Case::on_device(2, format!("epilogues_of_{types}"), epilogues::<F, R>),
        ]
    }
    let others = vec![
        on_device!(1, heads_lie_side_by_side),
        on_device!(3, f32_keeps_its_precision_unless_tf32_is_allowed),
        on_device!(4, empty_products_and_a_beta_of_zero),
        on_device!(5, wrong_shapes_and_types_are_refused),
    ];
    [
        typed::<f32, f32>("f32"),
        typed::<f16, f16>("f16"),
        typed::<bf16, bf16>("bf16"),
        typed::<f16, f32>("f16_into_f32"),
        typed::<bf16, f32>("bf16_into_f32"),
        others,
        plans::cases(),
    ]
    .concat()
}

fn layouts<F: Number, R: Number>(cx: &Context) -> Verdict {
    let stream = multiplier(cx)?;
    let shapes =
        [([16, 24, 32], 0, 0), ([7, 13, 5], 2, 3), ([1, cx.scale(64, 4096), 40], 0, 8), ([9, 3, 1], 1, 1)];
    for (sizes, more, padding) in shapes {
        for transposed @ [turn_a, turn_b] in [[false, false], [false, true], [true, false], [true, true]] {
            let addend =
                [Addend::None, Addend::Apart, Addend::InPlace][usize::from(turn_a) + usize::from(turn_b)];
            let recipe = Recipe { more, padding, transposed, addend, shares_b: turn_b, ..Recipe::new(sizes) };
            recipe.check::<F, R>(cx, &stream)?;
        }
    }
    Ok(())
}

fn epilogues<F: Number, R: Number>(cx: &Context) -> Verdict {
    let stream = multiplier(cx)?;
    let endings = [
        (true, Activation::None, false, Addend::Apart),
        (false, Activation::Relu, false, Addend::None),
        (true, Activation::Relu, true, Addend::InPlace),
        (true, Activation::Gelu, false, Addend::None),
        (true, Activation::Gelu, true, Addend::Apart),
        (false, Activation::Gelu, true, Addend::None),
    ];
    for (sizes, more, padding) in
        [([16, 8, 24], 0, 0), ([1, 16, 8], 0, 0), ([8, 16, 16], 2, 8), ([5, 7, 3], 1, 1)]
    {
        for (bias, activation, keeps_input, addend) in endings {
            let recipe =
                Recipe { more, padding, bias, activation, keeps_input, addend, ..Recipe::new(sizes) };
            recipe.check::<F, R>(cx, &stream)?;
        }
    }
    Ok(())
}

fn heads_lie_side_by_side(cx: &Context) -> Verdict {
    let stream = multiplier(cx)?;
    let (x, scales) = (stream.upload(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?, stream.upload(&[10.0f32, 100.0])?);
    let mut out = stream.alloc::<f32>(6)?;
    let product =
        Matmul::new(Matrix::new(&x, 3, 1).leading(2).batched(2, 1), Matrix::new(&scales, 1, 1).batched(2, 1));
    stream.matmul(MatrixMut::new(&mut out, 3, 1).leading(2).batched(2, 1), product)?;
    expect_same(&stream.download(&out)?, &[10.0, 200.0, 30.0, 400.0, 50.0, 600.0])
}

fn f32_keeps_its_precision_unless_tf32_is_allowed(cx: &Context) -> Verdict {
    let (stream, side) = (multiplier(cx)?, cx.scale(16, 128));
    // TF32 first, so that a plan which ignored the switch would be reused.
    for tf32 in [true, false] {
        Recipe { tf32, ..Recipe::new([side; 3]) }.check::<f32, f32>(cx, &stream)?;
    }
    Ok(())
}

fn empty_products_and_a_beta_of_zero(cx: &Context) -> Verdict {
    let stream = multiplier(cx)?;
    for sizes in [[0, 4, 4], [4, 4, 0], [3, 0, 5]] {
        Recipe::new(sizes).check::<bf16, f32>(cx, &stream)?;
        let (addend, activation) = (Addend::Apart, Activation::Relu);
        Recipe { addend, activation, bias: true, keeps_input: true, ..Recipe::new(sizes) }
            .check::<f16, f16>(cx, &stream)?;
    }
    let (two, poison) = (stream.upload(&[2.0f32])?, stream.upload(&[f32::NAN])?);
    let (mut out, factor) = (stream.upload(&[f32::NAN])?, Matrix::new(&two, 1, 1));
    stream.matmul(
        MatrixMut::new(&mut out, 1, 1),
        Matmul::new(factor, factor).addend(0.0, Matrix::new(&poison, 1, 1)),
    )?;
    expect_same(&stream.download(&out)?, &[4.0])
}

fn wrong_shapes_and_types_are_refused(cx: &Context) -> Verdict {
    let (stream, before) = (multiplier(cx)?, cx.random::<f32>(16));
    let (x, short, mut out) = (stream.zeros::<f32>(16)?, stream.zeros::<f32>(3)?, stream.upload(&before)?);
    let (pinned, mut spare) = (cx.device().pinned::<f32>(16)?, stream.zeros::<f32>(16)?);
    let square = Matrix::new(&x, 4, 4);
    let refusals = [
        (Matmul::new(square, Matrix::new(&x, 2, 4)), "b needs 4 rows"),
        (Matmul::new(Matrix::new(&x, 2, 4), square), "the result is 4 by 4"),
        (Matmul::new(square.leading(3), square), "rows of a overlap"),
        (Matmul::new(square, square.leading(5)), "b is out of range"),
        (Matmul::new(square.batched(2, usize::MAX), square), "a is out of range"),
        (Matmul::new(square.batched(2, 0), square), "a batch of 2"),
        (Matmul::new(square, square).bias(&short), "the bias is 1 by 3"),
        (Matmul::new(square, square).addend(1.0, square.transposed()), "transposed"),
        (Matmul::new(square, square).pre_activation(MatrixMut::new(&mut spare, 4, 4)), "no activation"),
        (Matmul::new(square, Matrix::new(&pinned, 4, 4)), "pinned"),
    ];
    for (matmul, cause) in refusals {
        let refused = stream.matmul(MatrixMut::new(&mut out, 4, 4), matmul);
        refused.fails_with(ErrorKind::InvalidArgument)?.mentions(&["Stream::matmul", cause])?;
    }
    let small = Matrix::new(&x, 2, 2);
    let refused = stream.matmul(MatrixMut::new(&mut out, 2, 2).batched(2, 3), Matmul::new(small, small));
    refused.fails_with(ErrorKind::InvalidArgument)?.mentions(&["matrices of the result overlap"])?;
    let refused =
        stream.matmul(MatrixMut::new(&mut out, 4, 4), Matmul::new(Matrix::new(&x, 4, usize::MAX), square));
    refused.fails_with(ErrorKind::LimitExceeded)?;
    let halves = stream.zeros::<f16>(16)?;
    let refused =
        stream.matmul(MatrixMut::new(&mut out, 4, 4), Matmul::new(square, Matrix::new(&halves, 4, 4)));
    refused.fails_with(ErrorKind::Unsupported)?.mentions(&["F32 by F16"])?;
    expect_same(&stream.download(&out)?, &before)
}
