//! How every example starts.

/// The first GPU, or else the mock after saying why. Call it first in `main`.
pub fn platform() -> symgpu::Result<symgpu::Platform> {
    // Threads that share a GPU each need hardware queues, and drivers read how many to make as they start.
    if symgpu::Job::from_env()?.is_none() {
        for variable in ["CUDA_DEVICE_MAX_CONNECTIONS", "GPU_MAX_HW_QUEUES"] {
            // SAFETY: no other thread exists yet.
            unsafe { std::env::set_var(variable, "32") };
        }
    }
    symgpu::platform_or_mock(|why| eprintln!("{}\nUsing the mock.", why.cause()))
}
