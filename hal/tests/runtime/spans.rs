use std::sync::Arc;

use parking_lot::Mutex;
use symgpu_hal::{Matmul, Matrix, MatrixMut, Result};
use symgpu_mock::Mock;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::child;

#[derive(Default)]
struct Names(Mutex<Vec<&'static str>>);

impl Subscriber for Names {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }
    fn new_span(&self, span: &Attributes<'_>) -> Id {
        self.0.lock().push(span.metadata().name());
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn slow_paths_have_spans_and_warm_ones_have_none() -> Result<()> {
    if child::task().is_none() {
        child::output("be the only test that traces", &[]);
        return Ok(());
    }
    let names = Arc::new(Names::default());
    tracing::subscriber::set_global_default(names.clone()).unwrap();
    let device = Mock::new().devices(1).platform()?.device(0)?;
    let stream = device.stream()?;
    let step = || {
        let (a, mut out) = (stream.upload(&[2.0f32])?, stream.alloc::<f32>(1)?);
        stream.matmul(
            MatrixMut::new(&mut out, 1, 1),
            Matmul::new(Matrix::new(&a, 1, 1), Matrix::new(&a, 1, 1)),
        )?;
        stream.synchronize()
    };
    step()?;
    drop(stream.capture(|_| Ok(()))?);
    let cold = std::mem::take(&mut *names.0.lock());
    for name in ["open a device", "allocate from the driver", "build a matmul plan", "build a graph"] {
        assert!(cold.contains(&name), "{name} is missing from {cold:?}");
    }
    step()?;
    device.trim();
    assert_eq!(*names.0.lock(), ["trim"]);
    Ok(())
}
