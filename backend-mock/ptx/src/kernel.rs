//! A decoded kernel.

/// Where one parameter lies in a launch's parameter bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parameter {
    /// Its first byte.
    pub offset: usize,
    /// Its length in bytes.
    pub size: usize,
}

/// A kernel and the functions it calls, ready to run. `Send` and `Sync`.
#[derive(Debug)]
pub struct Kernel(());

impl Kernel {
    /// Its name in the PTX.
    pub fn name(&self) -> &str {
        unimplemented!()
    }
    /// Its parameters, in order.
    pub fn parameters(&self) -> &[Parameter] {
        unimplemented!()
    }
    /// The end of the last parameter.
    pub fn parameter_bytes(&self) -> usize {
        unimplemented!()
    }
    /// Bytes of shared memory that it declares.
    pub fn static_shared_bytes(&self) -> usize {
        unimplemented!()
    }
    /// The most threads in a block that its launch bounds allow (`.maxntid`).
    pub fn max_threads(&self) -> Option<u32> {
        unimplemented!()
    }
    /// The only block shape that it allows (`.reqntid`).
    pub fn required_block(&self) -> Option<[u32; 3]> {
        unimplemented!()
    }
    /// Whether it has `multimem` instructions.
    pub fn uses_multimem(&self) -> bool {
        unimplemented!()
    }
}
