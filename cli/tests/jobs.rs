//! Ranks that find each other through their environment. This program is also the rank that the tests start.

use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;

use libtest_mimic::{Arguments, Trial};
use symgpu::{Mock, TeamId, TeamOptions};

/// Prints the sum of the ranks' numbers, or the error.
fn rank(number: u32) -> symgpu::Result<u32> {
    let team =
        TeamOptions::new().timeout(Duration::from_secs(30)).from_env(&Mock::new().devices(2).platform()?)?;
    team.zeros::<u8>(1)?;
    Ok(team.all_gather(number)?.iter().sum())
}

/// Runs a shell script in which `$RANK_PROGRAM NUMBER` is a rank, and `$SYMGPU` the launcher.
fn start(script: &str) -> Child {
    let rank_program = format!("{} --rank", std::env::current_exe().unwrap().display());
    let mut command = Command::new("sh");
    command
        .args(["-c", script])
        .env("RANK_PROGRAM", rank_program)
        .env("SYMGPU", env!("CARGO_BIN_EXE_symgpu"));
    command.stdout(Stdio::piped()).spawn().unwrap()
}

fn output(child: Child) -> String {
    String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap()
}

fn two_slurm_jobs_with_one_port_stay_apart() {
    let port = TeamId::new().unwrap();
    let rank = |job: u32, rank: u32| {
        start(&format!(
            "MASTER_ADDR=localhost MASTER_PORT={port} WORLD_SIZE=2 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 \
             SLURM_JOB_ID={job} SLURM_PROCID={rank} RANK={rank} $RANK_PROGRAM {job}"
        ))
    };
    let first = [rank(100, 0), rank(5000, 1)];
    std::thread::sleep(Duration::from_millis(500));
    let second = [rank(100, 1), rank(5000, 0)];
    assert_eq!([first.map(output), second.map(output)], [["Ok(200)\n", "Ok(10000)\n"]; 2]);
}

fn a_rank_that_exits_before_joining_is_named() {
    let printed = output(start("$SYMGPU run -n 3 -- sh -c '[ $SYMGPU_RANK = 1 ] || $RANK_PROGRAM 1'"));
    assert_eq!(printed.matches("[PeerLost] Team::join: rank 1 has exited").count(), 2, "{printed}");
}

fn mpich_ranks_meet_under_wrappers_and_jobs_do_not() {
    let job = |number: u32| {
        start(&format!(
            "for r in 0 1; do MPI_LOCALRANKID=$r PMI_SIZE=2 sh -c '$RANK_PROGRAM {number}; true' & done; wait"
        ))
    };
    assert_eq!([job(1), job(10)].map(output), ["Ok(2)\nOk(2)\n", "Ok(20)\nOk(20)\n"]);
}

const UNSHARE: &str = "unshare --pid --fork";

fn ranks_meet_across_pid_namespaces() {
    assert_eq!(output(start(&format!("$SYMGPU run -n 2 -- {UNSHARE} $RANK_PROGRAM 3"))), "Ok(6)\nOk(6)\n");
}

fn main() -> ExitCode {
    if let [_, flag, number] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == "--rank"
    {
        println!("{:?}", rank(number.parse().unwrap()));
        return ExitCode::SUCCESS;
    }
    macro_rules! trial {
        ($test:ident) => {
            Trial::test(stringify!($test), || {
                $test();
                Ok(())
            })
        };
    }
    let can_unshare = output(start(&format!("{UNSHARE} echo yes 2>/dev/null"))) == "yes\n";
    let trials = vec![
        trial!(two_slurm_jobs_with_one_port_stay_apart),
        trial!(a_rank_that_exits_before_joining_is_named),
        trial!(mpich_ranks_meet_under_wrappers_and_jobs_do_not),
        trial!(ranks_meet_across_pid_namespaces).with_ignored_flag(!can_unshare),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
