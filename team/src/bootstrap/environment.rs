//! A rank's place in its job, from the variables that its launcher has set.

use symgpu_hal::{Error, Result};

use crate::bootstrap::JOIN;
use crate::id::TeamId;
use crate::options::{MAX_RANKS, require_rank_in};

const JOB: &str = "SYMGPU_JOB";
const RANK: &str = "SYMGPU_RANK";
const SIZE: &str = "SYMGPU_SIZE";
const MPICH_RANK: &str = "MPI_LOCALRANKID";

/// The job ids of PBS, LSF, Grid Engine, Flux, Cobalt, OAR and HPE's PALS, and the task ids of their job arrays.
const SCHEDULERS: [&str; 9] = [
    "PBS_JOBID",
    "LSB_JOBID",
    "LSB_JOBINDEX",
    "JOB_ID",
    "SGE_TASK_ID",
    "FLUX_JOB_ID",
    "COBALT_JOBID",
    "OAR_JOB_ID",
    "PALS_APID",
];

struct Launcher {
    name: &'static str,
    rank: &'static str,
    size: &'static str,
    /// What tells two jobs apart. All must be set.
    job: &'static [&'static str],
    /// What helps to, where it is set.
    also: &'static [&'static str],
    reach: Reach,
}

/// How to tell that a job is on one machine.
enum Reach {
    Always,
    /// This counts the ranks on this machine.
    LocalSize(&'static str),
    /// This counts the machines.
    Nodes(&'static str),
}

/// Innermost first: torchrun may run under mpirun, and any of them inside a Slurm step.
const LAUNCHERS: [Launcher; 5] = [
    Launcher { name: "symgpu run", rank: RANK, size: SIZE, job: &[JOB], also: &[], reach: Reach::Always },
    // The port only names the job. torchrun may be listening there, and its run id can be just `none`.
    Launcher {
        name: "torchrun",
        rank: "RANK",
        size: "WORLD_SIZE",
        job: &["MASTER_ADDR", "MASTER_PORT"],
        also: &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
        reach: Reach::LocalSize("LOCAL_WORLD_SIZE"),
    },
    // Open MPI 4 draws its job number from 16 bits, so the server's address and the random key count too.
    Launcher {
        name: "mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        job: &[],
        also: &[
            "PMIX_NAMESPACE",
            "PMIX_SERVER_URI2",
            "OMPI_MCA_ess_base_jobid",
            "OMPI_MCA_orte_precondition_transports",
        ],
        reach: Reach::LocalSize("OMPI_COMM_WORLD_LOCAL_SIZE"),
    },
    // MPICH names no job. Slurm sets PMI_RANK too, but not this.
    Launcher {
        name: "mpiexec",
        rank: MPICH_RANK,
        size: "PMI_SIZE",
        job: &[],
        also: &[],
        reach: Reach::LocalSize("MPI_LOCALNRANKS"),
    },
    Launcher {
        name: "srun",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        also: &["SLURM_CLUSTER_NAME"],
        reach: Reach::Nodes("SLURM_STEP_NUM_NODES"),
    },
];

/// This process's place in a job that `symgpu run`, torchrun, mpirun or srun has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Job {
    /// The program that started it.
    pub launcher: &'static str,
    /// The same in all processes of the job, and different in every other job on the machine.
    pub id: TeamId,
    /// This process's rank.
    pub rank: usize,
    /// How many ranks the job has.
    pub size: usize,
}

impl Job {
    /// Reads the environment. `None` means that no launcher started this process; a half-set one is an error.
    pub fn from_env() -> Result<Option<Self>> {
        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        Self::read(&variable).map_err(|error| error.during(JOIN))
    }

    fn read(variable: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let variable = &|name: &str| variable(name).filter(|value| !value.is_empty());
        let found = LAUNCHERS.iter().find_map(|launcher| Some((launcher, launcher.marker(variable)?)));
        let Some((launcher, marker)) = found else { return Ok(None) };
        let (rank, name) = (variable(launcher.rank), launcher.name);
        let here = rank.map_or(String::new(), |rank| format!(" on rank {}", rank.escape_debug()));
        let text = |missing: &str| {
            variable(missing).ok_or_else(|| {
                Error::invalid(format!(
                    "{marker} is set{here} but {missing} is not; start the program with {name}, or unset {marker}"
                ))
            })
        };
        let number = |name: &str| {
            let value = text(name)?;
            value
                .trim()
                .parse::<usize>()
                .map_err(|_| Error::invalid(format!("{name} is {value:?}; set it to a number")))
        };
        let (rank, size) = (number(launcher.rank)?, number(launcher.size)?);
        let spreads = |launcher: &Launcher| match launcher.reach {
            Reach::Always => Some(Ok(false)),
            Reach::LocalSize(local) => variable(local).map(|_| number(local).map(|local| local < size)),
            Reach::Nodes(nodes) => variable(nodes).map(|_| number(nodes).map(|nodes| nodes > 1)),
        };
        // An inner launcher's variables are left out, as each rank may set them for a purpose of its own.
        let this_and_outer = || LAUNCHERS.iter().skip_while(|other| other.name != name);
        // A script that copies an outer launcher's rank and size to RANK and WORLD_SIZE has that launcher's machines.
        let mut same_ranks = this_and_outer().filter(|other| number(other.size) == Ok(size));
        let spreads = same_ranks.find_map(spreads).transpose()?.unwrap_or(false);
        if spreads {
            return Err(Error::unsupported(format!(
                "{name} has spread the job over several machines, and symgpu opens no network port; join through \
                 MPI or an all-gather of your own, with a network engine"
            )));
        }
        require_rank_in(rank, size, MAX_RANKS).map_err(|error| {
            Error::new(error.kind(), format!("{} and {}: {}", launcher.rank, launcher.size, error.cause()))
        })?;

        let required = launcher.job.iter().map(|name| text(name)).collect::<Result<Vec<_>>>()?;
        let own_id = required.first().filter(|_| launcher.job == [JOB]).and_then(|id| id.parse().ok());
        let id = own_id.unwrap_or_else(|| {
            // Any outer launcher or scheduler counts too: two of its jobs may run one script, with one port.
            let names = this_and_outer().flat_map(|launcher| [launcher.job, launcher.also]).flatten();
            let settings =
                names.chain(&SCHEDULERS).filter_map(|name| Some(format!("{name}={}", variable(name)?)));
            let mut key: Vec<_> = settings.collect();
            let has_no_name = !launcher.job.iter().chain(launcher.also).any(|name| variable(name).is_some());
            let unnamed = if has_no_name { launcher.rank } else { MPICH_RANK };
            key.extend(variable(unnamed).map(|_| launcher_process(unnamed).to_string()));
            TeamId::named(format!("{name}\0{}", key.join("\0")))
        });
        Ok(Some(Self { launcher: name, id, rank, size }))
    }
}

/// The nearest ancestor that was started without the variable `rank`. It set that variable, so it is the launcher, and
/// any process in between is a wrapper.
fn launcher_process(rank: &str) -> u32 {
    let parent_of_wrapper = |process: &u32| {
        let environment = std::fs::read(format!("/proc/{process}/environ")).ok()?;
        let setting = format!("{rank}=");
        environment.split(|&byte| byte == 0).find(|one| one.starts_with(setting.as_bytes()))?;
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent_of_wrapper).last().unwrap_or(0)
}

impl Launcher {
    /// A variable that shows this launcher at work.
    fn marker(&self, variable: &dyn Fn(&str) -> Option<String>) -> Option<&'static str> {
        let markers: &[_] = match self.name {
            "symgpu run" => &[RANK, SIZE, JOB],
            "mpiexec" => &[self.rank],
            // A batch script has a rank, and is no step.
            "srun" => &[self.size, "SLURM_STEP_ID"],
            // Scripts export this beside Slurm's own variables.
            "torchrun"
                if variable("SLURM_STEP_ID").is_some() || variable("OMPI_COMM_WORLD_RANK").is_some() =>
            {
                &[self.rank]
            }
            _ => &[self.rank, self.size],
        };
        markers.iter().copied().find(|name| variable(name).is_some())
    }
}

impl TeamId {
    /// The variables that make [`Team::from_env`](crate::Team::from_env) in a child process join as `rank` of `size`.
    pub fn environment(self, rank: usize, size: usize) -> Vec<(&'static str, String)> {
        vec![(JOB, self.to_string()), (RANK, rank.to_string()), (SIZE, size.to_string())]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use symgpu_hal::ErrorKind;

    const TORCH: &str =
        "RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none";
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=77";
    const SLURM: &str = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=9 SLURM_STEP_ID=0";

    /// The first setting of a name wins.
    fn read(settings: &str) -> Result<Option<Job>> {
        Job::read(&|name| {
            Some(settings.split(' ').find_map(|one| one.strip_prefix(name)?.strip_prefix('='))?.into())
        })
    }

    fn job(settings: &str) -> Job {
        read(settings).unwrap().unwrap()
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let id = TeamId::new().unwrap();
        let own: Vec<_> =
            id.environment(0, 5).iter().map(|(name, value)| format!("{name}={value}")).collect();
        let layers = [&own.join(" "), TORCH, OPEN_MPI, SLURM];
        let choices: Vec<_> =
            (0..4).map(|outer| job(&layers[outer..].join(" "))).map(|job| (job.rank, job.size)).collect();
        assert_eq!(choices, [(0, 5), (1, 2), (2, 3), (3, 4)]);
        assert_eq!(job(layers[0]).id, id);
        assert_eq!(job(&format!("WORLD_SIZE=4 {SLURM}")).launcher, "srun");
        assert_eq!(job("MPI_LOCALRANKID=1 PMI_SIZE=2 MPI_LOCALNRANKS=2").rank, 1);
    }

    #[test]
    fn no_launcher_is_no_error() {
        assert_eq!(read("HOME=/"), Ok(None));
        assert_eq!(read("RANK= SLURM_PROCID=0 SLURM_JOB_ID=9"), Ok(None));
    }

    #[test]
    fn ranks_of_one_job_meet_and_jobs_do_not() {
        for (base, other_rank, other_job) in [
            (TORCH, "RANK=0", "MASTER_PORT=29501"),
            (TORCH, "RANK=0", "TORCHELASTIC_RESTART_COUNT=1"),
            (OPEN_MPI, "OMPI_COMM_WORLD_RANK=0", "OMPI_MCA_orte_precondition_transports=ab"),
            (SLURM, "SLURM_PROCID=0", "SLURM_STEP_ID=1"),
            (&format!("{TORCH} {SLURM}"), "RANK=0 SLURM_PROCID=0", "SLURM_JOB_ID=10"),
            (&format!("{TORCH} {SLURM}"), "RANK=0 SLURM_PROCID=0", "SLURM_STEP_ID=1"),
            (&format!("{TORCH} {OPEN_MPI}"), "RANK=0 OMPI_COMM_WORLD_RANK=0", "PMIX_NAMESPACE=78"),
            (&format!("{TORCH} PBS_JOBID=1"), "RANK=0", "PBS_JOBID=2"),
            (&format!("{OPEN_MPI} LSB_JOBID=1"), "OMPI_COMM_WORLD_RANK=0", "LSB_JOBID=2"),
        ] {
            assert_eq!(job(base).id, job(&format!("{other_rank} {base}")).id);
            assert_ne!(job(base).id, job(&format!("{other_job} {base}")).id);
        }
    }

    #[test]
    fn a_half_set_environment_names_the_variable() {
        for (settings, kind, words) in [
            ("SYMGPU_RANK=1 SYMGPU_SIZE=2", ErrorKind::InvalidArgument, "on rank 1 but SYMGPU_JOB is not"),
            ("WORLD_SIZE=2", ErrorKind::InvalidArgument, "but RANK is not"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", ErrorKind::InvalidArgument, "MASTER_PORT is not"),
            (&format!("RANK=-1 {TORCH}"), ErrorKind::InvalidArgument, "RANK is \"-1\""),
            (&format!("RANK=2 {TORCH}"), ErrorKind::InvalidArgument, "no rank 2 in a team of 2"),
            (&format!("WORLD_SIZE=65 {TORCH}"), ErrorKind::LimitExceeded, "at most 64"),
            (&format!("LOCAL_WORLD_SIZE=1 {TORCH}"), ErrorKind::Unsupported, "several machines"),
            (
                &format!("SLURM_STEP_NUM_NODES=2 WORLD_SIZE=4 {TORCH} {SLURM}"),
                ErrorKind::Unsupported,
                "several machines",
            ),
            (&format!("SLURM_STEP_NUM_NODES=2 {SLURM}"), ErrorKind::Unsupported, "several machines"),
        ] {
            let error = read(settings).unwrap_err();
            assert!(error.kind() == kind && error.cause().contains(words), "{settings}: {error:?}");
        }
    }
}
