//! Modules, compiling, and when a kernel is ready.

use super::probes::{PROBES, Step, Waits};
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(6, ptx_loads_as_editors_and_compilers_leave_it),
        on_device!(6, malformed_ptx_is_refused),
        on_device!(6, a_missing_kernel_is_named),
        on_device!(7, source_compiles_with_headers_and_options),
        on_device!(7, a_compile_error_holds_the_log),
        on_device!(8, queued_work_keeps_its_module),
        on_device!(9, a_first_launch_releases_a_waiting_kernel),
        on_device!(9, a_first_launch_with_a_large_stack_releases_a_waiting_kernel),
    ]
}

fn ptx_loads_as_editors_and_compilers_leave_it(cx: &Context) -> Verdict {
    let (stream, ptx) = (cx.stream()?, PROBES.ptx);
    let count = stream.zeros::<u64>(1)?;
    for text in
        [ptx.replace('\n', "\r\n"), format!("\u{feff}{ptx}"), format!("{ptx}\0"), ptx.trim_end().into()]
    {
        let kernel = cx.device().load_ptx(text)?.kernel("count_blocks")?;
        // SAFETY: the kernel adds to one word.
        unsafe { stream.launch(&kernel, Launch::new(1, 1), &[&count]) }?;
    }
    expect_same(&stream.download(&count)?, &[4])
}

fn malformed_ptx_is_refused(cx: &Context) -> Verdict {
    let (cut, unknown) =
        (PROBES.ptx.rfind("ret;").unwrap(), PROBES.ptx.replace("ret;", "no_such_instruction;"));
    for text in ["", "\0", "hello", "\x7fELF\x02\x01\x01", "// only a comment", &PROBES.ptx[..cut], &unknown]
    {
        let kernel = cx.device().load_ptx(text).and_then(|module| module.kernel("store_at"));
        kernel.fails_with(ErrorKind::InvalidKernel).map_err(|stop| stop.within(format!("{text:.20?}")))?;
    }
    for (text, words) in [(&b"./kernels.ptx"[..], "a file's name"), (b"\xff\xfe/\0/\0", "UTF-16")] {
        let error = cx.device().load_ptx(text).fails_with(ErrorKind::InvalidKernel)?;
        assert!(error.cause().contains(words), "{error}");
    }
    steps_once(cx, Step::load(cx.device())?)
}

fn steps_once(cx: &Context, step: Step) -> Verdict {
    let (stream, start) = (cx.stream()?, cx.random(33));
    let mut values = stream.upload(&start)?;
    step.queue(&stream, &mut values, 1)?;
    expect_same(&stream.download(&values)?, &Step::model(&start, [1]))
}

fn a_missing_kernel_is_named(cx: &Context) -> Verdict {
    let module = PROBES.load(cx.device())?;
    module.kernel("stepp").fails_with(ErrorKind::InvalidKernel)?.mentions(&["stepp"])?;
    for name in ["", "ste", "STEP", "step\0"] {
        assert!(module.kernel(name).is_err(), "a kernel named {name:?} was found");
    }
    assert_eq!(module.kernel("step")?.name(), "step");
    Ok(())
}

fn compile(cx: &Context, source: &Source) -> Verdict<Result<Module>> {
    match cx.device().compile(source) {
        Err(error) if error.kind() == ErrorKind::Unavailable => skip(error.cause()),
        compiled => Ok(compiled),
    }
}

fn source_compiles_with_headers_and_options(cx: &Context) -> Verdict {
    let text = "#include \"symgpu.cuh\"\n#include \"mine.h\"\n\
                SYMGPU_KERNEL void sum(symgpu::u32* out) { *out = FROM_HEADER + FROM_OPTION; }";
    let stream = cx.stream()?;
    let out = stream.zeros::<u32>(1)?;
    // Only a header or an option differs, which a cache must notice.
    for (header, option) in [(100, 1), (100, 2), (200, 2)] {
        let source = source_with_header("sum.cu", text)
            .header("mine.h", format!("#define FROM_HEADER {header}"))
            .option(format!("-DFROM_OPTION={option}"));
        let kernel = compile(cx, &source)??.kernel("sum")?;
        // SAFETY: the kernel writes one element.
        unsafe { stream.launch(&kernel, Launch::new(1, 1), &[&out]) }?;
        expect_same(&stream.download(&out)?, &[header + option])?;
    }
    Ok(())
}

fn a_compile_error_holds_the_log(cx: &Context) -> Verdict {
    let source =
        Source::new("broken.cu", "extern \"C\" __global__ void k(int* out) { *out = never_declared; }");
    compile(cx, &source)?.fails_with(ErrorKind::InvalidKernel)?.mentions(&["broken.cu", "never_declared"])
}

fn queued_work_keeps_its_module(cx: &Context) -> Verdict {
    let (stream, step, start) = (cx.stream()?, Step::load(cx.device())?, cx.random(33));
    let mut values = stream.upload(&start)?;
    let hold = Hold::new(&stream)?;
    step.queue(&stream, &mut values, 1)?;
    drop(step);
    cx.pause();
    hold.release();
    expect_same(&stream.download(&values)?, &Step::model(&start, [1]))
}

fn a_first_launch_releases_a_waiting_kernel(cx: &Context) -> Verdict {
    release_a_waiting_kernel(cx, "raise_flag")
}

fn a_first_launch_with_a_large_stack_releases_a_waiting_kernel(cx: &Context) -> Verdict {
    release_a_waiting_kernel(cx, "raise_flag_with_a_large_stack")
}

fn release_a_waiting_kernel(cx: &Context, name: &str) -> Verdict {
    let (waiter, raiser) = (PROBES.kernel(cx.device(), "await_flag")?, PROBES.kernel(cx.device(), name)?);
    let (a, b) = (cx.stream()?, cx.stream()?);
    let (flag, seen) = (a.zeros::<u64>(1)?, a.zeros::<u32>(1)?);
    a.synchronize()?;
    // SAFETY: these are the kernel's types, and its wait is bounded.
    unsafe { a.launch(&waiter, Launch::new(1, 1), &[&flag, &seen, &Waits]) }?;
    cx.pause();
    // SAFETY: the kernel writes one word.
    unsafe { b.launch(&raiser, Launch::new(1, 1), &[&flag]) }?;
    expect_same(&a.download(&seen)?, &[1])
}
