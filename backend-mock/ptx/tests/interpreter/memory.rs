//! State spaces, variables and memory faults.

use symgpu_ptx::{FaultKind, LaunchConfig, Module};

use crate::{HEADER, Setup, each, fault, module, run, run_with};

#[test]
fn one_generic_access_reaches_three_spaces() {
    let out = run(
        ".shared .u32 cells[32]; .local .u32 own; st.local.u32 [own], 1; st.global.u32 [%mine], 3;
         cvta.shared.u64 %d0, cells; mad.wide.u32 %d0, %t, 4, %d0; st.u32 [%d0], 2; cvta.local.u64 %d1, own;
         rem.u32 %r0, %t, 3; setp.eq.u32 %p0, %r0, 0; setp.eq.u32 %p1, %r0, 1;
         selp.b64 %d2, %d0, %mine, %p1; selp.b64 %d2, %d1, %d2, %p0; ld.u32 %r1, [%d2]; st.u32 [%mine], %r1;",
        32,
    );
    assert_eq!(out[..32], each(32, |t| 1 + t % 3));
}

#[test]
fn loads_extend_and_vectors_keep_their_order() {
    let out = run(
        ".reg .b128 wide; st.global.v4.u8 [%out], {1, 2, 0x83, 4}; ld.global.v2.s8 {%r0, %r1}, [%out+2];
         ld.global.u16 %r2, [%out+2]; st.global.v4.u32 [%out], {%r0, %r1, %r2, 9};
         ld.global.b128 wide, [%out]; mov.b128 {%d0, %d1}, wide; st.global.v2.u64 [%out+16], {%d1, %d0};",
        1,
    );
    assert_eq!(out[4..8], [0x483, 9, 0xffff_ff83, 4]);
}

#[test]
fn variables_start_with_their_initialisers() {
    let declarations =
        ".const .u16 table[2][3] = {{1, 2}, {3, 4, 5}};\n.global .u64 inner = generic(table)+8;
        .global .f32 open[] = {1.5, -0f40000000};\n";
    let body = "ld.global.u64 %d0, [inner]; ld.u16 %r0, [%d0]; ld.const.u16 %r1, [table+4];
        ld.global.b32 %r2, [open+4]; st.global.v4.u32 [%out], {%r0, %r1, %r2, 0};";
    assert_eq!(run_with(declarations, body, 1).unwrap()[..3], [4, 0, 0xc000_0000]);
    let variable = Module::parse(module(declarations, body).as_bytes()).unwrap().variable("open").unwrap();
    assert_eq!((variable.offset, variable.size), (24, 8));
}

#[test]
fn dynamic_shared_memory_follows_the_static() {
    let body =
        ".shared .u8 small[3]; mov.u32 %r0, extra; st.global.u32 [%out], %r0; st.shared.u32 [extra+60], 1;";
    let text = module(".extern .shared .align 16 .b8 extra[];\n", body);
    let run = |bytes| {
        let mut config = LaunchConfig::new([1; 3], [1; 3]);
        config.dynamic_shared_bytes = bytes;
        Setup::new(&text, config).unwrap().run(100).map(|out| out[0])
    };
    assert_eq!(run(64), Ok(16));
    assert!(run(63).is_err());
}

#[test]
fn a_kernel_describes_its_parameters_and_bounds() {
    let text = format!(
        "{HEADER}.entry k(.param .u8 a, .param .align 16 .b8 b[20], .param .u64 .ptr .global .align 1 c)
         .maxntid 64, 2, 1 .minnctapersm 2 {{ .shared .f64 tile[5]; }}"
    );
    let kernel = Module::parse(text.as_bytes()).unwrap().kernel("k").unwrap();
    let layout: Vec<_> =
        kernel.parameters().iter().map(|parameter| (parameter.offset, parameter.size)).collect();
    assert_eq!(layout, [(0, 1), (16, 20), (40, 8)]);
    assert_eq!(
        (kernel.parameter_bytes(), kernel.max_threads(), kernel.static_shared_bytes()),
        (48, Some(128), 40)
    );
}

#[test]
fn bad_addresses_are_faults() {
    for (body, kind, thread) in [
        (".shared .u32 s[4]; shl.b32 %r0, %t, 2; st.shared.u32 [%r0], 0;", FaultKind::OutOfBounds, 4),
        (".shared .u32 s[4]; ld.shared.u32 %r0, [s+-4];", FaultKind::OutOfBounds, 0),
        (".local .u32 l; ld.local.u32 %r0, [l+4];", FaultKind::OutOfBounds, 0),
        ("mov.u64 %d0, out; ld.param.u32 %r0, [%d0+8];", FaultKind::OutOfBounds, 0),
        ("ld.global.u64 %d0, [%mine];", FaultKind::Misaligned, 1),
        ("ld.global.u32 %r0, [%mine+1012];", FaultKind::Denied, 3),
        ("ld.u32 %r0, [0];", FaultKind::Denied, 0),
        (".local .u32 l; atom.add.u32 %r0, [l], 1;", FaultKind::IllegalInstruction, 0),
    ] {
        let fault = fault("", body, 32);
        assert_eq!((fault.kind, fault.thread[0]), (kind, thread), "{body}");
    }
}

#[test]
fn multimem_reduces_each_element() {
    let out = run(
        "st.global.v4.u32 [%out], {0x3f804000, 0x3fc00000, 7, 0};
         multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v2.bf16x2 {%r0, %r1}, [%out];
         multimem.st.relaxed.sys.global.v2.f32 [%out+16], {%r0, %r1};
         multimem.ld_reduce.max.v8.f16 {%h0, %h1, %h2, %h3, %h4, %h5, %h6, %h7}, [%out]; st.global.u16 [%out+24], %h4;
         multimem.red.release.sys.global.add.u32 [%out+8], 5;",
        1,
    );
    assert_eq!(out[2..7], [12, 0, 0x4000_4080, 0x4040_0000, 7]);
}

#[test]
fn an_asynchronous_copy_fills_with_zeros() {
    let out = run(
        ".shared .align 16 .b8 s[16]; st.global.v4.u32 [%out], {-1, -1, -1, -1};
         cp.async.cg.shared.global [s], [%out], 16, 6; cp.async.wait_all;
         ld.shared.v4.u32 {%r0, %r1, %r2, %r3}, [s]; st.global.v4.u32 [%out], {%r0, %r1, %r2, %r3};",
        1,
    );
    assert_eq!(out[..4], [u32::MAX, 0xffff, 0, 0]);
}

#[test]
fn an_mbarrier_holds_its_waiters_until_all_arrive() {
    let out = run(
        ".shared .b64 gate; .shared .u32 total; setp.eq.u32 %p0, %t, 0;
         @%p0 mbarrier.init.shared.b64 [gate], 70; @%p0 st.shared.u32 [total], 0; bar.sync 0;
         red.shared.add.u32 [total], 1; mbarrier.arrive.shared.b64 %d0, [gate];
         wait: mbarrier.try_wait.shared.b64 %p1, [gate], %d0; @!%p1 bra wait;
         ld.shared.u32 %r0, [total]; st.global.u32 [%mine], %r0;",
        70,
    );
    assert_eq!(out[..70], [70; 70]);
}

#[test]
fn a_cooperative_launch_passes_its_workspace() {
    let body = "mov.u32 %r0, %envreg2; mov.u32 %r1, %envreg1; or.b32 %r2, %r0, %r1; setp.eq.u32 %p0, %r2, 0;
        @%p0 trap; st.global.v2.u32 [%out], {%r0, %r1};";
    let mut config = LaunchConfig::new([1; 3], [1; 3]);
    config.grid_workspace = 0x12_0000_0034;
    assert_eq!(Setup::new(&module("", body), config).unwrap().run(100).unwrap()[..2], [0x34, 0x12]);
    assert!(fault("", body, 1).message.contains("cooperatively"));
}
