//! Finding the kernels that have system-scope atomic instructions, which lose updates between GPUs across PCIe.
//!
//! The device header's remote atomics fall back to a lock there. It marks their instructions, and those do not count.

use rustc_hash::FxHashSet;

/// `SYMGPU_GUARDED` of `memory.cuh`.
const GUARDED: &str = "symgpu: guarded";

/// The header's functions that are one atomic instruction, at system scope unless they are given another.
const HEADER_ATOMICS: [&str; 8] = [
    "signal_add",
    "fetch_add_relaxed",
    "fetch_add_release",
    "fetch_add_acq_rel",
    "fetch_or_relaxed",
    "fetch_and_relaxed",
    "exchange_relaxed",
    "compare_exchange_relaxed",
];

/// The kernels of a module that are known to have such an instruction.
#[derive(Debug, Default)]
pub struct SystemAtomics {
    /// Source is not parsed, so a call anywhere in it counts for all its kernels.
    in_source: bool,
    functions: FxHashSet<String>,
}

impl SystemAtomics {
    /// Whether this kernel has one.
    pub fn contains(&self, kernel: &str) -> bool {
        self.in_source || self.functions.contains(kernel)
    }

    /// Follows calls between the functions of the text.
    pub fn of_ptx(ptx: &[u8]) -> Self {
        let (text, mut functions) = (String::from_utf8_lossy(ptx), FxHashSet::default());
        if !text.lines().any(is_bare_atomic) {
            return Self::default();
        }
        let mut definitions: Vec<(&str, Vec<&str>)> = Vec::new();
        for line in text.lines() {
            definitions.extend(function_name(code(line)).map(|name| (name, Vec::new())));
            definitions.last_mut().into_iter().for_each(|(_, lines)| lines.push(line));
        }
        // Each pass adds the callers of the functions found so far.
        loop {
            let known = functions.len();
            for (name, lines) in &definitions {
                let calls_one = |line| identifiers(code(line)).any(|word| functions.contains(word));
                if lines.iter().any(|line| is_bare_atomic(line) || known > 0 && calls_one(line)) {
                    functions.insert((*name).to_owned());
                }
            }
            if functions.len() == known {
                return Self { in_source: false, functions };
            }
        }
    }

    /// For CUDA or HIP C++, with the name and the text of each header.
    pub fn of_source(text: &str, headers: &[(String, String)]) -> Self {
        let own_headers = headers.iter().filter(|(name, _)| !name.starts_with("symgpu/"));
        let mut lines = own_headers.flat_map(|(_, text)| text.lines()).chain(text.lines());
        Self { in_source: lines.any(|line| calls_atomic(code(line))), ..Self::default() }
    }
}

fn code(line: &str) -> &str {
    line.split_once("//").map_or(line, |(code, _)| code)
}

fn is_in_identifier(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_$".contains(character)
}

fn identifiers(code: &str) -> impl Iterator<Item = &str> {
    code.split(|character| !is_in_identifier(character)).filter(|word| !word.is_empty())
}

/// The name in `.entry name(` or `.func (result) name(`.
fn function_name(code: &str) -> Option<&str> {
    let (_, rest) = code.split_once(".entry").or_else(|| code.split_once(".func"))?;
    let rest = rest.trim_start();
    identifiers(if rest.starts_with('(') { rest.split_once(')')?.1 } else { rest }).next()
}

fn is_bare_atomic(line: &str) -> bool {
    let is_one = |word: &str| {
        (word.starts_with("atom.") || word.starts_with("red.")) && word.split('.').any(|part| part == "sys")
    };
    line.contains(".sys") && !line.contains(GUARDED) && code(line).split([' ', '\t', '{', ';']).any(is_one)
}

fn calls_atomic(code: &str) -> bool {
    let has_system_scope = |name: &str| {
        code.split(name).skip(1).any(|rest| match rest.strip_prefix('<') {
            Some(arguments) => identifiers(arguments).take(3).any(|word| word == "System"),
            None => rest.starts_with('('),
        })
    };
    identifiers(code).any(|word| {
        word.starts_with("atomic") && word.ends_with("_system")
            || HEADER_ATOMICS.contains(&word) && has_system_scope(word)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ptx_is_judged_for_each_kernel_with_what_it_calls() {
        let found = SystemAtomics::of_ptx(
            b".func (.param .b32 result) outer();
            .visible .entry indirect() { call.uni (result),
                outer, (); }
            .func (.param .b32 result) outer() { call.uni inner, (); }
            .func inner() { @%p1 red.global.sys.add.u64 [%rd1], 1; }
            .visible .entry direct() {atom.release.sys.global.add.u64 %rd1, [%rd2], 1; }
            // .globl direct
            .visible .entry guarded() {
                atom.release.sys.global.add.u64 %rd1, [%rd2], 1; // symgpu: guarded
            }
            .visible .entry others() {
                atom.gpu.global.add.u32 %r1, [%rd1], 1; ld.acquire.sys.u32 %r1, [%rd1]; // red.sys
                multimem.red.relaxed.sys.global.add.u32 [%rd1], 1;
            }",
        );
        let kernels = ["indirect", "direct", "guarded", "others"];
        assert_eq!(kernels.map(|kernel| found.contains(kernel)), [true, true, false, false]);
    }

    #[test]
    fn source_is_judged_as_a_whole() {
        let has_one = |text, header: &str, in_header: &str| {
            SystemAtomics::of_source(text, &[(header.into(), in_header.into())]).contains("any")
        };
        for call in ["signal_add(a, 1)", "atomicCAS_system(a, 0, 1)", "fetch_or_relaxed<Scope::System>(a, 1)"]
        {
            assert!(has_one(call, "", ""), "{call}");
            assert!(has_one("", "mine.cuh", call), "{call}");
            assert!(!has_one("", "symgpu/memory.cuh", call), "{call}");
        }
        for call in ["// signal_add(a, 1)", "atomicAdd(a, 1)", "fetch_or_relaxed<Scope::Device>(a, 1)"] {
            assert!(!has_one(call, "", ""), "{call}");
        }
    }
}
