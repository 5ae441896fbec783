//! The cases, with a module for each area of the contract.

mod allocator;
mod collective;
mod copy;
mod device;
mod dma;
mod event;
mod failure;
mod graph;
mod heap;
mod interop;
mod kernel;
mod machines;
mod matmul;
mod memory;
mod multicast;
mod program;
mod signal;
mod stream;
mod team;
mod topology;

use crate::Case;

/// Every case, area by area.
pub fn cases() -> Vec<Case> {
    let areas = [
        ("device", device::cases()),
        ("memory", memory::cases()),
        ("allocator", allocator::cases()),
        ("stream", stream::cases()),
        ("event", event::cases()),
        ("graph", graph::cases()),
        ("kernel", kernel::cases()),
        ("copy", copy::cases()),
        ("matmul", matmul::cases()),
        ("interop", interop::cases()),
        ("team", team::cases()),
        ("heap", heap::cases()),
        ("signal", signal::cases()),
        ("collective", collective::cases()),
        ("multicast", multicast::cases()),
        ("dma", dma::cases()),
        ("topology", topology::cases()),
        ("machines", machines::cases()),
        ("failure", failure::cases()),
        ("program", program::cases()),
    ];
    areas
        .into_iter()
        .flat_map(|(area, cases)| cases.into_iter().map(move |case| case.in_area(area)))
        .collect()
}
