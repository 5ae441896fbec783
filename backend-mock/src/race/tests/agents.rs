//! Hosts, streams and queues.

use super::*;

#[test]
fn unordered_agents_race_and_an_edge_orders_them() {
    use AgentKind::{Host, Queue, Stream};
    for (first, second, rank, expected) in [
        (Stream, Stream, 0, Cause::MissingEventWait),
        (Stream, Host, 0, Cause::MissingHostSync),
        (Queue, Stream, 0, Cause::MissingFlush),
        (Stream, Queue, 0, Cause::MissingEventWait),
        (Stream, Stream, 1, Cause::MissingSignal),
    ] {
        for ordered in [false, true] {
            let mut bench = Bench::new();
            let (a, b) = (bench.agent(first, 0), bench.agent(second, rank));
            bench.copy(a, Mode::WRITE, 0..100).unwrap();
            if ordered {
                bench.edge(a, b);
            }
            assert_eq!(cause(bench.copy(b, Mode::READ, 99..200)), (!ordered).then_some(expected));
        }
    }
}

#[test]
fn an_edge_does_not_cover_later_work() {
    let mut bench = Bench::new();
    let (a, b) = (bench.stream(0), bench.stream(0));
    bench.edge(a, b);
    bench.copy(a, Mode::WRITE, 0..8).unwrap();
    assert_eq!(cause(bench.copy(b, Mode::WRITE, 0..8)), Some(Cause::MissingEventWait));
}

#[test]
fn neighbouring_bytes_and_shared_reads_do_not_race() {
    let mut bench = Bench::new();
    let (a, b) = (bench.stream(0), bench.stream(1));
    bench.copy(a, Mode::WRITE, 3..1025).unwrap();
    bench.copy(b, Mode::WRITE, 1025..1027).unwrap();
    bench.copy(b, Mode::WRITE, 0..3).unwrap();
    bench.copy(a, Mode::READ, 5000..6000).unwrap();
    bench.copy(b, Mode::READ, 5000..6000).unwrap();
}

#[test]
fn a_write_must_follow_every_reader() {
    let mut bench = Bench::new();
    let readers: Vec<_> = (0..20).map(|rank| bench.stream(rank)).collect();
    let writer = bench.stream(20);
    for (rank, &reader) in readers.iter().enumerate() {
        bench.copy(reader, Mode::READ, 0..64).unwrap();
        if rank != 7 {
            bench.edge(reader, writer);
        }
    }
    let race = bench.copy(writer, Mode::WRITE, 0..64).unwrap_err();
    assert_eq!(race.earlier.unwrap().rank, Some(7));
}

#[test]
fn the_report_names_the_buffer_its_bytes_and_both_accesses() {
    let mut bench = Bench::new();
    let (a, b) = (bench.stream(0), bench.kernel(1));
    bench.checker.label(bench.region, 4096..8192, "old".into());
    bench.checker.label(bench.region, 5000..6000, "gradients".into());
    bench.copy(a, Mode::WRITE, 5016..5048).unwrap();
    let race = bench.scatter(lanes(b, 1, !0), Mode::READ, 4, |lane| 5000 + 4 * lane).unwrap_err();
    assert_eq!(
        race.to_string().rsplit_once("\n  to suppress: ").unwrap().0,
        "race on bytes 16..48 of `gradients`: missing signal between ranks\n  \
         first:  write by rank 0, stream: copy\n  \
         second: read by rank 1, stream: kernel `kernel`, block 0, thread 36, PTX line 1\n  \
         help: signal after the one access and wait for it before the other, or put a barrier between them"
    );
}

#[test]
fn signals_order_ranks_and_their_misuses_are_told_apart() {
    let run = |script: &str| {
        let mut bench = Bench::new();
        let (sender, receiver) = (bench.stream(0), bench.stream(1));
        script.chars().find_map(|step| match step {
            'w' => cause(bench.copy(sender, Mode::WRITE, 64..128)),
            'r' => cause(bench.copy(receiver, Mode::READ, 64..128)),
            _ => {
                match step {
                    's' => bench.signal(sender, 0),
                    'a' => bench.wait(receiver, 0),
                    _ => bench.edge(receiver, sender),
                }
                None
            }
        })
    };
    assert_eq!(run("wsar<wsar"), None);
    assert_eq!(run("swar"), Some(Cause::SignalBeforeData));
    assert_eq!(run("sarw"), Some(Cause::SignalBeforeData));
    assert_eq!(run("wsarw"), Some(Cause::BufferReused));
    assert_eq!(run("wswar"), Some(Cause::BufferReused));
    assert_eq!(run("wsar<war"), Some(Cause::StaleSignal));
    assert_eq!(run("wsar<arw"), Some(Cause::StaleSignal));
}

#[test]
fn storing_the_value_that_a_signal_holds_announces_nothing() {
    let mut bench = Bench::new();
    let (sender, receiver) = (bench.stream(0), bench.stream(1));
    bench.signal(sender, 0);
    bench.copy(sender, Mode::WRITE, 64..128).unwrap();
    bench.copy(sender, Mode::atomic(AccessKind::Write, Ordering::Release, 8).same_value(true), 0..8).unwrap();
    bench.wait(receiver, 0);
    assert_eq!(cause(bench.copy(receiver, Mode::READ, 64..128)), Some(Cause::StaleSignal));
}

#[test]
fn a_fill_ends_a_release_sequence() {
    let mut bench = Bench::new();
    let (sender, receiver) = (bench.stream(0), bench.stream(1));
    bench.copy(sender, Mode::WRITE, 64..128).unwrap();
    bench.signal(sender, 0);
    bench.copy(sender, Mode::WRITE, 0..8).unwrap();
    let acquire = Mode::atomic(AccessKind::Read, Ordering::Acquire, 8);
    assert!(bench.copy(receiver, acquire, 0..8).is_err());
    assert!(bench.copy(receiver, Mode::READ, 64..128).is_err());
}

#[test]
fn unwritten_bytes_are_reported_exactly_and_again_after_recycling() {
    let mut bench = Bench::new();
    bench.region = bench.checker.add_region(4096, "fresh".into(), false);
    let stream = bench.stream(0);
    bench.copy(stream, Mode::WRITE, 0..1001).unwrap();
    bench.copy(stream, Mode::READ, 0..1001).unwrap();
    assert_eq!(bench.take_unwritten(), None);
    bench.copy(stream, Mode::READ, 0..3000).unwrap();
    let read = bench.take_unwritten().unwrap();
    assert_eq!((read.cause, read.bytes), (Cause::Unwritten, 1001..3000));
    bench.checker.recycle(bench.region, 8..16);
    bench.copy(stream, Mode::READ, 0..1001).unwrap();
    assert_eq!(bench.take_unwritten().unwrap().bytes, 8..16);
}

#[test]
fn memory_that_came_initialised_stays_so_when_read() {
    let mut bench = Bench::new();
    let stream = bench.stream(0);
    (0..3).for_each(|_| bench.copy(stream, Mode::READ, 0..10).unwrap());
    assert_eq!(bench.take_unwritten(), None);
}

#[test]
fn a_slot_is_used_again_only_by_an_agent_that_follows_the_old_one() {
    let mut bench = Bench::new();
    let old = bench.stream(0);
    bench.copy(old, Mode::WRITE, 0..8).unwrap();
    let after = bench.checker.snapshot(old);
    bench.checker.remove_agent(old);
    let stranger = bench.stream(0);
    assert!(bench.copy(stranger, Mode::READ, 0..8).is_err());
    let heir = Agent { kind: AgentKind::Stream, rank: None, device: 0, name: "heir".into() };
    assert_eq!(bench.checker.add_agent(heir, &after), old);
}
