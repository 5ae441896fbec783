//! Lists the headers, the device sources and their PTX, for `src/embedded.rs`.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    // `inventory::submit!` names a target that older compilers do not know.
    println!("cargo::rustc-check-cfg=cfg(target_os, values(\"qnx\"))");
    let mut tables = String::new();
    for (table, folder) in [("HEADERS", "include"), ("SOURCES", "device"), ("PTX", "ptx")] {
        println!("cargo::rerun-if-changed={folder}");
        let folder = root.join(folder);
        writeln!(tables, "static {table}: &[(&str, &str)] = &[")?;
        for path in files_under(&folder)? {
            writeln!(tables, "({:?}, include_str!({path:?})),", path.strip_prefix(&folder)?)?;
        }
        writeln!(tables, "];")?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("embedded.rs"), tables)?)
}

fn files_under(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(files_under(&path)?);
        } else if path.extension().is_some_and(|end| end == "cu" || end == "cuh" || end == "ptx") {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
