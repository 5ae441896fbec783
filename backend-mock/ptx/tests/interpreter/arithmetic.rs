//! Results of single instructions. `compare` checks every form against a GPU; these are its hard cases.

use crate::{Setup, run};

/// Runs one instruction on 64-bit registers. Only the bits of the result's type mean anything.
pub fn evaluate(opcode: &str, inputs: &[u64]) -> u64 {
    let moves: String =
        inputs.iter().enumerate().map(|(i, bits)| format!("mov.b64 %d{i}, {bits};")).collect();
    let operands: String = (0..inputs.len()).map(|i| format!(", %d{i}")).collect();
    let out = Setup::of(&format!("{moves} {opcode} %d7{operands}; st.global.b64 [%out], %d7;"), 1)
        .run(100)
        .unwrap();
    u64::from(out[1]) << 32 | u64::from(out[0])
}

fn check(cases: &[(&str, &[u64], u32)]) {
    for &(opcode, inputs, expected) in cases {
        assert_eq!(evaluate(opcode, inputs) as u32, expected, "{opcode} {inputs:x?}");
    }
}

const ONE: u64 = 0x3f80_0000;
const NAN: u64 = 0xffc0_0001;
const MINUS: u64 = 0x8000_0000;

#[test]
fn integers_ignore_the_bits_above_their_type() {
    check(&[
        ("shr.u32", &[0xff_8000_0000, 4], 0x0800_0000),
        ("shr.s32", &[MINUS, 99], u32::MAX),
        ("shl.b32", &[1, 0x1_0000_0001], 2),
        ("mul.hi.s32", &[0xffff_ffff, 2], u32::MAX),
        ("mul.wide.s16", &[0x1_8000, 2], 0xffff_0000),
        ("div.s32", &[MINUS, 0xffff_ffff], 0x8000_0000),
        ("div.u32", &[5, 0x1_0000_0000], u32::MAX),
        ("min.s32", &[0x1_0000_0001, MINUS], 0x8000_0000),
        ("add.sat.s32", &[0x7fff_ffff, 1], 0x7fff_ffff),
        ("cvt.sat.u8.s32", &[0xffff_fff0], 0),
        ("cvt.s8.s32", &[0x180], 0xffff_ff80),
        ("bfe.s32", &[0x0000_0f00, 8, 4], u32::MAX),
        ("prmt.b32", &[0x8033_2211, 0x7766_5544, 0xb470], 0xff44_7711),
        ("vadd4.u32.u32.u32.sat", &[0xff01_0280, 0x0101_0180, 0], 0xff02_03ff),
    ]);
}

#[test]
fn floats_round_flush_and_saturate() {
    check(&[
        ("add.rp.f32", &[ONE, 1], 0x3f80_0001),
        ("add.rp.ftz.f32", &[ONE, 1], 0x3f80_0000),
        ("mul.rn.ftz.f32", &[0x3f7f_ffff, 0x80_0000], 0),
        ("mul.rn.f32", &[0x3f7f_ffff, 0x80_0000], 0x80_0000),
        ("cvt.rp.ftz.f16.f32", &[1], 1),
        ("cvt.f32.f32", &[NAN], 0xffc0_0001),
        ("cvt.rna.satfinite.tf32.f32", &[0x7fc0_0005], 0x7fbf_e000),
        ("sub.rm.f32", &[ONE, ONE], 0x8000_0000),
        ("mul.rz.f32", &[0x7f7f_ffff, 0x4000_0000], 0x7f7f_ffff),
        ("add.f32", &[NAN, ONE], 0x7fff_ffff),
        ("add.sat.f32", &[NAN, ONE], 0),
        ("min.f32", &[0, MINUS], 0x8000_0000),
        ("max.f32", &[NAN, ONE], 0x3f80_0000),
        ("max.NaN.f32", &[NAN, ONE], 0x7fff_ffff),
        ("fma.rn.f16x2", &[0x4000_3c00, 0x4200_3c00, 0x3c00_0001], 0x4700_3c00),
        ("ex2.approx.f32", &[0x4040_0000], 0x4100_0000),
        ("cvt.rni.s32.f32", &[0x4020_0000], 2),
        ("cvt.rzi.u32.f32", &[MINUS | ONE], 0),
        ("cvt.rzi.s32.f32", &[NAN], 0),
        ("cvt.rz.f32.u32", &[0xffff_ffff], 0x4f7f_ffff),
        ("cvt.rn.satfinite.e4m3x2.f32", &[0x7f80_0000, NAN], 0x7e7f),
        ("cvt.rn.f16x2.e5m2x2", &[0x3cfc], 0x3c00_fc00),
        ("cvt.rna.tf32.f32", &[0x3f80_1000], 0x3f80_2000),
    ]);
}

#[test]
fn carries_chain_across_instructions() {
    let out = run(
        "add.cc.u32 %r0, 0xffffffff, 2; addc.u32 %r1, 5, 0; sub.cc.u32 %r2, 1, 2; subc.u32 %r3, 5, 0;
         st.global.v4.u32 [%out], {%r0, %r1, %r2, %r3};",
        1,
    );
    assert_eq!(out[..4], [1, 6, u32::MAX, 4]);
}

#[test]
fn a_comparison_may_overwrite_its_own_guard() {
    let out = run(
        "mov.pred %p0, 1; mov.pred %p1, 0; @%p0 setp.gt.u32 %p0|%p1, 1, 2;
         @%p0 st.global.u32 [%out], 1; @%p1 st.global.u32 [%out+4], 1;",
        1,
    );
    assert_eq!(out[..2], [0, 1]);
}
