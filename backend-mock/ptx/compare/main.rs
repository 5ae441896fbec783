//! Runs kernels on an NVIDIA GPU and on the interpreter, and compares their output.
//!
//! `generate.py` makes the PTX files, and a `.cases` file beside each. See `docs/interpreter.md`.

mod case;
mod gpu;
mod inputs;
#[path = "../tests/interpreter/machine.rs"]
mod machine;

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Mutex;

use case::{Agreement, BUFFER_BYTES, Case};
use clap::Parser;
use gpu::Gpu;
use machine::Machine;
use symgpu_ptx::{Launch, LaunchConfig, Module};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Parser)]
#[command(about = "Compares the PTX interpreter with an NVIDIA GPU")]
struct Options {
    /// Sets of inputs for each kernel. The first holds the special values.
    #[arg(long, default_value_t = 8)]
    rounds: u64,
    /// Save the GPU's output of the first round beside each file, whole and as a `.hashes` file.
    #[arg(long)]
    record: bool,
    /// Compare with the saved output; needs no GPU.
    #[arg(long, conflicts_with_all = ["record", "rounds"])]
    replay: bool,
    /// Compare with the hashes of a GPU's output, of which this folder has a file for each module; needs no
    /// GPU. Kernels with a tolerance are skipped.
    #[arg(long, conflicts_with_all = ["record", "rounds", "replay"])]
    hashes: Option<PathBuf>,
    /// The `.cases` files.
    #[arg(required = true)]
    files: Vec<PathBuf>,
}

/// Kernels by their [`Agreement`], and then those that failed.
type Tally = [usize; 4];

fn interpret(module: &Module, case: &Case, inputs: &[Vec<u8>; 3]) -> Result<Vec<u8>> {
    let kernel = module.kernel(&case.kernel)?;
    let mut machine = Machine::default();
    let mut config = LaunchConfig::new(case.grid, case.block);
    config.dynamic_shared_bytes = case.shared;
    config.variables_base = machine.allocate(&module.variables_image(machine.next_address()));
    if case.cooperative {
        config.grid_workspace = machine.allocate(&[0; Launch::GRID_WORKSPACE_BYTES]);
    }
    let mut parameters: Vec<_> =
        inputs.iter().flat_map(|input| machine.allocate(input).to_le_bytes()).collect();
    let out = machine.allocate(&[0; BUFFER_BYTES]);
    parameters.extend(out.to_le_bytes());
    // Triton adds pointers to scratch memory, which these kernels do not use.
    parameters.resize(kernel.parameter_bytes(), 0);
    let launch = Launch::new(kernel, config, &parameters)?;
    machine.run(&launch, 500, 200_000_000).map_err(|failure| format!("{failure:?}"))?;
    Ok(machine.bytes(out, BUFFER_BYTES).ok_or("the output is not in memory")?.to_vec())
}

/// A line of a `.hashes` file, with the FNV-1a hash of an output less its trailing zeros.
fn hash_line(case: &Case, output: &[u8]) -> String {
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x} {}\n", written(output).iter().fold(0xcbf2_9ce4_8422_2325, step), case.kernel)
}

fn written(output: &[u8]) -> &[u8] {
    &output[..output.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}

fn compare_hash(module: &Module, case: &Case, hashes: &str) -> Result<Agreement> {
    if case.has_tolerance() {
        return Ok(Agreement::Skipped);
    }
    let line = hash_line(case, &interpret(module, case, &inputs::generate(&case.inputs, 0))?);
    if hashes.contains(&line) { Ok(Agreement::Exact) } else { Err("no such hash was recorded".into()) }
}

fn compare_case(
    options: &Options,
    file: &Path,
    module: &Module,
    loaded: Option<&gpu::Module>,
    case: &Case,
) -> Result<Agreement> {
    let record = file.with_extension("gpu").join(&case.kernel);
    let mut worst = Agreement::Exact;
    for round in 0..if options.replay { 1 } else { options.rounds } {
        let inputs = inputs::generate(&case.inputs, round);
        let mut expected = match loaded {
            Some(loaded) => loaded.run(case, &inputs)?,
            None => fs::read(&record).unwrap_or_default(),
        };

        if options.record && round == 0 {
            fs::create_dir_all(file.with_extension("gpu"))?;
            fs::write(&record, written(&expected))?;
        }
        let found = interpret(module, case, &inputs)?;
        if written(&expected).is_empty() && round == 0 {
            return Err("the GPU wrote nothing, or its output was not saved".into());
        }
        expected.resize(BUFFER_BYTES, 0);
        worst = worst
            .max(case.compare(&inputs, &expected, &found).map_err(|why| format!("round {round}: {why}"))?);
    }
    Ok(worst)
}

fn compare_file(options: &Options, gpu: Option<&Gpu>, file: &Path) -> Result<Tally> {
    let ptx = fs::read(file.with_extension("ptx"))?;
    let loaded = gpu.map(|gpu| gpu.load(&ptx)).transpose()?;
    let module = Module::parse(&ptx)?;
    let hashes_file = file.with_extension("hashes");
    let name = hashes_file.file_name().unwrap_or_default();
    let hashes = options.hashes.as_ref().map(|folder| fs::read_to_string(folder.join(name))).transpose()?;
    let (mut tally, mut recorded) = (Tally::default(), String::new());
    for line in fs::read_to_string(file)?.lines() {
        let case = Case::parse(line)?;
        let result = match &hashes {
            Some(hashes) => compare_hash(&module, &case, hashes),
            None => compare_case(options, file, &module, loaded.as_ref(), &case),
        };
        if options.record
            && !case.has_tolerance()
            && let Ok(output) = fs::read(file.with_extension("gpu").join(&case.kernel))
        {
            recorded += &hash_line(&case, &output);
        }
        match result {
            Ok(agreement) => tally[agreement as usize] += 1,
            Err(error) => {
                println!("FAILED {} {}: {error}", file.display(), case.kernel);
                tally[3] += 1;
            }
        }
    }
    if options.record {
        fs::write(&hashes_file, recorded)?;
    }
    Ok(tally)
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let gpu = if options.replay || options.hashes.is_some() { None } else { Some(Gpu::open()?) };
    let (queue, total) = (Mutex::new(options.files.iter()), Mutex::new(Tally::default()));
    let next = || queue.lock().expect("no worker panics").next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(file) = next() {
                    let tally = compare_file(&options, gpu.as_ref(), file).unwrap_or_else(|error| {
                        println!("FAILED {}: {error}", file.display());
                        [0, 0, 0, 1]
                    });
                    println!("{}: {}", file.display(), summary(tally));
                    let mut total = total.lock().expect("no worker panics");
                    total.iter_mut().zip(tally).for_each(|(sum, count)| *sum += count);
                }
            });
        }
    });
    let total = total.into_inner()?;
    println!("{}", summary(total));
    Ok(ExitCode::from(u8::from(total[3] != 0)))
}

fn summary([exact, close, skipped, failed]: Tally) -> String {
    format!("{exact} kernels bit for bit, {close} within tolerance, {skipped} skipped, {failed} failed")
}
