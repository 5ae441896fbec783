//! What an `ncclRedOp_t` stands for: a built-in reduction, or a premultiplied sum that a communicator has made.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use symgpu::{Error, Reduce, ReduceAs, Result};

use crate::abi::{Done, Handle, element_type, exports, required};
use crate::communicator::{Comm, Factor, Residence};

const BUILT_IN: [Reduce; 5] = [Reduce::Sum, Reduce::Product, Reduce::Max, Reduce::Min, Reduce::Mean];
const SCALAR_DEVICE: i32 = 0;
const SCALAR_HOST_IMMEDIATE: i32 = 1;

/// A call keeps its own reference to the factor, as programs destroy the operation before they end the group.
pub enum Operation {
    BuiltIn(ReduceAs),
    Premultiplied(Arc<Factor>),
}

impl Operation {
    pub fn find(operation: i32, data_type: i32, comm: Handle) -> Result<Self> {
        let data_type = element_type(data_type)?;
        if let Some(reduce) = BUILT_IN.get(operation as usize) {
            return Ok(Self::BuiltIn(reduce.on(data_type).wrapping()));
        }
        let factor = Comm::find(comm)?.joined()?.factors.lock().get(&operation).cloned();
        match factor.ok_or_else(|| unknown(operation))? {
            factor if factor.data_type == data_type => Ok(Self::Premultiplied(factor)),
            factor => Err(Error::invalid(format!(
                "the premultiplied sum was made for {}; make one for {data_type}",
                factor.data_type
            ))),
        }
    }
}

/// Evaluates `$call` with `$how` bound to the operation's reduction, whose type differs between the two kinds.
macro_rules! with_reduction {
    ($operation:expr, |$how:ident| $call:expr) => {
        match $operation {
            Operation::BuiltIn($how) => $call,
            Operation::Premultiplied(factor) => {
                let $how = factor.sum()?;
                $call
            }
        }
    };
}

pub(crate) use with_reduction;

fn unknown(operation: i32) -> Error {
    Error::invalid(format!(
        "{operation} is no ncclRedOp_t that this communicator has made, or it was destroyed already"
    ))
}

/// The numbers above the built-in ones are taken in turn, so that a stale one or another communicator's is known.
fn new_number() -> i32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let first = BUILT_IN.len() as u32;
    (first + NEXT.fetch_add(1, Ordering::Relaxed) % (i32::MAX as u32 - first)) as i32
}

exports! {
    fn ncclRedOpCreatePreMulSum(out: Option<&mut i32>, scalar: *const u8, data_type: i32, residence: i32, comm: Handle) {
        let (out, data_type, comm) = (required(out, "the operation")?, element_type(data_type)?, Comm::find(comm)?);
        // SAFETY: the caller passes one element.
        let residence = unsafe {
            match residence {
                _ if scalar.is_null() => return Err(Error::invalid("the scalar is null; pass the address of the factor")),
                SCALAR_DEVICE => Residence::Device(comm.device.clone(), scalar as u64),
                SCALAR_HOST_IMMEDIATE => Residence::Host(std::slice::from_raw_parts(scalar, data_type.size()).into()),
                _ => return Err(Error::invalid(format!("{residence} is no ncclScalarResidence_t"))),
            }
        };
        let mut factors = comm.joined()?.factors.lock();
        *out = std::iter::repeat_with(new_number).find(|number| !factors.contains_key(number)).unwrap_or_default();
        factors.insert(*out, Arc::new(Factor { data_type, residence }));
        Ok(Done::Now)
    }

    fn ncclRedOpDestroy(operation: i32, comm: Handle) {
        let removed = Comm::find(comm)?.joined()?.factors.lock().remove(&operation);
        removed.map(|_| Done::Now).ok_or_else(|| unknown(operation))
    }
}
