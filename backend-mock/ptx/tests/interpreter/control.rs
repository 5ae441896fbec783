//! Branches, calls, barriers and warp collectives.

use symgpu_ptx::FaultKind;

use crate::machine::Failure;
use crate::{FIRST_LINE, Setup, each, fault, run, run_with};

#[test]
fn lanes_leave_a_loop_apart_and_meet_again() {
    let out = run(
        "mov.u32 %r0, 0; mov.u32 %r1, 0;
         again: add.u32 %r0, %r0, %r1; add.u32 %r1, %r1, 1; setp.le.u32 %p0, %r1, %t; @%p0 bra again;
         activemask.b32 %r2; st.global.u32 [%mine], %r0; st.global.u32 [%mine+128], %r2;",
        32,
    );
    assert_eq!(out[..32], each(32, |t| t * (t + 1) / 2));
    assert_eq!(out[32..64], [u32::MAX; 32]);
}

#[test]
fn a_value_survives_in_a_register_that_is_written_on_only_some_laps() {
    let out = run(
        "mov.u32 %r1, 0;
         again: add.u32 %r3, %r1, 100; mul.lo.u32 %r4, %r3, 3; setp.eq.u32 %p0, %r1, 0; @%p0 mov.u32 %r0, %r4;
         st.global.u32 [%mine], %r0; add.u32 %r5, %r1, 7; xor.b32 %r6, %r5, 1; st.global.u32 [%mine+4], %r6;
         add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 3; @%p1 bra again;",
        1,
    );
    assert_eq!(out[..2], [300, 8]);
}

#[test]
fn labels_and_registers_belong_to_their_braces() {
    let block = "{ .reg .b32 %r1; mov.u32 %r1, 5; bra skip; trap; skip: add.u32 %r0, %r0, %r1; }";
    let out = run(
        &format!("mov.u32 %r0, 0; mov.u32 %r1, 1; {block} {block} st.global.v2.u32 [%out], {{%r0, %r1}};"),
        1,
    );
    assert_eq!(out[..2], [10, 1]);
}

#[test]
fn an_indexed_branch_takes_each_lane_to_its_target() {
    let out = run(
        "table: .branchtargets a, b, c; rem.u32 %r0, %t, 3; brx.idx %r0, table;
         a: st.global.u32 [%mine], 10; ret; b: st.global.u32 [%mine], 11; ret; c: st.global.u32 [%mine], 12;",
        32,
    );
    assert_eq!(out[..32], each(32, |t| 10 + t % 3));
}

const FIBONACCI: &str = ".func (.param .b32 result) fib(.param .b32 n) {
    .reg .b32 %n, %a, %b; .reg .pred %small; .param .b32 x; .param .b32 y;
    ld.param.b32 %n, [n]; setp.lt.u32 %small, %n, 2; st.param.b32 [result], %n; @%small ret;
    sub.u32 %n, %n, 1; st.param.b32 [x], %n; call (y), fib, (x); ld.param.b32 %a, [y];
    sub.u32 %n, %n, 1; st.param.b32 [x], %n; call (y), fib, (x); ld.param.b32 %b, [y];
    add.u32 %a, %a, %b; @!%small st.param.b32 [result], %a; ret; }\n";

#[test]
fn lanes_recurse_to_different_depths() {
    let out = run_with(FIBONACCI, "call (%r0), fib, (%t); st.global.u32 [%mine], %r0;", 10).unwrap();
    assert_eq!(out[..10], [0, 1, 1, 2, 3, 5, 8, 13, 21, 34]);
}

#[test]
fn endless_recursion_is_a_fault() {
    assert_eq!(fault(".func f() { call f; }\n", "call f;", 1).kind, FaultKind::StackOverflow);
}

#[test]
fn lanes_call_through_different_pointers() {
    let functions = ".func (.reg .b32 r) twice(.reg .b32 x) { add.u32 r, x, x; }
        .func (.reg .b32 r) square(.reg .b32 x) { mul.lo.u32 r, x, x; }
        .func (.reg .b32 r) refused(.reg .b32 x) { wmma.load r; }
        .global .u64 table[3] = {twice, square, refused};\n";
    let body = |count: u32| {
        format!(
            "rem.u32 %r0, %t, {count}; mov.u64 %d0, table; mad.wide.u32 %d0, %r0, 8, %d0; ld.global.u64 %d1, [%d0];
             shape: .callprototype (.reg .b32 _) _ (.reg .b32 _); call (%r1), %d1, (%t), shape;
             st.global.u32 [%mine], %r1;"
        )
    };
    assert_eq!(
        run_with(functions, &body(2), 32).unwrap()[..32],
        each(32, |t| if t % 2 == 0 { 2 * t } else { t * t })
    );
    assert!(fault(functions, &body(3), 32).message.contains("wmma.load"));
}

#[test]
fn a_barrier_orders_warps_and_ignores_threads_that_exited() {
    let out = run(
        ".shared .u32 cells[80]; setp.ge.u32 %p0, %t, 80; @%p0 exit;
         mov.u32 %r0, cells; mad.lo.u32 %r1, %t, 4, %r0; st.shared.u32 [%r1], %t; bar.sync 0;
         mad.lo.u32 %r1, %t, -4, %r0; ld.shared.u32 %r2, [%r1+316]; st.global.u32 [%mine], %r2;",
        128,
    );
    assert_eq!(out[..80], each(80, |t| 79 - t));
}

#[test]
fn barriers_reduce_predicates() {
    let out = run(
        "setp.lt.u32 %p0, %t, 40; bar.red.popc.u32 %r0, 0, %p0; bar.red.and.pred %p1, 1, %p0;
         bar.red.or.pred %p2, 1, !%p0; selp.u32 %r1, 1, 0, %p1; selp.u32 %r2, 1, 0, %p2;
         st.global.v4.u32 [%out], {%r0, %r1, %r2, 0};",
        70,
    );
    assert_eq!(out[..3], [40, 0, 1]);
}

#[test]
fn a_producer_arrives_without_waiting() {
    let out = run(
        ".shared .u32 cell; setp.lt.u32 %p0, %t, 32; @%p0 bra consume; setp.ge.u32 %p1, %t, 64; @%p1 bra end;
         st.shared.u32 [cell], 9; bar.arrive 3, 64; bra end;
         consume: bar.sync 3, 64; ld.shared.u32 %r0, [cell]; st.global.u32 [%mine], %r0;
         end: bar.sync 0;",
        96,
    );
    assert_eq!(out[..32], [9; 32]);
}

#[test]
fn warps_at_different_barriers_are_a_deadlock() {
    assert_eq!(run_with("", "shr.u32 %r0, %t, 5; bar.sync %r0;", 64), Err(Failure::Deadlock));
}

#[test]
fn lanes_shuffle_between_different_instructions() {
    let out = run(
        "and.b32 %r0, %t, 1; setp.eq.u32 %p0, %r0, 0; @%p0 bra even;
         add.u32 %r1, %t, 100; shfl.sync.bfly.b32 %r2, %r1, 1, 31, -1; st.global.u32 [%mine], %r2; ret;
         even: shfl.sync.bfly.b32 %r3, %t, 1, 31, -1; st.global.u32 [%mine], %r3;",
        32,
    );
    assert_eq!(out[..32], each(32, |t| if t % 2 == 0 { t + 101 } else { t - 1 }));
}

#[test]
fn tiles_of_a_warp_vote_and_reduce_on_their_own() {
    let out = run(
        "and.b32 %r0, %t, 24; shl.b32 %r0, 255, %r0; redux.sync.add.u32 %r1, %t, %r0;
         setp.lt.u32 %p0, %t, 12; vote.sync.ballot.b32 %r2, %p0, %r0;
         st.global.u32 [%mine], %r1; st.global.u32 [%mine+128], %r2;",
        32,
    );
    assert_eq!(out[..32], each(32, |t| 28 + 64 * (t / 8)));
    assert_eq!(out[32..64], each(32, |t| [0xff, 0xf00, 0, 0][t as usize / 8]));
}

#[test]
fn a_vote_completes_when_its_missing_lanes_exit() {
    let out = run(
        "setp.ge.u32 %p0, %t, 4; @%p0 bra end; vote.sync.ballot.b32 %r0, 1, -1; st.global.u32 [%mine], %r0; end:",
        32,
    );
    assert_eq!(out[..5], [15, 15, 15, 15, 0]);
}

#[test]
fn a_fault_names_its_line_and_thread() {
    let fault = fault("", "mov.u32 %r0, 0;\nshfl.sync.idx.b32 %r0, %t, 0, 31, 0xffff;", 32);
    assert_eq!(
        (fault.kind, fault.line, fault.thread),
        (FaultKind::IllegalInstruction, FIRST_LINE + 1, [16, 0, 0])
    );
}

fn c_string(name: &str, text: &str) -> String {
    let bytes: Vec<_> = text.bytes().map(|byte| byte.to_string()).collect();
    format!(".global .b8 {name}[{}] = {{{}}};\n", text.len() + 1, bytes.join(","))
}

#[test]
fn printf_formats_as_c_does() {
    let declarations = c_string("format", "%+05d|%-4x|%c|%8.3f|%g|%.2e|%#llX|%.2s|%*u|%a|100%%")
        + &c_string("word", "warp")
        + ".extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);\n";
    let body = ".local .align 8 .b8 list[80]; st.local.v2.u32 [list], {42, 255}; st.local.u32 [list+8], 65;
        st.local.f64 [list+16], -3.14159; st.local.f64 [list+24], 0.00001; st.local.f64 [list+32], 12345.678;
        st.local.u64 [list+40], 0xabcdef0123; mov.u64 %d0, word; st.local.u64 [list+48], %d0;
        st.local.v2.u32 [list+56], {3, 7}; st.local.f64 [list+64], 1.5;
        mov.u64 %d0, format; cvta.local.u64 %d1, list; call (%r0), vprintf, (%d0, %d1);";
    let mut setup =
        Setup::new(&crate::module(&declarations, body), symgpu_ptx::LaunchConfig::new([1; 3], [1; 3]))
            .unwrap();
    setup.run(100).unwrap();
    assert_eq!(
        setup.machine.printed,
        "+0042|ff  |A|  -3.142|1e-05|1.23e+04|0XABCDEF0123|wa|  7|0x1.8p+0|100%"
    );
}

#[test]
fn a_failed_assertion_says_where_and_what() {
    let declarations = c_string("what", "i < n")
        + &c_string("file", "a.cu")
        + &c_string("function", "k")
        + ".extern .func __assertfail(.param .b64 a, .param .b64 b, .param .b32 c, .param .b64 d, .param .b64 e);\n";
    let body = "mov.u64 %d0, what; mov.u64 %d1, file; mov.u64 %d2, function; setp.eq.u32 %p0, %t, 3;
        @%p0 call __assertfail, (%d0, %d1, 17, %d2, 1);";
    let fault = fault(&declarations, body, 8);
    assert_eq!((fault.kind, fault.thread[0]), (FaultKind::Assert, 3));
    assert_eq!(fault.message, "a.cu:17: k: assertion `i < n` failed");
}
