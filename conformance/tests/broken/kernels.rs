//! Flaws in modules and launches.

use crate::flaw::*;

flaws! {
    GridsAreFlattened caught by "kernel.1" {
        unsafe fn launch(&self, on: RawStream, kernel: RawKernel, shape: &Launch, values: RawArguments<'_>) -> Result<()> {
            let mut flat = *shape;
            flat.grid = [shape.grid.iter().product(), 1, 1];
            self.inner().launch(on, kernel, &flat, values)
        }
    }

    GridsHave16Bits caught by "kernel.1" {
        unsafe fn launch(&self, on: RawStream, kernel: RawKernel, shape: &Launch, values: RawArguments<'_>) -> Result<()> {
            let mut short = *shape;
            short.grid[0] &= 0xffff;
            self.inner().launch(on, kernel, &short, values)
        }
    }

    WarpsAreMisdescribed caught by "kernel.1" {
        fn device_info(&self, device: Ordinal) -> Result<DeviceInfo> {
            let mut info = self.inner().device_info(device)?;
            info.warp_size *= 2;
            Ok(info)
        }
    }

    ArgumentsGoStale(HashMap<RawKernel, Vec<u8>>) caught by "kernel.2", "program.1" {
        unsafe fn launch(&self, on: RawStream, kernel: RawKernel, shape: &Launch, values: RawArguments<'_>) -> Result<()> {
            let first = self.state.lock().entry(kernel).or_insert_with(|| values.bytes.to_vec()).clone();
            self.inner().launch(on, kernel, shape, RawArguments { bytes: &first, ..values })
        }
    }

    ArgumentsEndAt256Bytes caught by "kernel.2" {
        unsafe fn launch(&self, on: RawStream, kernel: RawKernel, shape: &Launch, values: RawArguments<'_>) -> Result<()> {
            let mut bytes = values.bytes.to_vec();
            bytes.iter_mut().skip(256).for_each(|byte| *byte = 0);
            self.inner().launch(on, kernel, shape, RawArguments { bytes: &bytes, ..values })
        }
    }

    SharedMemoryIsOverstated caught by "kernel.3" {
        fn device_info(&self, device: Ordinal) -> Result<DeviceInfo> {
            let mut info = self.inner().device_info(device)?;
            info.max_shared_memory_per_block += 1024;
            Ok(info)
        }

        unsafe fn launch(&self, on: RawStream, kernel: RawKernel, shape: &Launch, values: RawArguments<'_>) -> Result<()> {
            let most = self.inner().device_info(on.device)?.max_shared_memory_per_block;
            self.inner().launch(on, kernel, &shape.shared_memory(shape.shared_memory.min(most)), values)
        }
    }

    LaunchBoundsShrinkTheBlock caught by "kernel.4" {
        unsafe fn kernel(&self, module: RawModule, name: &str) -> Result<(RawKernel, KernelInfo)> {
            let (kernel, mut info) = self.inner().kernel(module, name)?;
            info.max_threads_per_block = None;
            Ok((kernel, info))
        }

        unsafe fn launch(&self, on: RawStream, kernel: RawKernel, shape: &Launch, values: RawArguments<'_>) -> Result<()> {
            let launched = self.inner().launch(on, kernel, shape, values);
            launched.or_else(|_| self.inner().launch(on, kernel, &Launch::new_3d(shape.grid, [64, 1, 1]), values))
        }
    }

    ResidencyIsOverstated caught by "kernel.5" {
        fn device_info(&self, device: Ordinal) -> Result<DeviceInfo> {
            let mut info = self.inner().device_info(device)?;
            info.multiprocessors += 1;
            Ok(info)
        }
    }

    BadPtxHasTheWrongKind caught by "kernel.6" {
        unsafe fn load_module(&self, device: Ordinal, image: &[u8]) -> Result<RawModule> {
            self.inner().load_module(device, image).map_err(|error| Error::new(ErrorKind::Driver, error.cause()))
        }
    }

    /// A kernel's first launch waits for the launch before it, on whichever stream.
    LoadingIsLazy((HashSet<RawKernel>, Option<RawEvent>)) caught by "kernel.9" {
        unsafe fn launch(&self, on: RawStream, kernel: RawKernel, shape: &Launch, values: RawArguments<'_>) -> Result<()> {
            let (launched, last) = &mut *self.state.lock();
            if let Some(running) = last.filter(|_| !launched.contains(&kernel)) {
                self.inner().wait_event(on, running)?;
            }
            launched.insert(kernel);
            self.inner().launch(on, kernel, shape, values)?;
            *last = Some(end_of(self.inner(), on)?);
            Ok(())
        }
    }

    LaunchesIgnoreEarlierWork caught by "stream.1", "stream.2" {
        unsafe fn launch(&self, on: RawStream, kernel: RawKernel, shape: &Launch, values: RawArguments<'_>) -> Result<()> {
            let early = beside(self.inner(), on)?;
            self.inner().launch(early, kernel, shape, values)?;
            self.inner().wait_event(on, end_of(self.inner(), early)?)
        }
    }
}
