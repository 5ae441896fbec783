//! Where the toolkit's libraries may be.

/// The paths to try for `lib{name}`, newest first. A driver cannot run one of a newer major version than its own.
pub(crate) fn candidates(name: &str, driver_major: i32) -> Vec<String> {
    let files: Vec<_> = (12..=driver_major).rev().map(|major| format!("lib{name}.so.{major}")).collect();
    let roots = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(|variable| std::env::var(variable).ok());
    let mut paths = files.clone();
    for root in roots.chain(["/usr/local/cuda".into()]) {
        paths.extend(files.iter().map(|file| format!("{root}/lib64/{file}")));
    }
    paths
}
