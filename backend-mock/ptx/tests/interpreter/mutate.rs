//! Damages PTX, and takes the result as far as it will go.

use fastrand::Rng;
use symgpu_ptx::{Launch, LaunchConfig, Module};

use crate::machine::Machine;

const HOSTILE: &str = "0 1 -1 7 32 33 255 65536 2147483648 4294967295 9223372036854775808 18446744073709551615 \
    1.5 0f7FC00000 _ { } [ ] ( ) , ; : ! | @ < > + - \" /* // é .v2 .v4 .v8 .pred .b8 .s8 .b16 .s64 .b128 .f64 \
    .f16x2 .tf32 .e4m3x2 .s16x2 .shared .local .param .const .sat .wide .cc .rzi {} %tid.x %clock64";

fn tokens(text: &[u8]) -> Vec<&[u8]> {
    let in_word = |byte: u8| byte.is_ascii_alphanumeric() || b"_$".contains(&byte);
    text.chunk_by(|&a, &b| (in_word(a) || b".%".contains(&a)) && in_word(b)).collect()
}

/// Makes a few changes. Most put a token in the place of one like it, so that the text still parses.
pub fn mutate(text: &[u8], donor: &[u8], rng: &mut Rng) -> Vec<u8> {
    let (mut result, mut spare) = (tokens(text), tokens(donor));
    let hostile: Vec<_> = HOSTILE.split_whitespace().map(str::as_bytes).collect();
    spare.extend((0..spare.len() / 4 + 1).filter_map(|_| rng.choice(&hostile)));
    let class = |token: &[u8]| (token[0].is_ascii_digit(), token[0].is_ascii_alphabetic(), token[0] == b'.');
    for _ in 0..rng.usize(1..4) {
        let is_word = |&at: &usize| result[at].len() > 1 || result[at][0].is_ascii_digit();
        let anywhere = rng.usize(..result.len());
        let at = (anywhere..result.len()).find(is_word).unwrap_or(anywhere);
        match rng.u8(..16) {
            0 if result.len() > 1 => drop(result.remove(anywhere)),
            1 => result.insert(anywhere, hostile[rng.usize(..hostile.len())]),
            2 => result.insert(at, spare[rng.usize(..spare.len())]),
            3 => result.truncate(anywhere + 1),
            _ => {
                let mut candidates = (0..64).map(|_| spare[rng.usize(..spare.len())]);
                result[at] = candidates.find(|token| class(token) == class(result[at])).unwrap_or(b"0");
            }
        }
    }
    let mut bytes = result.concat();
    if rng.u8(..32) == 0 {
        let at = rng.usize(..bytes.len());
        bytes[at] = rng.u8(..);
    }
    bytes
}

/// Parses, decodes and briefly runs a text. Returns how many kernels ran, or `None` if it did not parse.
pub fn exercise(text: &[u8]) -> Option<usize> {
    let lines = 1..=text.split(|&byte| byte == b'\n').count() as u32;
    let check =
        |error: symgpu_ptx::Error| assert!(error.line().is_some_and(|line| lines.contains(&line)), "{error}");
    let module =
        Module::parse(text).map_err(check).ok().filter(|module| module.variables_size() < 1 << 20)?;
    let mut ran = 0;
    for kernel in module.survey().filter_map(|(_, kernel)| kernel.map_err(check).ok()) {
        let mut machine = Machine::default();
        let mut config = LaunchConfig::new([1; 3], kernel.required_block().unwrap_or([40, 1, 1]));
        config.dynamic_shared_bytes = 4096;
        config.variables_base = machine.allocate(&module.variables_image(machine.next_address()));
        let mut data = vec![0; 16 << 10];
        Rng::with_seed(text.len() as u64).fill(&mut data);
        let pointer = machine.allocate(&data).to_le_bytes();
        let parameters: Vec<_> = pointer.into_iter().cycle().take(kernel.parameter_bytes()).collect();
        if let Ok(launch) = Launch::new(kernel, config, &parameters) {
            // Any outcome will do but a panic.
            let _ = machine.run(&launch, 100, 3000);
            ran += 1;
        }
    }
    Some(ran)
}
