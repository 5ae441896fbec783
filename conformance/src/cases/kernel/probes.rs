//! The kernels of `probes.cu`, which several areas use.

use crate::author::*;

pub(crate) const PROBES: TestKernels = test_kernels!("probes");

/// Sets each element to three times itself plus an addend. Steps do not commute, so a result shows their order.
#[derive(Clone)]
pub(crate) struct Step(Kernel);

impl Step {
    pub fn load(device: &Device) -> Result<Self> {
        PROBES.kernel(device, "step").map(Self)
    }

    #[track_caller]
    pub fn queue(&self, stream: &Stream, values: &mut impl AsViewMut<u32>, addend: u32) -> Result<()> {
        let values = values.view_mut();
        let launch = Launch::new(values.len().div_ceil(256).clamp(1, 1024) as u32, 32);
        // SAFETY: the kernel takes these types, and stays within the count.
        unsafe { stream.launch(&self.0, launch, &[&values, &values.len(), &addend]) }
    }

    /// What steps with these addends make of `values`.
    pub fn model(values: &[u32], addends: impl IntoIterator<Item = u32> + Clone) -> Vec<u32> {
        let step = |value: u32, addend| value.wrapping_mul(3).wrapping_add(addend);
        values.iter().map(|&value| addends.clone().into_iter().fold(value, step)).collect()
    }
}

/// Says that a kernel waits for the host or for another stream, so that nothing is freed behind it.
pub(crate) struct Waits;

impl Argument for Waits {
    fn append_to<'a>(&'a self, arguments: &mut symgpu_hal::extend::Arguments<'a>) -> Result<()> {
        arguments.usage().may_wait();
        Ok(())
    }
}
