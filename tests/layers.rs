//! The modules of `symgpu-hal` and `symgpu-team` import in one direction: the order of their `lib.rs`.

use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

fn imports_from_above(folder: &str, allowed_from_root: &[&str]) -> Vec<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let lib = fs::read_to_string(root.join("lib.rs")).unwrap();
    let lib = lib.split("#[cfg(test)]").next().unwrap();
    let modules: Vec<_> = lib
        .lines()
        .filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'))
        .collect();
    assert!(modules.len() > 10, "{modules:?}");
    let mut wrong = Vec::new();
    for (index, module) in modules.iter().enumerate() {
        for file in sources(&root.join(module)) {
            let text = fs::read_to_string(&file).unwrap();
            // A macro's `$crate` is resolved where the macro is used.
            for line in
                text.lines().filter(|line| !line.trim_start().starts_with("//") && !line.contains("$crate"))
            {
                for path in line.split("crate::").skip(1) {
                    let mut names = path
                        .split(|c: char| !c.is_alphanumeric() && c != '_')
                        .filter(|name| !name.is_empty());
                    let is_allowed =
                        |name: &str| modules[..=index].contains(&name) || allowed_from_root.contains(&name);
                    let is_right = if path.starts_with('{') {
                        names.all(is_allowed)
                    } else {
                        names.next().is_some_and(is_allowed)
                    };
                    if !is_right {
                        wrong.push(format!("{}: {}", file.display(), line.trim()));
                    }
                }
            }
        }
    }
    wrong
}

#[test]
fn each_module_imports_only_those_before_it() {
    let wrong = [
        imports_from_above("hal/src", &["Error", "ErrorKind", "Result", "buffer_basics"]),
        imports_from_above("team/src", &[]),
    ];
    assert!(wrong.concat().is_empty(), "{wrong:#?}");
}

#[test]
fn the_kernels_are_written_on_the_documented_api() {
    for file in sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels/src")) {
        let text = fs::read_to_string(&file).unwrap();
        assert!(
            !["symgpu_hal::internal", "symgpu_team::internal"].iter().any(|path| text.contains(path)),
            "{file:?}"
        );
    }
}
