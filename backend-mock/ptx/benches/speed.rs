//! Thread-instructions a second on one core, with a hook that only moves the data. Results are checked.
//! PTX files given as arguments are parsed and decoded against the clock.

#[path = "../tests/interpreter/machine.rs"]
mod machine;

use std::error::Error;
use std::time::Duration;

use machine::Machine;
use rustix::time::{ClockId, clock_gettime};
use symgpu_ptx::{Launch, LaunchConfig, Module};

const THREADS: u32 = 256;

struct Workload {
    name: &'static str,
    /// Makes `y` from the word `x`, which is number `i` of its buffer.
    body: &'static str,
    expected: fn(&[u32], usize) -> u32,
}

const WORKLOADS: [Workload; 5] = [
    Workload { name: "streaming", body: "fma.rn.f32 y, x, 0f40000000, x;", expected: |x, i| (3.0 * f32::from_bits(x[i])).to_bits() },
    Workload {
        name: "arithmetic",
        body: "mov.u32 y, x; mov.u32 n, 0; hash: mad.lo.u32 y, y, 747796405, n; shr.u32 m, y, 15; xor.b32 y, y, m;
               add.u32 n, n, 1; setp.lt.u32 p, n, 16; @p bra hash;",
        expected: |x, i| (0..16).fold(x[i], |y, n| y.wrapping_mul(747796405).wrapping_add(n) ^ y.wrapping_mul(747796405).wrapping_add(n) >> 15),
    },
    Workload {
        name: "divergent",
        body: "mov.u32 y, 0; and.b32 n, x, 31; step: and.b32 m, n, 1; setp.eq.u32 p, m, 0; @p bra even;
               add.u32 y, y, x; bra next; even: xor.b32 y, y, n; next: sub.s32 n, n, 1; setp.ge.s32 p, n, 0; @p bra step;",
        expected: |x, i| (0..=x[i] & 31).rev().fold(0, |y, n| if n % 2 == 0 { y ^ n } else { y.wrapping_add(x[i]) }),
    },
    Workload {
        name: "shared memory",
        body: "shl.b32 n, t, 2; st.shared.u32 [n], x; bar.sync 0; xor.b32 n, n, 1020; ld.shared.u32 y, [n]; bar.sync 0;",
        expected: |x, i| x[i ^ 255],
    },
    Workload {
        name: "shuffles",
        body: "mov.u32 y, x; mov.u32 n, 16; fold: shfl.sync.bfly.b32 m, y, n, 31, -1; xor.b32 y, y, m;
               shr.u32 n, n, 1; setp.ne.u32 p, n, 0; @p bra fold;",
        expected: |x, i| x[i & !31..][..32].iter().fold(0, |y, x| y ^ x),
    },
];

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let start = now();
    (work(), now() - start)
}

fn measure(workload: &Workload, words: usize) -> Result<(), Box<dyn Error>> {
    let text = format!(
        ".version 8.0\n.target sm_70\n.address_size 64\n.entry k(.param .u64 data) {{
         .reg .b32 i, t, x, y, n, m; .reg .b64 base, at; .reg .pred p; .shared .u32 tile[{THREADS}];
         ld.param.u64 base, [data]; mov.u32 t, %tid.x; mov.u32 i, t;
         again: mad.wide.u32 at, i, 4, base; ld.global.u32 x, [at]; {} st.global.u32 [at], y;
         add.u32 i, i, {THREADS}; setp.lt.u32 p, i, {words}; @p bra again; }}",
        workload.body
    );
    let input: Vec<_> = (0..words).map(|_| fastrand::f32().to_bits()).collect();
    let mut machine = Machine::default();
    let data = machine.allocate(&input.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
    let kernel = Module::parse(text.as_bytes())?.kernel("k")?;
    let launch = Launch::new(kernel, LaunchConfig::new([1; 3], [THREADS, 1, 1]), &data.to_le_bytes())?;
    let (result, time) = timed(|| machine.run(&launch, 1000, u64::MAX));
    result.map_err(|failure| format!("{failure:?}"))?;
    let output = machine.bytes(data, 4 * words).ok_or("the output is not in memory")?.as_chunks().0;
    if (0..words).any(|i| u32::from_le_bytes(output[i]) != (workload.expected)(&input, i)) {
        return Err(format!("{}: wrong results", workload.name).into());
    }
    // Lanes that wait for others to finish a branch are not counted.
    let rate = machine.thread_instructions as f64 / time.as_secs_f64() / 1e6;
    println!(
        "{:14} {words:8} words {:8.1} ms {rate:7.0} million thread-instructions/s",
        workload.name,
        1e3 * time.as_secs_f64()
    );
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    for workload in &WORKLOADS {
        for words in [100 << 10, 1000 << 10] {
            measure(workload, if cfg!(debug_assertions) { words / 10 } else { words })?;
        }
    }
    for path in std::env::args().skip(1).filter(|argument| !argument.starts_with("--")) {
        let text = std::fs::read(&path)?;
        let (module, parsing) = timed(|| Module::parse(&text));
        let module = module?;
        let slowest =
            module.kernel_names().map(|name| timed(|| module.kernel(name)).1).max().unwrap_or_default();
        println!(
            "{path}: {} KiB parsed in {parsing:.2?}, its slowest kernel decoded in {slowest:.2?}",
            text.len() >> 10
        );
    }
    Ok(())
}
