//! Kernels' threads, under PTX's memory model.

use Effect::{Read, Reduce, Update, Write};
use Ordering::{AcqRel, Acquire, Relaxed, Release};
use Scope::{Cta, Gpu, Sys};

use super::*;

const FLAG: u64 = 0;
const DATA: u64 = 64;

/// One side of a signal: the access's own ordering and scope, and a fence beside it.
type Side = (Ordering, Scope, Option<Scope>);

fn pass_message(bench: &mut Bench, from: Threads, send: Side, to: Threads, receive: Side) -> Checked {
    bench.word(from, Mode::WRITE, DATA)?;
    send.2.into_iter().for_each(|scope| bench.fence(from, scope));
    bench.word(from, strong(Write, send.0, send.1), FLAG)?;
    bench.word(to, strong(Read, receive.0, receive.1), FLAG)?;
    receive.2.into_iter().for_each(|scope| bench.fence(to, scope));
    bench.word(to, Mode::READ, DATA)
}

#[test]
fn message_passing_between_ranks_needs_both_halves_at_system_scope() {
    let (release, acquire) = ((Release, Sys, None), (Acquire, Sys, None));
    let (relaxed, fenced) = ((Relaxed, Sys, None), (Relaxed, Sys, Some(Sys)));
    let narrow_fence = (Relaxed, Sys, Some(Gpu));
    for (send, receive, expected) in [
        (release, acquire, None),
        (fenced, acquire, None),
        (release, fenced, None),
        (fenced, fenced, None),
        (relaxed, acquire, Some(Cause::MissingRelease)),
        (release, relaxed, Some(Cause::MissingAcquire)),
        (narrow_fence, acquire, Some(Cause::ScopeTooNarrow)),
        (release, narrow_fence, Some(Cause::ScopeTooNarrow)),
        ((Release, Gpu, None), acquire, Some(Cause::ScopeTooNarrow)),
        (release, (Acquire, Gpu, None), Some(Cause::ScopeTooNarrow)),
        ((Ordering::Weak, Cta, Some(Sys)), acquire, Some(Cause::NotAtomic)),
    ] {
        let mut bench = Bench::new();
        let (from, to) = (thread(bench.kernel(0), 3), thread(bench.kernel(1), 40));
        assert_eq!(
            cause(pass_message(&mut bench, from, send, to, receive)),
            expected,
            "{send:?} {receive:?}"
        );
    }
}

#[test]
fn narrower_scopes_do_within_a_device_and_a_block() {
    for (scope, same_block, races) in [(Gpu, false, false), (Cta, false, true), (Cta, true, false)] {
        let mut bench = Bench::new();
        let stream = bench.stream(0);
        bench.launch(stream, 2);
        let first = bench.block(stream, 0, 64);
        let second = if same_block { first } else { bench.block(stream, 1, 64) };
        let fenced = (Relaxed, Sys, Some(scope));
        let checked = pass_message(&mut bench, thread(first, 0), fenced, thread(second, 33), fenced);
        assert_eq!(cause(checked), races.then_some(Cause::ScopeTooNarrow));
    }
}

#[test]
fn one_thread_signals_for_its_block_only_behind_barriers() {
    for (before, after) in [(true, true), (false, true), (true, false)] {
        let mut bench = Bench::new();
        let (from, to) = (bench.kernel(0), bench.kernel(1));
        bench.word(thread(from, 50), Mode::WRITE, DATA).unwrap();
        if before {
            bench.barrier(from, 2);
        }
        bench.word(thread(from, 0), strong(Write, Release, Sys), FLAG).unwrap();
        bench.word(thread(to, 0), strong(Read, Acquire, Sys), FLAG).unwrap();
        if after {
            bench.barrier(to, 2);
        }
        let expected = (!before || !after).then_some(Cause::MissingBlockBarrier);
        assert_eq!(cause(bench.word(thread(to, 9), Mode::READ, DATA)), expected);
    }
}

#[test]
fn a_barrier_hands_on_fences() {
    let mut bench = Bench::new();
    let (from, to) = (bench.kernel(0), bench.kernel(1));
    bench.word(thread(from, 50), Mode::WRITE, DATA).unwrap();
    bench.fence(lanes(from, 1, !0), Sys);
    bench.word(thread(from, 50), Mode::WRITE, DATA + 8).unwrap();
    bench.barrier(from, 2);
    bench.word(thread(from, 0), strong(Write, Relaxed, Sys), FLAG).unwrap();
    bench.word(thread(to, 0), strong(Read, Relaxed, Sys), FLAG).unwrap();
    bench.barrier(to, 2);
    bench.fence(thread(to, 40), Sys);
    bench.word(thread(to, 40), Mode::READ, DATA).unwrap();
    assert_eq!(cause(bench.word(thread(to, 40), Mode::READ, DATA + 8)), Some(Cause::MissingRelease));
}

#[test]
fn volatile_reads_of_released_data_need_no_fence() {
    for (send, races) in [(Release, false), (Relaxed, true)] {
        let mut bench = Bench::new();
        let (from, to) = (thread(bench.kernel(0), 0), bench.kernel(1));
        bench.word(from, Mode::WRITE, DATA).unwrap();
        bench.word(from, strong(Write, send, Sys), FLAG).unwrap();
        bench.word(thread(to, 0), strong(Read, Relaxed, Sys), FLAG).unwrap();
        bench.barrier(to, 2);
        assert_eq!(bench.word(thread(to, 40), strong(Read, Ordering::Volatile, Sys), DATA).is_err(), races);
        assert!(bench.word(thread(to, 40), Mode::READ, DATA).is_err());
    }
}

#[test]
fn updates_continue_a_release_sequence_and_stores_end_it() {
    for (effect, races) in [(Update, false), (Reduce, false), (Write, true)] {
        let mut bench = Bench::new();
        let [from, between, to] = [0, 1, 2].map(|rank| thread(bench.kernel(rank), 0));
        bench.word(from, Mode::WRITE, DATA).unwrap();
        bench.word(from, strong(Reduce, Release, Sys), FLAG).unwrap();
        bench.word(between, strong(effect, Relaxed, Sys), FLAG).unwrap();
        bench.word(to, strong(Read, Acquire, Sys), FLAG).unwrap();
        assert_eq!(bench.word(to, Mode::READ, DATA).is_err(), races);
    }
}

#[test]
fn a_reduction_acquires_nothing() {
    let mut bench = Bench::new();
    let [from, to] = [0, 1].map(|rank| thread(bench.kernel(rank), 0));
    bench.word(from, Mode::WRITE, DATA).unwrap();
    bench.word(from, strong(Write, Release, Sys), FLAG).unwrap();
    bench.word(to, strong(Reduce, Relaxed, Sys), FLAG).unwrap();
    bench.fence(to, Sys);
    assert!(bench.word(to, Mode::READ, DATA).is_err());
}

#[test]
fn the_last_block_to_arrive_may_read_all_and_reset_the_counter() {
    let mut bench = Bench::new();
    let stream = bench.stream(0);
    bench.launch(stream, 100);
    for index in 0..100 {
        let block = bench.block(stream, index, 64);
        bench.word(thread(block, 0), Mode::WRITE, DATA + 8 * index).unwrap();
        bench.word(thread(block, 0), strong(Update, AcqRel, Gpu), FLAG).unwrap();
        if index == 99 {
            bench.scatter(thread(block, 0), Mode::READ, 800, |_| DATA).unwrap();
            bench.word(thread(block, 0), Mode::WRITE, FLAG).unwrap();
        }
        bench.checker.end_block(block);
    }
}

#[test]
fn a_packet_needs_no_ordering_and_its_reader_may_clear_it() {
    let mut bench = Bench::new();
    let (from, to) = (lanes(bench.kernel(0), 0, !0), bench.kernel(1));
    let address = |lane| 16 * lane;
    for (who, effect) in [(lanes(to, 0, !0), Read), (from, Write), (lanes(to, 0, !0), Read)] {
        bench.scatter(who, strong(effect, Relaxed, Sys), 16, address).unwrap();
    }
    bench.word(thread(to, 0), Mode::WRITE, 0).unwrap();
    assert!(bench.word(thread(to, 0), Mode::READ, 16).is_err(), "another lane's packet");
    let half = Mode { element: 4, ..strong(Read, Relaxed, Sys) };
    assert_eq!(cause(bench.scatter(thread(to, 32), half, 4, |_| 32)), Some(Cause::MixedSizes));
}

#[test]
fn lanes_are_ordered_only_by_a_warp_sync_that_holds_both() {
    for (mask, expected) in [(!0, None), (0b110, None), (0b011, Some(Cause::MissingWarpSync))] {
        let mut bench = Bench::new();
        let block = bench.kernel(0);
        bench.word(thread(block, 1), Mode::WRITE, DATA).unwrap();
        bench.checker.warp_sync(block, lanes(block, 0, mask).site);
        assert_eq!(cause(bench.word(thread(block, 2), Mode::READ, DATA)), expected);
        assert_eq!(cause(bench.word(thread(block, 32), Mode::READ, DATA)), Some(Cause::MissingBlockBarrier));
    }
}

#[test]
fn a_warp_that_only_arrives_publishes_and_learns_nothing() {
    let mut bench = Bench::new();
    let block = bench.kernel(0);
    let (producer, consumer) = (thread(block, 0), thread(block, 32));
    bench.word(producer, Mode::WRITE, DATA).unwrap();
    bench.word(consumer, Mode::WRITE, DATA + 16).unwrap();
    bench.checker.barrier_arrive(block, lanes(block, 0, !0).site, 1);
    bench.word(producer, Mode::WRITE, DATA + 8).unwrap();
    bench.checker.barrier_arrive(block, lanes(block, 1, !0).site, 1);
    bench.checker.barrier_complete(block, 1, &[Lanes(0), Lanes(!0)]);
    bench.word(consumer, Mode::READ, DATA).unwrap();
    assert!(bench.word(consumer, Mode::READ, DATA + 8).is_err());
    assert!(bench.word(producer, Mode::READ, DATA + 16).is_err());
}

#[test]
fn what_one_thread_acquired_holds_for_the_stream_after_the_kernel() {
    for (ordering, expected) in [(Acquire, None), (Relaxed, Some(Cause::MissingAcquire))] {
        let mut bench = Bench::new();
        let (sender, stream) = (thread(bench.kernel(0), 0), bench.stream(1));
        bench.word(sender, Mode::WRITE, DATA).unwrap();
        bench.word(sender, strong(Write, Release, Sys), FLAG).unwrap();
        bench.launch(stream, 1);
        let block = bench.block(stream, 0, 64);
        bench.word(thread(block, 37), strong(Read, ordering, Sys), FLAG).unwrap();
        bench.checker.end_block(block);
        bench.checker.end_kernel(stream);
        assert_eq!(cause(bench.copy(stream, Mode::READ, DATA..DATA + 8)), expected);
    }
}

#[test]
fn one_lane_is_found_among_lanes_that_are_ordered() {
    for stray in [0, 7, 31] {
        let mut bench = Bench::new();
        let (from, to) = (bench.kernel(0), bench.kernel(1));
        let address = |lane| DATA + 4 * ((lane + 5) % 32);
        bench.scatter(lanes(from, 0, !0), Mode::WRITE, 4, address).unwrap();
        bench.word(lanes(from, 0, !(1 << stray)), strong(Reduce, Release, Sys), FLAG).unwrap();
        bench.word(thread(to, 0), strong(Read, Acquire, Sys), FLAG).unwrap();
        bench.barrier(to, 2);
        let race = bench.scatter(lanes(to, 1, !0), Mode::READ, 4, |lane| DATA + 4 * lane).unwrap_err();
        assert_eq!(race.bytes, address(stray)..address(stray) + 4);
        assert_eq!(race.earlier.unwrap().thread.unwrap().thread, stray as u32);
    }
}

#[test]
fn a_read_by_all_lanes_races_with_a_write_by_any() {
    for writer in [0, 1, 2, 31] {
        for write_first in [true, false] {
            let mut bench = Bench::new();
            let block = bench.kernel(0);
            let mut steps = [(lanes(block, 0, !0), Mode::READ), (thread(block, writer), Mode::WRITE)];
            steps.rotate_left(write_first.into());
            let found = steps.map(|(who, mode)| cause(bench.word(who, mode, DATA)));
            assert_eq!(found, [None, Some(Cause::MissingWarpSync)]);
        }
    }
}

#[test]
fn threads_may_all_store_one_value() {
    for same_value in [true, false] {
        let mut bench = Bench::new();
        let who = lanes(bench.kernel(0), 0, 0b11);
        let targets = [0, 1].map(|lane| Target { lane, region: bench.region, offset: 0, same_value });
        bench.checker.warp_access(who.block, who.site, Mode::WRITE, 4, &targets);
        assert_eq!(bench.verdict().is_ok(), same_value);
    }
}

#[test]
fn many_readers_leave_a_witness_from_another_block() {
    let mut bench = Bench::new();
    let stream = bench.stream(0);
    bench.launch(stream, 2);
    let (many, one) = (bench.block(stream, 0, 1024), bench.block(stream, 1, 32));
    for warp in 0..32 {
        bench.word(lanes(many, warp, !0), Mode::READ, DATA).unwrap();
        if warp == 10 {
            bench.word(thread(one, 0), Mode::READ, DATA).unwrap();
        }
    }
    bench.barrier(many, 32);
    assert_eq!(cause(bench.word(thread(many, 0), Mode::WRITE, DATA)), Some(Cause::MissingGridSync));
}
