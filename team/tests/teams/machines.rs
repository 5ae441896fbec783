//! A team that spans machines fails in the middle of an exchange.

use std::collections::{HashMap, VecDeque};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use symgpu_hal::extend::HostWords;
use symgpu_hal::raw::{Backend, Layer, Layered, Ordinal, RawMessage, RawNetwork, RawStream, WordOp};
use symgpu_hal::{AsView, ErrorKind, Pinned, Platform, Result};
use symgpu_mock::{Checks, Mock};
use symgpu_team::extend::{Message, Signature};
use symgpu_team::{Engine, Team, TeamOptions, Transport};

const PATIENCE: Duration = Duration::from_secs(20);

/// By receiver and tag.
type Mailboxes = Mutex<HashMap<(usize, u32), VecDeque<Vec<u8>>>>;

/// One of two ranks, whose sends are done at once.
struct Post {
    rank: usize,
    mailboxes: Arc<Mailboxes>,
    /// Each one's tag and address.
    receives: Mutex<Vec<(u32, usize)>>,
}

const SENT: u64 = u64::MAX;

// SAFETY: a range is touched only by the call that starts its send or ends its receive.
unsafe impl Transport for Post {
    fn name(&self) -> &str {
        "post"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        2
    }

    unsafe fn send(&self, peer: usize, tag: u32, bytes: NonNull<[u8]>) -> Result<u64> {
        // SAFETY: the caller's promise.
        let bytes = unsafe { bytes.as_ref() }.to_vec();
        self.mailboxes.lock().unwrap().entry((peer, tag)).or_default().push_back(bytes);
        Ok(SENT)
    }

    unsafe fn receive(&self, _: usize, tag: u32, bytes: NonNull<[u8]>) -> Result<u64> {
        let mut receives = self.receives.lock().unwrap();
        receives.push((tag, bytes.as_ptr().expose_provenance()));
        Ok(receives.len() as u64 - 1)
    }

    fn is_done(&self, request: u64) -> Result<bool> {
        let Some(&(tag, to)) = self.receives.lock().unwrap().get(request as usize) else { return Ok(true) };
        let bytes = self.mailboxes.lock().unwrap().entry((self.rank, tag)).or_default().pop_front();
        let Some(bytes) = bytes else { return Ok(false) };
        // SAFETY: the receive is pending, and both ends give the same length.
        unsafe { bytes.as_ptr().copy_to(std::ptr::with_exposed_provenance_mut(to), bytes.len()) };
        Ok(true)
    }

    fn probe(&self, _: u32) -> Result<Option<usize>> {
        Ok(None)
    }
}

/// Aborts a team while one of its exchanges is being queued, and holds that exchange until a word is set.
struct Saboteur {
    inner: Platform,
    victim: Mutex<Option<(Team, u64)>>,
    /// What an engine queues only after its call has returned.
    late: Mutex<Option<(RawStream, u64)>>,
}

impl Saboteur {
    fn fail_team(&self) -> Option<u64> {
        let (team, flag) = self.victim.lock().unwrap().take()?;
        team.abort("on purpose");
        Some(flag)
    }

    unsafe fn hold(&self, stream: RawStream, flag: u64) -> Result<()> {
        // SAFETY: the stream is live, and the test keeps the word and sets it.
        unsafe { self.inner().word_ops(stream, &[WordOp::WaitEqual(flag, 1)]) }
    }
}

// SAFETY: it only adds waits, and a network that touches no memory.
unsafe impl Layer for Saboteur {
    fn inner(&self) -> &dyn Backend {
        self.inner.backend()
    }

    unsafe fn word_ops(&self, stream: RawStream, ops: &[WordOp]) -> Result<()> {
        let waits = ops.iter().any(|op| matches!(op, WordOp::WaitEqual(..)));
        // SAFETY: the caller's promise.
        unsafe {
            waits.then(|| self.fail_team()).flatten().map_or(Ok(()), |flag| self.hold(stream, flag))?;
            self.inner().word_ops(stream, ops)
        }
    }

    fn network_engine(&self) -> Result<String> {
        Ok("a slow engine".into())
    }

    fn network_id(&self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn open_network(&self, device: Ordinal, _: &[u8], rank: usize, _: usize) -> Result<RawNetwork> {
        Ok(RawNetwork { device, id: rank as u64 })
    }

    unsafe fn poll_network(&self, _: RawNetwork) -> Result<bool> {
        Ok(true)
    }

    unsafe fn exchange(
        &self,
        _: RawNetwork,
        on: RawStream,
        _: &[RawMessage],
        _: &[RawMessage],
    ) -> Result<()> {
        // A guard that aborts the network at once must find the work.
        let mut late = self.late.lock().unwrap();
        *late = self.fail_team().map(|flag| (on, flag));
        Ok(())
    }

    unsafe fn abort_network(&self, _: RawNetwork) -> Result<()> {
        let mut late = self.late.lock().unwrap();
        // SAFETY: the test keeps the stream.
        late.take().map_or(Ok(()), |(stream, flag)| unsafe { self.hold(stream, flag) })
    }

    unsafe fn close_network(&self, _: RawNetwork) -> Result<()> {
        Ok(())
    }
}

/// Fails rank 0's exchange of a pinned buffer and drops the team. `while_held` runs before the exchange does.
fn fail_an_exchange(engine: Engine, while_held: impl FnOnce(&mut Pinned<u8>)) -> Result<()> {
    let inner = Mock::new().devices(2).checks(Checks::none()).platform()?;
    let backend = Arc::new(Layered(Saboteur { inner, victim: Mutex::default(), late: Mutex::default() }));
    let (platform, mailboxes) = (Platform::new(backend.clone()), Arc::<Mailboxes>::default());
    let mut teams = Team::threads(&platform, 2, |carrier| {
        let rank = carrier.rank();
        let post = Post { rank, mailboxes: mailboxes.clone(), receives: Mutex::default() };
        let options = TeamOptions::new().devices([rank]).machine(rank.to_string()).engine(engine);
        options.join_over(&platform, Arc::new(post))
    })?;
    let team = teams.swap_remove(0);
    let device = team.device().clone();
    let (stream, flag, mut pinned) = (device.stream()?, HostWords::new(&device, 1)?, device.pinned(8)?);
    *backend.0.victim.lock().unwrap() = Some((team.clone(), flag.address(0)));
    let sends = [Message { peer: 1, data: pinned.view() }];
    // SAFETY: nothing is received.
    let queued = unsafe { team.exchange(&stream, Signature([0; 6]), &sends, &[]) };
    assert_eq!(queued.unwrap_err().kind(), ErrorKind::Aborted);
    drop((team, teams));
    // Time for whatever is not kept to be released.
    platform.sleep(Duration::from_millis(50));
    while_held(&mut pinned);
    flag.store(0, 1);
    drop((stream, pinned));
    platform.settle(PATIENCE)
}

#[test]
fn the_proxy_stays_until_it_has_let_the_stream_go() -> Result<()> {
    fail_an_exchange(Engine::Transport, |_| ())
}

#[test]
fn memory_outlives_what_an_engine_queues_late() -> Result<()> {
    fail_an_exchange(Engine::Vendor, |pinned| {
        assert_eq!(pinned.as_mut_slice().unwrap_err().kind(), ErrorKind::Busy);
    })
}
