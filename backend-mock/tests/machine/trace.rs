//! The log and the timeline.

use serde_json::Value;
use symgpu_hal::{Result, StreamOptions};
use symgpu_mock::{Mock, OperationKind};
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
