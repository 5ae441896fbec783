//! Each driver call of team, heap and multicast set-up fails in turn, in a fresh process.
//!
//! The ranks must end alike and before their deadline, keep nothing, and then succeed in a second attempt.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use symgpu_hal::{ErrorKind, Platform, Result};
use symgpu_team::{MulticastBuffer, MulticastMode, MulticastOptions, Team, TeamId, TeamOptions};

use crate::child::{Child, serve};
use crate::rig::{self, CUDA_13, Driver, HIP_6_3};

const RANKS: usize = 2;
const UNKNOWN: i32 = 999;

/// A call that gives something back and fails has leaked it, whatever the backend does.
const GIVES_BACK: [&str; 9] =
    ["Free", "Release", "Destroy", "Unmap", "Unbind", "Unregister", "Unload", "Close", "EndCapture"];
/// These come by the hundred from a few places, so the first two and the last stand for the rest.
const REPEATED: [&str; 7] =
    ["Attribute", "ParamInfo", "GetFunction", "Granularity", "Event", "Instantiate", "LaunchKernel"];
/// These surround every other call, and the last of them one that gives something back.
const SURROUNDS: [&str; 4] = ["Current", "hipGetDevice", "hipSetDevice", "CaptureMode"];

#[derive(Clone, Serialize, Deserialize)]
struct Task {
    driver: Driver,
    /// The ranks of this process.
    ranks: Vec<usize>,
    /// One for each attempt.
    ids: [[u8; 16]; 2],
    fault: (String, u64),
}

#[derive(Serialize, Deserialize)]
struct Answer {
    first: Vec<Result<()>>,
    report: rig::Report,
    second: Vec<Result<()>>,
    complaints: Vec<String>,
}

fn set_up(team: &Team) -> Result<()> {
    let _first = team.zeros::<u8>(1000)?;
    let _in_a_second_segment = team.alloc::<u8>(80 << 20)?;
    let multicast = MulticastBuffer::<f32>::new(team, 1000, MulticastOptions::new())?;
    let in_hardware = team.all_gather(u8::from(*multicast.mode() == MulticastMode::Hardware))?;
    assert!(in_hardware.iter().all(|&mode| mode == in_hardware[0]), "only some ranks fell back");
    Ok(())
}

fn attempt(task: &Task, id: [u8; 16]) -> Vec<Result<()>> {
    let platform = Platform::new(task.driver.load().unwrap());
    let options = TeamOptions::new().timeout(Duration::from_secs(20));
    let rank = |rank| set_up(&options.join(&platform, &TeamId::from_bytes(id), rank, RANKS)?);
    thread::scope(|scope| {
        let ranks: Vec<_> = task.ranks.iter().map(|&index| scope.spawn(move || rank(index))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn work(task: Task) -> Answer {
    task.driver.load().unwrap();
    rig::fail(&task.fault.0, task.fault.1, UNKNOWN);
    let first = attempt(&task, task.ids[0]);
    let report = rig::report();
    let mut complaints = rig::complaints(RANKS);
    let second = attempt(&task, task.ids[1]);
    complaints.extend(rig::complaints(RANKS));
    Answer { first, report, second, complaints }
}

/// Runs the processes, with the fault in the one at `victim`, and gives that one's report.
fn run(
    driver: Driver,
    processes: &[&[usize]],
    victim: usize,
    fault: (&str, u64),
) -> Result<rig::Report, String> {
    let ids = [(); 2].map(|()| TeamId::new().unwrap().to_bytes());
    let start = |(index, ranks): (usize, &&[usize])| {
        let call = if index == victim { fault.0 } else { "" };
        Child::start(
            driver,
            &Task { driver, ranks: ranks.to_vec(), ids, fault: (call.into(), fault.1) },
            &[("SYMGPU_STANDIN_DEVICES", "2".as_ref())],
        )
    };
    let children: Vec<_> = processes.iter().enumerate().map(start).collect();
    let mut answers = children.into_iter().map(Child::answer).collect::<Result<Vec<Answer>, _>>()?;

    let first: Vec<_> = answers.iter().flat_map(|answer| &answer.first).collect();
    let is_timeout =
        |outcome: &&Result<()>| outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Timeout);
    let failures = first.iter().filter(|outcome| outcome.is_err()).count();
    let may_fail = answers[victim].report.fault_struck;
    if first.iter().any(is_timeout) || failures != 0 && (failures != RANKS || !may_fail) {
        return Err(format!("the ranks ended with {first:?}"));
    }
    for Answer { report, second, complaints, .. } in &answers {
        if !report.misuses.is_empty() || !complaints.is_empty() || second.iter().any(Result::is_err) {
            return Err(format!("{:?} {complaints:?}; the second attempt gave {second:?}", report.misuses));
        }
    }
    Ok(answers.swap_remove(victim).report)
}

/// `expected` names calls that set-up must make, so that the sweep cannot pass by missing them.
fn sweep(driver: Driver, processes: &[&[usize]], expected: &[&str]) {
    serve(work);
    let (mut struck, mut problems) = (BTreeMap::<String, usize>::new(), Vec::new());
    for victim in 0..processes.len() {
        for (call, count) in run(driver, processes, victim, ("", 0)).unwrap().calls {
            let is_among = |words: &[&str]| words.iter().any(|word| call.contains(word));
            let is_chosen = |&nth: &u64| match nth {
                _ if is_among(&GIVES_BACK) => false,
                3.. => !is_among(&SURROUNDS) && (nth == count || !is_among(&REPEATED)),
                _ => true,
            };
            for nth in (1..=count).filter(is_chosen) {
                match run(driver, processes, victim, (&call, nth)) {
                    Ok(report) => {
                        *struck.entry(call.clone()).or_default() += usize::from(report.fault_struck)
                    }
                    Err(problem) => {
                        problems.push(format!("call {nth} of {call} in process {victim}: {problem}"))
                    }
                }
                assert!(problems.len() < 5, "{}", problems.join("\n"));
            }
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
    println!("{} faults: {struck:?}", struck.values().sum::<usize>());
    assert!(expected.iter().all(|call| struck.get(*call).is_some_and(|&count| count > 0)), "{struck:?}");
}

const THREADS: &[&[usize]] = &[&[0, 1]];
const PROCESSES: &[&[usize]] = &[&[0], &[1]];

#[test]
#[ignore = "it starts hundreds of processes; CI runs it in a step of its own"]
fn cuda_threads() {
    sweep(
        CUDA_13,
        THREADS,
        &["cuDevicePrimaryCtxRetain", "cuMemCreate", "cuMemSetAccess", "cuMulticastBindMem"],
    );
}

#[test]
#[ignore = "it starts hundreds of processes; CI runs it in a step of its own"]
fn cuda_processes() {
    sweep(
        CUDA_13,
        PROCESSES,
        &["cuMemExportToShareableHandle", "cuMemImportFromShareableHandle", "cuMulticastAddDevice"],
    );
}

#[test]
#[ignore = "it starts hundreds of processes; CI runs it in a step of its own"]
fn hip_threads() {
    sweep(HIP_6_3, THREADS, &["hipExtMallocWithFlags", "hipDeviceEnablePeerAccess"]);
}

#[test]
#[ignore = "it starts hundreds of processes; CI runs it in a step of its own"]
fn hip_processes() {
    sweep(HIP_6_3, PROCESSES, &["hipIpcGetMemHandle", "hipIpcOpenMemHandle"]);
}
