//! Ranks that share a GPU each need hardware queues, and the drivers read how many to make as they start.

const VARIABLES: [&str; 2] = ["CUDA_DEVICE_MAX_CONNECTIONS", "GPU_MAX_HW_QUEUES"];
const MOST: usize = 32;

/// The variables that the user has left to the program.
pub struct Queues(Vec<&'static str>);

impl Queues {
    pub fn unset() -> Self {
        Self(VARIABLES.into_iter().filter(|variable| std::env::var_os(variable).is_none()).collect())
    }

    /// The settings for one of `processes`. Under MPS they draw on one supply, which eight with 32 each exhaust.
    pub fn share(&self, processes: usize) -> impl Iterator<Item = (&'static str, String)> {
        self.0.iter().map(move |&variable| (variable, (MOST / processes).max(2).to_string()))
    }

    /// # Safety
    ///
    /// No other thread exists.
    pub unsafe fn take_share(&self, processes: usize) {
        // SAFETY: the caller's promise.
        self.share(processes).for_each(|(variable, count)| unsafe { std::env::set_var(variable, count) });
    }
}
