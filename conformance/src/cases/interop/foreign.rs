//! Another library's streams, events, memory and captures. The raw traits play that library.

use std::sync::Arc;

use symgpu_hal::raw::{Address, Direction, Pattern, RawEvent, RawGraph, RawStream};

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(1, borrowed_objects_work_and_outlive_their_work),
        on_device!(1, a_bad_address_is_refused),
        on_device!(2, another_library_works_on_our_stream_and_memory),
        on_device!(2, native_events_order_both_ways),
        on_device!(3, lent_memory_is_ordered_with_its_own_stream),
        on_device!(3, lent_memory_cannot_be_captured),
        on_team!(10, collectives_run_on_raw_pointers_and_native_streams).ranks(2),
        on_device!(10, each_of_many_native_streams_gets_its_own_work),
        on_team!(11, a_communicator_outlives_foreign_graphs).ranks(2),
        on_device!(4, a_foreign_graph_keeps_our_buffers),
        on_device!(4, a_foreign_capture_survives_forbidden_calls),
    ]
}

const LEN: usize = 256;

/// A stream, an event and `LEN` words that symgpu does not own.
struct Library {
    platform: Platform,
    stream: RawStream,
    event: RawEvent,
    memory: Address,
}

impl Library {
    fn new(cx: &Context) -> Result<Self> {
        let (backend, device) = (cx.platform().backend(), cx.device().ordinal());
        let (stream, event) =
            (backend.create_stream(device, Priority::Normal)?, backend.create_event(device, false)?);
        Ok(Self {
            platform: cx.platform().clone(),
            stream,
            event,
            memory: backend.allocate(device, 4 * LEN)?,
        })
    }

    fn borrow_stream(&self, cx: &Context) -> Result<Stream> {
        // SAFETY: each case drops the result before the library.
        unsafe { cx.device().borrow_stream(self.stream.id, ()) }
    }

    fn fill(&self, value: u32) -> Result<()> {
        // SAFETY: the memory is the library's own.
        unsafe { self.platform.backend().fill(self.stream, self.memory, Pattern::U32(value), LEN) }
    }

    fn synchronize(&self) -> Result<()> {
        let backend = self.platform.backend();
        // SAFETY: both handles are the library's own.
        unsafe {
            backend.record_event(self.event, self.stream)?;
            self.platform.wait_for(&"the other library", TIMEOUT, || {
                Ok(backend.query_event(self.event)?.then_some(()))
            })
        }
    }

    fn capture(&self, body: impl FnOnce() -> Verdict) -> Verdict<RawGraph> {
        // SAFETY: the stream is the library's own.
        unsafe {
            self.platform.backend().begin_capture(self.stream)?;
            let (outcome, graph) = (body(), self.platform.backend().end_capture(self.stream));
            if let (Err(_), Ok(graph)) = (&outcome, &graph) {
                self.platform.backend().destroy_graph(*graph)?;
            }
            outcome.and(graph.map_err(Stop::from))
        }
    }

    fn run_and_destroy(&self, graph: RawGraph) -> Result<()> {
        // SAFETY: the graph keeps what it uses, and is done before it is destroyed.
        unsafe {
            self.platform.backend().launch_graph(self.stream, graph)?;
            self.synchronize()?;
            self.platform.backend().destroy_graph(graph)
        }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        let backend = self.platform.backend();
        // SAFETY: the work is done. Had symgpu destroyed one of these, a checking backend would object here.
        let _ = self.synchronize().and_then(|()| unsafe {
            backend.destroy_event(self.event)?;
            backend.destroy_stream(self.stream)?;
            backend.free(self.stream.device, self.memory)
        });
    }
}

fn borrowed_objects_work_and_outlive_their_work(cx: &Context) -> Verdict {
    let (library, owner) = (Library::new(cx)?, Arc::new(()));
    // SAFETY: the library outlives the owners, which is what this case checks.
    let (stream, theirs) = unsafe {
        let stream = cx.device().borrow_stream(library.stream.id, owner.clone())?;
        (stream, cx.device().borrow_memory::<u32>(library.memory, LEN, owner.clone())?)
    };
    let (hold, mut ours) = (Hold::new(&stream)?, stream.alloc(LEN)?);
    library.fill(7)?;
    stream.copy(&mut ours, &theirs)?;
    let copied = stream.record()?;
    drop((stream, theirs));
    cx.pause();
    assert_eq!(Arc::strong_count(&owner), 3, "an owner was dropped before its work was done");
    hold.release();
    copied.synchronize()?;
    expect_same(&cx.stream()?.download(&ours)?, &[7; LEN])?;
    cx.platform().settle(TIMEOUT)?;
    assert_eq!(Arc::strong_count(&owner), 1, "an owner was kept");
    library.fill(8)?;
    Ok(library.synchronize()?)
}

fn a_bad_address_is_refused(cx: &Context) -> Verdict {
    for (address, len) in [(0, 1), (4098, 1), (u64::MAX - 3, 2), (4096, usize::MAX)] {
        // SAFETY: each is refused before it is used.
        unsafe { cx.device().borrow_memory::<u32>(address, len, ()) }
            .fails_with(ErrorKind::InvalidArgument)?;
    }
    Ok(())
}

fn another_library_works_on_our_stream_and_memory(cx: &Context) -> Verdict {
    let (stream, other, values) = (cx.stream()?, cx.stream()?, cx.random::<u32>(LEN));
    let (from, to) = (stream.upload(&values)?, stream.alloc::<u32>(LEN)?);
    stream.synchronize()?;
    let hold = Hold::new(&stream)?;
    stream.with_native(&[&to, &from], |id| {
        // A wait in here must not make the memory look idle afterwards.
        stream.record()?.is_reached()?;
        let (native, [to, from]) =
            (RawStream { device: cx.device().ordinal(), id }, [&to, &from].map(|it| it.view().address()));
        // SAFETY: `with_native` keeps both buffers.
        unsafe { cx.platform().backend().copy(native, to, from, 4 * LEN, Direction::DeviceToDevice) }
    })??;
    drop(from);
    let _churn = other.zeros::<u32>(LEN)?;
    other.synchronize()?;
    hold.release();
    expect_same(&stream.download(&to)?, &values)
}

fn native_events_order_both_ways(cx: &Context) -> Verdict {
    let (library, stream, backend) = (Library::new(cx)?, cx.stream()?, cx.platform().backend());
    let (borrowed, mut first, mut second) =
        (library.borrow_stream(cx)?, stream.alloc(LEN)?, stream.alloc(LEN)?);
    // SAFETY: the library outlives all of this work.
    unsafe {
        let theirs = cx.device().borrow_memory::<u32>(library.memory, LEN, ())?;
        let hold = Hold::new(&borrowed)?;
        for (value, copy) in [(1, &mut first), (2, &mut second)] {
            library.fill(value)?;
            backend.record_event(library.event, library.stream)?;
            stream.wait_native_event(library.event.id)?;
            stream.copy(copy, &theirs)?;
            if value == 1 {
                stream.record_native_event(library.event.id)?;
                backend.wait_event(library.stream, library.event)?;
            } else {
                let copied = stream.record()?;
                backend.wait_event(library.stream, RawEvent { id: copied.native(), ..library.event })?;
            }
        }
        library.fill(3)?;
        cx.pause();
        hold.release();
    }
    expect_same(
        &[stream.download(&first)?, stream.download(&second)?].concat(),
        &[[1; LEN], [2; LEN]].concat(),
    )
}

fn lent_memory_is_ordered_with_its_own_stream(cx: &Context) -> Verdict {
    let (library, stream, other) = (Library::new(cx)?, cx.stream()?, cx.stream()?);
    let (borrowed, mut copy) = (library.borrow_stream(cx)?, cx.device().alloc(LEN)?);
    let (before, during) = (Hold::new(&borrowed)?, Hold::new(&other)?);
    library.fill(1)?;
    // SAFETY: the library frees the memory only after waiting for its stream.
    unsafe {
        stream.with_foreign_memory::<u32, _>(library.memory, LEN, library.stream.id, |theirs| {
            other.wait(&stream.record()?)?;
            other.copy(&mut copy, &theirs)
        })
    }?;
    library.fill(2)?;
    before.release();
    cx.pause();
    during.release();
    expect_same(&other.download(&copy)?, &[1; LEN])
}

fn lent_memory_cannot_be_captured(cx: &Context) -> Verdict {
    let (library, stream) = (Library::new(cx)?, cx.stream()?);
    let lend = |body: &dyn Fn(ViewMut<'_, u32>) -> Result<()>| {
        // SAFETY: the library frees the memory only after waiting for its stream.
        unsafe { stream.with_foreign_memory(library.memory, LEN, library.stream.id, body) }
    };
    lend(&|mut theirs| stream.capture(|stream| stream.fill(&mut theirs, 1)).map(drop))
        .fails_with(ErrorKind::InvalidState)?;
    stream.capture(|_| lend(&|_| Ok(()))).fails_with(ErrorKind::InvalidState)?;
    Ok(stream.synchronize()?)
}

fn a_foreign_graph_keeps_our_buffers(cx: &Context) -> Verdict {
    let (library, side, values) = (Library::new(cx)?, cx.stream()?, cx.random::<u32>(LEN));
    let (stream, mut result) = (library.borrow_stream(cx)?, cx.device().alloc(LEN)?);
    let graph = library.capture(|| {
        assert!(stream.is_capturing());
        let temporary = stream.upload(&values)?;
        side.wait(&stream.record()?)?;
        side.copy(&mut result, &temporary)?;
        Ok(stream.wait(&side.record()?)?)
    })?;
    let in_use = || (cx.device().memory_usage().in_use, cx.device().pinned_usage().in_use);
    cx.platform().settle(TIMEOUT)?;
    assert_eq!(in_use(), (8 * LEN, 4 * LEN));
    drop(side.upload(&[0u32; LEN])?);
    side.synchronize()?;
    library.run_and_destroy(graph)?;
    expect_same(&stream.download(&result)?, &values)?;
    let is_released = || Ok((in_use() == (4 * LEN, 0)).then_some(()));
    Ok(cx.platform().wait_for(&"the graph's buffers to be released", TIMEOUT, is_released)?)
}

fn a_foreign_capture_survives_forbidden_calls(cx: &Context) -> Verdict {
    let library = Library::new(cx)?;
    let stream = library.borrow_stream(cx)?;
    let (mut buffer, earlier) = (stream.zeros::<u32>(LEN)?, stream.record()?);
    drop(stream.zeros::<u32>(LEN)?);
    let graph = library.capture(|| {
        // The allocator asks about the dropped block, which must put no event into the capture.
        cx.device().alloc::<u32>(LEN)?;
        let refusals = [
            stream.synchronize(),
            stream.download(&buffer).map(drop),
            stream.capture(|_| Ok(())).map(drop),
            stream.callback(|_| ()),
            stream.wait(&earlier),
            stream.record()?.synchronize(),
        ];
        refusals.into_iter().try_for_each(|refused| refused.fails_with(ErrorKind::InvalidState).map(drop))?;
        Ok(stream.fill(&mut buffer, 9)?)
    })?;
    library.run_and_destroy(graph)?;
    expect_same(&stream.download(&buffer)?, &[9; LEN])
}

fn collectives_run_on_raw_pointers_and_native_streams(cx: &Context, team: Team) -> Verdict {
    let (library, communicator, device) = (Library::new(cx)?, Communicator::new(&team)?, cx.device());
    // SAFETY: the library's stream and memory outlive the work, which is waited for below.
    let sum = || unsafe {
        device.with_native_stream(library.stream.id, |stream| {
            communicator.all_reduce_in_place(
                stream,
                &mut device.raw_view::<u32>(library.memory, LEN)?,
                Reduce::Sum,
            )
        })
    };
    let graph = library.capture(|| Ok(sum()?))?;
    team.host_barrier()?;
    library.fill(1 + team.rank() as u32)?;
    sum()?;
    library.run_and_destroy(graph)?;
    // SAFETY: as above. A null pointer is refused before anything is queued.
    unsafe {
        device.raw_view::<u32>(0, 1).fails_with(ErrorKind::InvalidArgument)?;
        let read = |stream: &Stream| stream.download(&device.raw_view::<u32>(library.memory, LEN)?);
        expect_same(&device.with_native_stream(library.stream.id, read)?, &[6; LEN])
    }
}

/// More streams than a device remembers, each named again after all the others.
fn each_of_many_native_streams_gets_its_own_work(cx: &Context) -> Verdict {
    const STREAMS: usize = 280;
    let (device, words) = (cx.device(), cx.device().alloc::<u32>(STREAMS)?);
    let streams = (0..STREAMS).map(|_| device.stream()).collect::<Result<Vec<_>>>()?;
    for round in 0..2 {
        for (index, theirs) in streams.iter().enumerate() {
            let (native, word, value) =
                (theirs.native()?, words.slice(index..=index)?, (2 * index + round) as u32);
            // SAFETY: the stream and the word outlive the download, which waits for the work.
            unsafe {
                device.with_native_stream(native, |stream| {
                    assert_eq!(stream.native()?, native);
                    stream.fill(&mut device.raw_view(word.address(), 1)?, value)
                })
            }?;
            expect_same(&theirs.download(&word)?, &[value])?;
        }
    }
    Ok(())
}

fn a_communicator_outlives_foreign_graphs(cx: &Context, team: Team) -> Verdict {
    let (library, communicator, owner) = (Library::new(cx)?, Communicator::new(&team)?, Arc::new(()));
    let (stream, backend) = (library.borrow_stream(cx)?, cx.platform().backend());
    // SAFETY: the communicator and the library's memory outlive the graph's one launch.
    unsafe {
        communicator.outlive_graphs();
        let mut buffer = cx.device().borrow_memory::<u32>(library.memory, LEN, owner.clone())?;
        assert!(!communicator.is_in_graphs());
        let graph =
            library.capture(|| Ok(communicator.all_reduce_in_place(&stream, &mut buffer, Reduce::Sum)?))?;
        assert!(communicator.is_in_graphs());
        drop(buffer);
        let is_released = || Ok((Arc::strong_count(&owner) == 1).then_some(()));
        cx.platform().wait_for(&"the buffer's owner to be dropped", TIMEOUT, is_released)?;

        team.host_barrier()?;
        library.fill(1 + team.rank() as u32)?;
        backend.launch_graph(library.stream, graph)?;
        backend.record_event(library.event, library.stream)?;
        // A driver's wait can keep other threads from launching.
        team.host_barrier()?;
        communicator.await_graphs()?;
        assert!(backend.query_event(library.event)?, "the graph is still running");
        team.host_barrier()?;
        backend.destroy_graph(graph)?;
        expect_same(&stream.download(&cx.device().raw_view::<u32>(library.memory, LEN)?)?, &[3; LEN])
    }
}
