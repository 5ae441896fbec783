//! Seeded property tests.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use symgpu_ptx::Module;

use crate::arithmetic::evaluate;
use crate::mutate::{exercise, mutate};
use crate::{HEADER, module};

fn sample() -> String {
    module(
        ".global .align 8 .u32 table[2][2] = {{1, 2}, {3}};\n.global .u64 pointer = generic(table)+4;
         .extern .shared .align 16 .b8 extra[];
         .func (.param .b32 r) twice(.param .b32 x) { .reg .b32 v; ld.param.b32 v, [x]; shl.b32 v, v, 1;
         st.param.b32 [r], v; ret; }\n",
        ".local .align 8 .b8 depot[16]; .shared .u32 cells[64]; .reg .f32 %f<4>; mov.u32 %r0, 0; // a comment
         again: ld.global.v2.u32 {%r1, %r2}, [table+8]; st.local.u32 [depot+4], %r1; /* another */
         { .param .b32 a; .param .b32 b; st.param.b32 [a], %t; call.uni (b), twice, (a); ld.param.b32 %r3, [b]; }
         cvt.rn.f32.u32 %f0, %r3; fma.rz.ftz.f32 %f1, %f0, 0f40490FDB, 1.5; cvt.rn.f16.f32 %h0, %f1;
         mov.b32 %r4, {%h0, %h0}; bfe.s32 %r5, %r4, 3, 9; atom.shared.add.u32 %r6, [cells+4], %r5;
         shfl.sync.down.b32 %r7|%p1, %r6, 1, 31, -1; bar.sync 0; add.cc.u32 %r0, %r0, 1; st.shared.u32 [extra], %r7;
         setp.lt.and.u32 %p0|%p2, %r0, 3, !%p3; @%p0 bra again; st.release.gpu.u32 [%mine], %r7;",
    )
}

#[test]
fn the_sample_runs_undamaged() {
    assert_eq!(exercise(sample().as_bytes()), Some(1));
}

/// Values of every size, many of them close enough to cancel or tie.
fn double() -> impl Strategy<Value = f64> {
    let short = (-4096..4096, -1080..1000)
        .prop_map(|(digits, exponent): (i32, i32)| f64::from(digits) * 2f64.powi(exponent));
    prop_oneof![any::<u64>().prop_map(f64::from_bits), -2.0..2.0, short]
        .prop_filter("finite", |x| x.is_finite())
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn damaged_text_never_panics(seed: u64) {
        let text = sample().into_bytes();
        exercise(&mutate(&text, &text, &mut fastrand::Rng::with_seed(seed)));
    }

    #[test]
    fn arbitrary_bytes_never_panic(bytes in proptest::collection::vec(any::<u8>(), 0..64), in_body: bool) {
        let start = format!("{HEADER}{}", if in_body { ".entry k() {" } else { "" });
        exercise(&[start.as_bytes(), &bytes, b"}"].concat());
    }

    #[test]
    fn a_text_cut_inside_its_kernel_is_refused(cut in 3usize..600) {
        let text = sample();
        prop_assert!(Module::parse(&text.as_bytes()[..text.len() - cut]).is_err());
    }

    /// The host's correctly rounded result is one of the two directed ones, and those are neighbours.
    #[test]
    fn directed_roundings_enclose_the_nearest(a in double(), b in double(), c in double(), choice in 0usize..5) {
        let forms = [
            ("add", &[a, b][..], a + b),
            ("mul", &[a, b], a * b),
            ("div", &[a, b], a / b),
            ("fma", &[a, b, c], a.mul_add(b, c)),
            ("sqrt", &[a.abs()], a.abs().sqrt()),
        ];
        let (op, inputs, nearest) = forms[choice];
        let inputs: Vec<_> = inputs.iter().map(|x| x.to_bits()).collect();
        let [down, up, zero] = ["rm", "rp", "rz"].map(|round| f64::from_bits(evaluate(&format!("{op}.{round}.f64"), &inputs)));
        prop_assume!(!nearest.is_nan());
        prop_assert!(down == nearest || up == nearest);
        prop_assert!(down == up || down.next_up() == up);
        prop_assert_eq!(zero, if up > 0.0 { down } else { up });
    }

    #[test]
    fn narrowing_agrees_with_the_host(x in double(), exponent in -160..130) {
        let x = x % 2.0 * 2f64.powi(exponent);
        prop_assert_eq!(evaluate("cvt.rn.f32.f64", &[x.to_bits()]) as u32, (x as f32).to_bits());
        let single = [u64::from((x as f32).to_bits()); 2];
        prop_assert_eq!(evaluate("cvt.rn.f16x2.f32", &single) as u16, half::f16::from_f32(x as f32).to_bits());
        prop_assert_eq!(evaluate("cvt.rn.bf16x2.f32", &single) as u16, half::bf16::from_f32(x as f32).to_bits());
    }
}
