//! The part of NCCL's C API that the benchmark calls. RCCL and MSCCL++ have it too.

use std::ffi::c_void;

use symgpu::raw::Address;
use symgpu::{DataType, Error, ErrorKind, Reduce, Result};

pub(super) type Comm = *mut c_void;
pub(super) type Window = *mut c_void;
/// `NCCL_WIN_COLL_SYMMETRIC`
pub(super) const SYMMETRIC_WINDOW: i32 = 1;

/// `ncclUniqueId`
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

symgpu_driver::function_table! {
    pub(super) struct Nccl;
    required {
        fn ncclGetUniqueId(id: *mut UniqueId);
        fn ncclCommInitRank(comm: *mut Comm, ranks: i32, id: UniqueId, rank: i32);
        fn ncclCommDestroy(comm: Comm);
    }
    optional {
        fn ncclMemAlloc(address: *mut Address, bytes: usize);
        fn ncclMemFree(address: Address);
        fn ncclCommWindowRegister(comm: Comm, address: Address, bytes: usize, window: *mut Window, flags: i32);
        fn ncclCommWindowDeregister(comm: Comm, window: Window);
        fn ncclGroupStart();
        fn ncclGroupEnd();
        fn ncclAllReduce(from: Address, to: Address, count: usize, kind: i32, op: i32, comm: Comm, stream: u64);
        fn ncclReduceScatter(from: Address, to: Address, count: usize, kind: i32, op: i32, comm: Comm, stream: u64);
        fn ncclReduce(from: Address, to: Address, count: usize, kind: i32, op: i32, root: i32, comm: Comm, stream: u64);
        fn ncclAllGather(from: Address, to: Address, count: usize, kind: i32, comm: Comm, stream: u64);
        fn ncclBroadcast(from: Address, to: Address, count: usize, kind: i32, root: i32, comm: Comm, stream: u64);
        fn ncclSend(from: Address, count: usize, kind: i32, peer: i32, comm: Comm, stream: u64);
        fn ncclRecv(to: Address, count: usize, kind: i32, peer: i32, comm: Comm, stream: u64);
    }
}

impl Nccl {
    fn failure(&self, call: &str, status: i32) -> Error {
        let advice = match call {
            "ncclCommWindowRegister" => "if the library has no symmetric memory, compare with --ordinary",
            _ => "NCCL_DEBUG=WARN may say why",
        };
        Error::new(ErrorKind::System, format!("{call} returned status {status}; {advice}"))
    }
}

/// `ncclDataType_t`
pub(super) fn data_type(data_type: DataType) -> Result<i32> {
    use DataType::{BF16, F16, F32, F64, I8, I32, I64, U8, U32, U64};
    code(&[I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16], data_type)
}

/// `ncclRedOp_t`
pub(super) fn operator(reduce: Reduce) -> Result<i32> {
    code(&[Reduce::Sum, Reduce::Product, Reduce::Max, Reduce::Min, Reduce::Mean], reduce)
}

fn code<T: PartialEq + std::fmt::Display>(enumerators: &[T], value: T) -> Result<i32> {
    let position = enumerators.iter().position(|known| *known == value);
    position.map(|index| index as i32).ok_or_else(|| Error::unsupported(format!("NCCL's API has no {value}")))
}
