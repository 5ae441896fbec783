//! Holds the manual's snippets to code that compiles and runs.
#![cfg(feature = "mock")]

#[rustfmt::skip]
mod snippets;

use std::fs;
use std::path::{Path, PathBuf};

/// A build script, as `kernels/build` tests one, and a fragment of a kernel.
const ELSEWHERE: [&str; 2] = ["// build.rs", "for (Deadline"];

fn files_in(folder: &str, extensions: &[&str]) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| extensions.iter().any(|wanted| path.extension() == Some(wanted.as_ref()))).collect()
}

fn without_spaces(text: &str) -> String {
    text.split_whitespace().collect()
}

#[test]
fn every_snippet_is_tested() {
    let read = |path: &Path| fs::read_to_string(path).unwrap();
    let tested: String =
        files_in("tests/manual", &["rs", "cu"]).iter().map(|path| without_spaces(&read(path))).collect();
    let mut count = 0;
    for page in files_in("docs", &["md"]).into_iter().chain(["README.md".into()]) {
        let text = read(&page);
        let blocks = text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
        for (_, code) in blocks.filter(|(language, _)| ["rust", "cpp"].contains(&language.trim())) {
            count += 1;
            assert!(
                ELSEWHERE.iter().any(|start| code.trim().starts_with(start))
                    || tested.contains(&without_spaces(code)),
                "tests/manual lacks this snippet of {}:\n{code}",
                page.display()
            );
        }
    }
    assert!(count > 20, "only {count} snippets were found");
}
