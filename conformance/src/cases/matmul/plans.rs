//! Building plans, and using them in graphs and teams.

use super::multiplier;
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(6, a_new_plan_is_growth_and_a_known_one_is_not),
        on_device!(7, a_first_multiply_can_be_captured),
        on_team!(7, ranks_multiply_between_barriers),
    ]
}

/// `out = scale * a * a`, for a square `a`.
fn square(stream: &Stream, out: &mut Buffer<f32>, a: &Buffer<f32>, side: usize, scale: f32) -> Result<()> {
    let a = Matrix::new(a, side, side);
    stream.matmul(MatrixMut::new(out, side, side), Matmul::new(a, a).alpha(scale))
}

fn a_new_plan_is_growth_and_a_known_one_is_not(cx: &Context) -> Verdict {
    let stream = multiplier(cx)?;
    let (ones, mut out) = (stream.upload(&[1.0f32; 64])?, stream.alloc(64)?);
    square(&stream, &mut out, &ones, 8, 1.0)?;
    let scope = NoGrowth::enter();
    square(&stream, &mut out, &ones, 8, 2.0)?;
    square(&stream, &mut out, &ones, 7, 1.0)
        .fails_with(ErrorKind::GrowthForbidden)?
        .mentions(&["7 by 7 by 7"])?;
    drop(scope);
    expect_same(&stream.download(&out)?, &[16.0; 64])?;
    square(&stream, &mut out, &ones, 7, 1.0)?;
    expect_same(&stream.download(&out)?[..49], &[7.0; 49])
}

fn a_first_multiply_can_be_captured(cx: &Context) -> Verdict {
    let (stream, side) = (multiplier(cx)?, cx.scale(8, 96));
    let (mut input, mut out) = (stream.alloc(side * side)?, stream.alloc(side * side)?);
    let graph = stream.capture(|stream| {
        let mut between = stream.alloc(side * side)?;
        square(stream, &mut between, &input, side, 1.0)?;
        square(stream, &mut out, &between, side, 0.5)
    })?;
    for value in [1.0f32, 2.0] {
        stream.fill(&mut input, value)?;
        stream.replay(&graph)?;
        expect_same(&stream.download(&out)?, &vec![value.powi(4) * side.pow(3) as f32 / 2.0; side * side])?;
    }
    Ok(())
}

fn ranks_multiply_between_barriers(cx: &Context, team: Team) -> Verdict {
    let stream = multiplier(cx)?;
    let (ones, mut out) = (stream.upload(&[1.0f32; 144])?, stream.alloc(144)?);
    // Each round needs a new plan, which the first rank wants while its barrier still waits for the others.
    for side in 10..=12 {
        square(&stream, &mut out, &ones, side, 1.0)?;
        team.barrier(&stream)?;
    }
    expect_same(&stream.download(&out)?, &[12.0; 144])
}
