//! The cases of `docs/contract/event.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(1, an_event_is_reached_only_after_earlier_work),
        on_device!(1, later_work_does_not_delay_an_event),
        on_device!(1, a_reached_event_shows_the_work_to_every_stream),
        on_device!(1, an_event_on_an_idle_stream_is_reached_and_stays_so),
        Case::on_device(2, "a_wait_holds_later_work", |cx| {
            holds_later_work(cx, &cx.stream()?, Stream::record)
        }),
        Case::on_device(2, "a_wait_for_a_timed_event_holds_later_work", |cx| {
            holds_later_work(cx, &cx.stream()?, Stream::record_timed)
        }),
        Case::on_device(2, "a_wait_holds_a_stream_of_another_device", |cx| {
            holds_later_work(cx, &cx.stream_on(&cx.other_device()?)?, Stream::record)
        }),
        on_device!(2, a_wait_holds_no_earlier_work),
        on_device!(2, waits_pass_along_a_chain),
        on_device!(2, an_event_holds_every_waiter),
        on_device!(2, a_stream_waits_for_every_event),
        on_device!(2, two_streams_take_turns),
        on_device!(3, recording_again_does_not_prolong_a_wait),
        on_device!(3, destroying_an_event_does_not_end_a_wait),
        on_device!(3, a_reused_event_stands_for_its_latest_recording),
        on_device!(4, a_wait_for_an_event_times_out).expects_timeouts(),
        on_device!(5, elapsed_time_is_the_time_between_two_points),
        on_device!(5, only_timed_events_measure),
    ]
}

fn an_event_is_reached_only_after_earlier_work(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    let hold = Hold::new(&stream)?;
    let events = [stream.record()?, stream.record_timed()?];
    for _ in 0..3 {
        cx.pause();
        assert!(!events[0].is_reached()? && !events[1].is_reached()?, "an event passed a held stream");
    }
    hold.release();
    events[1].synchronize()?;
    assert!(events[0].is_reached()? && events[1].is_reached()?);
    Ok(())
}

fn later_work_does_not_delay_an_event(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    let first = Hold::new(&stream)?;
    let event = stream.record()?;
    let _second = Hold::new(&stream)?;
    first.release();
    Ok(event.synchronize()?)
}

fn a_reached_event_shows_the_work_to_every_stream(cx: &Context) -> Verdict {
    let (writer, reader, len) = (cx.stream()?, cx.stream()?, cx.scale(1000, 16 << 20));
    let mut buffer = writer.alloc::<u32>(len)?;
    (0..20).try_for_each(|round| {
        writer.fill(&mut buffer, round)?;
        writer.record()?.synchronize()?;
        expect_same(&reader.download(&buffer.slice(len - 10..)?)?, &[round; 10])
    })
}

fn an_event_on_an_idle_stream_is_reached_and_stays_so(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    let event = stream.record()?;
    event.synchronize()?;
    stream.wait(&event)?;
    stream.synchronize()?;
    drop(stream);
    assert!(event.is_reached()? && event.is_reached()?, "the event was reached, and is no longer");
    Ok(())
}

/// A buffer that gets its values only once the hold is released.
struct Late {
    stream: Stream,
    buffer: Buffer<u32>,
    values: Vec<u32>,
    hold: Hold,
}

impl Late {
    fn new(cx: &Context) -> Verdict<Self> {
        let (stream, values) = (cx.stream()?, cx.random(100));
        let mut buffer = stream.zeros(values.len())?;
        stream.synchronize()?;
        let hold = Hold::new(&stream)?;
        stream.write(&mut buffer, &values)?;
        Ok(Self { stream, buffer, values, hold })
    }

    /// Each reader copies the buffer. One that is not held until the release gets zeros.
    fn must_precede(self, cx: &Context, readers: &[&Stream]) -> Verdict {
        let mut copies = Vec::new();
        for reader in readers {
            let mut copy = reader.alloc(self.values.len())?;
            reader.copy(&mut copy, &self.buffer)?;
            copies.push((reader, copy));
        }
        cx.pause();
        self.hold.release();
        copies.iter().try_for_each(|(reader, copy)| expect_same(&reader.download(copy)?, &self.values))
    }
}

fn holds_later_work(cx: &Context, reader: &Stream, record: fn(&Stream) -> Result<Event>) -> Verdict {
    let late = Late::new(cx)?;
    let event = record(&late.stream)?;
    reader.wait(&event)?;
    late.must_precede(cx, &[reader])
}

fn a_wait_holds_no_earlier_work(cx: &Context) -> Verdict {
    let (late, waiter) = (Late::new(cx)?, cx.stream()?);
    let hold = Hold::new(&waiter)?;
    let earlier = Marker::new(&waiter)?;
    waiter.wait(&late.stream.record()?)?;
    hold.release();
    Ok(earlier.wait()?)
}

fn waits_pass_along_a_chain(cx: &Context) -> Verdict {
    let (late, middle, reader) = (Late::new(cx)?, cx.stream()?, cx.stream()?);
    middle.wait(&late.stream.record()?)?;
    reader.wait(&middle.record()?)?;
    late.must_precede(cx, &[&reader])
}

fn an_event_holds_every_waiter(cx: &Context) -> Verdict {
    let (late, readers) = (Late::new(cx)?, [cx.stream()?, cx.stream()?, cx.stream()?]);
    let event = late.stream.record()?;
    readers.iter().try_for_each(|reader| reader.wait(&event))?;
    late.must_precede(cx, &readers.each_ref())
}

fn a_stream_waits_for_every_event(cx: &Context) -> Verdict {
    let (late, reader, idle) = (Late::new(cx)?, cx.stream()?, cx.stream()?);
    [idle.record()?, late.stream.record()?, idle.record()?]
        .iter()
        .try_for_each(|event| reader.wait(event))?;
    late.must_precede(cx, &[&reader])
}

fn two_streams_take_turns(cx: &Context) -> Verdict {
    let (streams, values) = ([cx.stream()?, cx.stream()?], cx.random::<u32>(cx.scale(100, 1 << 18)));
    let (mut from, mut to) = (streams[1].upload(&values)?, cx.device().alloc(values.len())?);
    for turn in 0..100 {
        let stream = &streams[turn % 2];
        stream.wait(&streams[1 - turn % 2].record()?)?;
        stream.copy(&mut to, &from)?;
        stream.fill(&mut from, 0)?;
        std::mem::swap(&mut from, &mut to);
    }
    expect_same(&streams[1].download(&from)?, &values)
}

fn recording_again_does_not_prolong_a_wait(cx: &Context) -> Verdict {
    let (late, reader) = (Late::new(cx)?, cx.stream()?);
    let gate = Hold::new(&reader)?;
    // A dropped event is the next that its stream records.
    reader.wait(&late.stream.record()?)?;
    let (_second, _again) = (Hold::new(&late.stream)?, late.stream.record()?);
    gate.release();
    late.must_precede(cx, &[&reader])
}

fn destroying_an_event_does_not_end_a_wait(cx: &Context) -> Verdict {
    let (late, reader) = (Late::new(cx)?, cx.stream()?);
    // A timed event is destroyed as it is dropped.
    reader.wait(&late.stream.record_timed()?)?;
    late.must_precede(cx, &[&reader])
}

fn a_reused_event_stands_for_its_latest_recording(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    stream.record()?.synchronize()?;
    let _hold = Hold::new(&stream)?;
    let again = stream.record()?;
    cx.pause();
    assert!(!again.is_reached()?, "the event still stands for an earlier recording");
    Ok(())
}

fn a_wait_for_an_event_times_out(cx: &Context) -> Verdict {
    let late = Late::new(cx)?;
    let event = late.stream.record()?;
    for timeout in [Duration::ZERO, Duration::from_millis(10)] {
        event.synchronize_within(timeout).fails_with(ErrorKind::Timeout)?;
    }
    late.hold.release();
    event.synchronize_within(Duration::MAX)?;
    expect_same(&cx.stream()?.download(&late.buffer)?, &late.values)
}

fn elapsed_time_is_the_time_between_two_points(cx: &Context) -> Verdict {
    let (stream, platform, span) = (cx.stream()?, cx.platform(), Duration::from_millis(20));
    let before = platform.now();
    let start = stream.record_timed()?;
    let hold = Hold::new(&stream)?;
    let end = stream.record_timed()?;
    start.synchronize()?;
    platform.sleep(span);
    hold.release();
    let (elapsed, outer) = (end.elapsed_since(&start)?, platform.now() - before);
    // The host's clock bounds it on both sides. The margin is for clocks that tick at different rates.
    assert!((span / 2..=outer * 2).contains(&elapsed), "{elapsed:?} is not between {span:?} and {outer:?}");
    assert_eq!((start.elapsed_since(&end)?, end.elapsed_since(&end)?), (Duration::ZERO, Duration::ZERO));
    Ok(())
}

fn only_timed_events_measure(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    let (plain, timed) = (stream.record()?, stream.record_timed()?);
    plain.elapsed_since(&timed).fails_with(ErrorKind::InvalidArgument)?;
    timed.elapsed_since(&plain).fails_with(ErrorKind::InvalidArgument)?.mentions(&["record_timed"])
}
