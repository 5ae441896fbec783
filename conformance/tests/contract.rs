//! Holds the contract's rules and the cases together.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

fn docs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs")
}

/// Each page's area and text.
fn pages() -> Vec<(String, String)> {
    let paths = fs::read_dir(docs().join("contract")).unwrap().map(|entry| entry.unwrap().path());
    paths
        .map(|path| (path.file_stem().unwrap().to_str().unwrap().into(), fs::read_to_string(&path).unwrap()))
        .collect()
}

/// A rule is a list item that starts with its name in bold.
fn rules() -> BTreeSet<String> {
    let mut rules = BTreeSet::new();
    for (area, text) in pages() {
        let start = format!("- **{area}.");
        for rest in text.lines().filter_map(|line| line.strip_prefix(&start)) {
            let number: String = rest.chars().take_while(char::is_ascii_digit).collect();
            assert!(rules.insert(format!("{area}.{number}")), "{area}.{number} is stated twice");
        }
    }
    rules
}

#[test]
fn every_rule_has_a_case_and_every_case_a_rule() {
    let (stated, cases) = (rules(), symgpu_conformance::cases());
    let checked: BTreeSet<_> = cases.iter().map(|case| case.rule().to_owned()).collect();
    let unchecked: Vec<_> = stated.difference(&checked).collect();
    let unstated: Vec<_> = cases.iter().filter(|case| !stated.contains(case.rule())).collect();
    assert!(
        unchecked.is_empty() && unstated.is_empty(),
        "rules with no case: {unchecked:?}\ncases with no rule: {unstated:?}"
    );
}

#[test]
fn the_index_lists_every_page() {
    let index = fs::read_to_string(docs().join("contract.md")).unwrap();
    for (area, _) in pages() {
        assert!(index.contains(&format!("(contract/{area}.md)")), "docs/contract.md does not link to {area}");
    }
}

#[test]
fn names_are_unique() {
    let mut names = BTreeSet::new();
    for case in symgpu_conformance::cases() {
        assert!(names.insert(case.name().to_owned()), "two cases are named {}", case.name());
    }
}
