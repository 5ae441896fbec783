//! The log and the timeline.

use serde_json::Value;
use symgpu_hal::{Launch, Result, StreamOptions};
use symgpu_mock::{Mock, MockBackend, Operation, OperationKind};
use symgpu_team::Team;

use crate::support::*;

const LABEL: &str = "a \"quoted\"\n</label>";

fn signal_peer(team: Team) -> Result<()> {
    let (stream, flag) =
        (team.device().stream_with(StreamOptions::new().label(LABEL))?, team.zeros::<u64>(1)?);
    match team.rank() {
        0 => launch(&stream, "set", &[&team.peer_address(flag.slice(..)?, 1)?, &1u64])?,
        _ => launch(&stream, "await", &[&flag, &1u64])?,
    }
    launch(&stream, "greet", &[&(team.rank() as u32)])?;
    stream.synchronize()?;
    team.host_barrier()
}

#[test]
fn the_log_has_calls_and_work_in_order() -> Result<()> {
    let run = Mock::new().ranks(2).record(signal_peer)?;
    let kernels = |rank| {
        run.log().iter().filter(move |entry| entry.kind == OperationKind::Kernel && entry.rank == Some(rank))
    };
    assert_eq!(kernels(0).map(|entry| &entry.name).collect::<Vec<_>>(), ["set", "greet"]);
    let (set, wait) = (kernels(0).next().unwrap(), kernels(1).next().unwrap());
    assert!(set.started < wait.finished.unwrap());
    assert_eq!((wait.call, wait.caller.unwrap().file()), ("Stream::launch", file!()));
    assert_eq!(run.log().iter().filter(|entry| entry.name == "Team::host_barrier").count(), 2);
    assert_mentions(run.printed(), &["hello 0\n", "hello 1\n"]);
    run.into_result().map(drop)
}

#[test]
fn the_timeline_has_tracks_and_an_arrow_for_the_signal() -> Result<()> {
    let timeline: Value =
        serde_json::from_str(&Mock::new().ranks(2).record(signal_peer)?.timeline()).unwrap();
    let events = timeline["traceEvents"].as_array().unwrap();
    let named = |name: &str| {
        events.iter().filter(|event| event["ph"] == "M" && event["args"]["name"] == name).count()
    };
    assert_eq!(named(&format!("stream `{LABEL}`")), 2);
    assert!(named("rank 0") > 0 && named("rank 1") > 0);
    let end_in = |phase: &str, kernel: &str| {
        let slice = events.iter().find(|event| event["name"] == kernel).unwrap();
        let start = slice["ts"].as_f64().unwrap();
        let within = |event: &Value| {
            (start..=start + slice["dur"].as_f64().unwrap()).contains(&event["ts"].as_f64().unwrap())
        };
        events
            .iter()
            .find(|event| event["ph"] == phase && event["tid"] == slice["tid"] && within(event))
            .unwrap()["id"]
            .clone()
    };
    assert_eq!(end_in("s", "set"), end_in("f", "await"));
    Ok(())
}

#[test]
fn the_log_counts_traffic_between_devices() -> Result<()> {
    let run = Mock::new().ranks(2).record(|team| {
        let (stream, words) = (team.device().stream()?, team.zeros::<u64>(16)?);
        if team.rank() == 0 {
            let remote = team.peer_address(words.slice(..)?, 1)?;
            launch(&stream, "set", &[&remote, &1u64])?;
            launch_grid(&stream, "add_one", Launch::new(1, 32), &[&remote])?;
            launch(&stream, "poll_a_while", &[&remote, &1u32])?;
            launch(&stream, "count", &[&words, &5u32])?;
        }
        stream.synchronize()?;
        team.host_barrier()
    })?;
    let traffic = |kernel: &str| {
        let total = Operation::total_traffic(run.log().iter().filter(|entry| entry.name == kernel));
        Vec::from_iter(total.iter().map(|device| (device.sent, device.received)))
    };
    assert_eq!(traffic("set"), [(8, 0), (0, 8)]);
    assert_eq!(traffic("add_one"), [(128, 128), (128, 128)]);
    assert_eq!(traffic("poll_a_while"), [(0, 8), (8, 0)]);
    assert_eq!(traffic("count"), []);
    run.into_result().map(drop)
}

#[test]
fn copies_to_and_from_the_host_are_counted_apart() -> Result<()> {
    Mock::new().run_platform(|platform| {
        let stream = first_stream(platform)?;
        stream.download(&stream.upload(&[1u8; 1000])?.slice(..600)?)?;
        let traffic = MockBackend::of(platform).unwrap().traffic()[0];
        assert_eq!((traffic.link_bytes(), traffic.from_host, traffic.to_host), (0, 1000, 600));
        Ok(())
    })
}
