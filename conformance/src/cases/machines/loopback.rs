//! A transport between threads, which counts what crosses it.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::author::*;

#[derive(Default)]
pub struct Network {
    /// By receiver, tag and sender.
    queues: BTreeMap<(usize, u32, usize), Queue>,
    requests: Vec<bool>,
    /// By sender and receiver.
    pub bytes: BTreeMap<(usize, usize), usize>,
}

#[derive(Default)]
struct Queue {
    sends: VecDeque<Posted>,
    receives: VecDeque<Posted>,
}

struct Posted(usize, NonNull<[u8]>);

// SAFETY: whoever posts a range keeps it until its request is done.
unsafe impl Send for Posted {}

pub struct Endpoint {
    pub network: Arc<Mutex<Network>>,
    pub rank: usize,
    pub size: usize,
}

impl Endpoint {
    /// A send completes only once it is received, which MPI is free to do too.
    fn post(&self, (to, tag, from): (usize, u32, usize), sends: bool, bytes: NonNull<[u8]>) -> Result<u64> {
        let Network { queues, requests, bytes: counts } = &mut *self.network.lock();
        let (queue, request) = (queues.entry((to, tag, from)).or_default(), requests.len());
        requests.push(false);
        if sends { &mut queue.sends } else { &mut queue.receives }.push_back(Posted(request, bytes));
        if let (Some(Posted(send, source)), Some(Posted(receive, target))) =
            (queue.sends.front(), queue.receives.front())
        {
            assert_eq!(source.len(), target.len(), "the two ends of a message differ in length");
            // SAFETY: both requests are pending, so both ranges are valid.
            unsafe { source.cast::<u8>().copy_to_nonoverlapping(target.cast(), source.len()) };
            (requests[*send], requests[*receive]) = (true, true);
            *counts.entry((from, to)).or_default() += source.len();
            queue.sends.pop_front();
            queue.receives.pop_front();
        }
        Ok(request as u64)
    }
}

// SAFETY: a range is touched once, just before its request is done.
unsafe impl Transport for Endpoint {
    fn name(&self) -> &str {
        "loopback"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    unsafe fn send(&self, peer: usize, tag: u32, bytes: NonNull<[u8]>) -> Result<u64> {
        self.post((peer, tag, self.rank), true, bytes)
    }

    unsafe fn receive(&self, peer: usize, tag: u32, bytes: NonNull<[u8]>) -> Result<u64> {
        self.post((self.rank, tag, peer), false, bytes)
    }

    fn is_done(&self, request: u64) -> Result<bool> {
        Ok(self.network.lock().requests[request as usize])
    }

    fn probe(&self, tag: u32) -> Result<Option<usize>> {
        let network = self.network.lock();
        let mut queues = network.queues.range((self.rank, tag, 0)..=(self.rank, tag, usize::MAX));
        Ok(queues.find(|(_, queue)| !queue.sends.is_empty()).map(|(&(.., from), _)| from))
    }
}
