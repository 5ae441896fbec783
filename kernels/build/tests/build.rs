//! The tests that need a compiler are ignored unless asked for, as CI does.

use std::fs;

use symgpu_build::{Compiler, ErrorKind, Ptx};

type Outcome = Result<(), Box<dyn std::error::Error>>;

const SOURCE: &str = r#"
#include "symgpu.cuh"
#include "value.cuh"
SYMGPU_KERNEL void greet(symgpu::Team team, symgpu::Symmetric<symgpu::u64> word) {
  symgpu::signal_set(word.peer(0), VALUE + EXTRA);
  symgpu::barrier(team);
}
"#;

fn compiles_and_reports_mistakes(compiler: Compiler) -> Outcome {
    let folder = tempfile::tempdir()?;
    let source = folder.path().join("my kernel.cu");
    // With a byte-order mark, Windows line ends and a comment in Latin-1.
    fs::write(
        &source,
        ["\u{feff}".as_bytes(), SOURCE.replace('\n', "\r\n").as_bytes(), b"// Gr\xf6\xdfe\r\n"].concat(),
    )?;
    let ptx = Ptx::new(&source).compiler(compiler).out_dir(folder.path().join("out"));
    // A changed include must show, also where results are cached.
    for (value, sum) in [(1200, "1234"), (5600, "5634")] {
        fs::write(folder.path().join("value.cuh"), format!("#define VALUE {value}\n"))?;
        let path = ptx.clone().option("-DEXTRA=34").build()?;
        assert_eq!(path, folder.path().join("out/my kernel.ptx"));
        let text = fs::read_to_string(path)?;
        assert_eq!(text.contains(".loc\t"), compiler != Compiler::Clang);
        for expected in [".target sm_75", ".entry greet", "st.release.sys", sum] {
            assert!(text.contains(expected), "{expected} is missing from:\n{text}");
        }
    }
    let error = ptx.build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidKernel);
    assert!(error.cause().contains("EXTRA"), "{error}");
    Ok(())
}

#[test]
#[ignore = "needs nvcc"]
fn nvcc() -> Outcome {
    compiles_and_reports_mistakes(Compiler::Nvcc)
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc() -> Outcome {
    compiles_and_reports_mistakes(Compiler::Nvrtc)
}

#[test]
#[ignore = "needs clang"]
fn clang() -> Outcome {
    compiles_and_reports_mistakes(Compiler::Clang)
}

#[test]
fn a_missing_source_is_named() -> Outcome {
    let folder = tempfile::tempdir()?;
    let error = Ptx::new("absent.cu").out_dir(folder.path()).build().unwrap_err();
    assert!(error.to_string().starts_with("Ptx::build: cannot read absent.cu"), "{error}");
    Ok(())
}

#[test]
fn utf_16_is_refused_by_name() -> Outcome {
    let folder = tempfile::tempdir()?;
    let source = folder.path().join("wide.cu");
    fs::write(&source, b"\xff\xfe/\0/\0")?;
    let error = Ptx::new(source).out_dir(folder.path()).build().unwrap_err();
    assert!(error.cause().ends_with("wide.cu is in UTF-16; save it as UTF-8"), "{error}");
    Ok(())
}
