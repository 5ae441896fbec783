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
        on_device!(11, ptx_that_is_loaded_already_needs_no_wait),
        on_device!(11, each_load_has_its_own_variables),
        on_device!(11, a_load_behind_another_rank_fails_soon).expects_timeouts(),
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

fn ptx_that_is_loaded_already_needs_no_wait(cx: &Context) -> Verdict {
    let (_first, side) = (cx.device().load_ptx(PROBES.ptx)?, cx.stream()?);
    let _hold = Hold::new(&side)?;
    steps_once(cx, Step::load(cx.device())?)
}

fn each_load_has_its_own_variables(cx: &Context) -> Verdict {
    const COUNTER: &str = ".version 7.0\n.target sm_70\n.address_size 64\n.global .u32 calls;
        .visible .entry count(.param .u64 to) {
            .reg .u64 %to; .reg .u32 %old;
            ld.param.u64 %to, [to]; atom.global.add.u32 %old, [calls], 1; st.u32 [%to], %old; ret;
        }";
    let (stream, side, platform) = (cx.stream()?, cx.stream()?, cx.platform().clone());
    let (first, earlier_calls) = (cx.device().load_ptx(COUNTER)?.kernel("count")?, stream.zeros::<u32>(1)?);
    let hold = Hold::new(&side)?;
    let late = Task::spawn(cx.platform(), move || {
        platform.sleep(Duration::from_millis(50));
        hold.release();
        Ok(())
    })?;
    for kernel in [first, cx.device().load_ptx(COUNTER)?.kernel("count")?] {
        // SAFETY: the kernel writes one word.
        unsafe { stream.launch(&kernel, Launch::new(1, 1), &[&earlier_calls]) }?;
        expect_same(&stream.download(&earlier_calls)?, &[0])?;
    }
    late.join()
}

fn a_load_behind_another_rank_fails_soon(cx: &Context) -> Verdict {
    let rank = |team: Team| -> Verdict {
        let stream = cx.stream()?;
        let _hold = (team.rank() == 0).then(|| Hold::new(&stream)).transpose()?;
        team.host_barrier()?;
        let refused = (team.rank() == 1).then(|| PROBES.load(team.device()).fails_with(ErrorKind::Timeout));
        team.host_barrier()?;
        refused.transpose()?.map_or(Ok(()), |error| error.mentions(&["10s", "load modules"]))
    };
    let options = cx.team_options().devices([cx.device().ordinal()]);
    options.threads(cx.platform(), 2, |team| Ok(rank(team)))?.into_iter().collect()
}
