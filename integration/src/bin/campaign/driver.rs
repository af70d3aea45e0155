//! Runs the submitter to its end, and spreads the faults over its work.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    env,
    fs::{self, File},
    os::unix::fs::symlink,
    path::Path,
    process::{Child, Command, ExitCode},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use sendoff_integration::{PATIENCE, on_second_login, setting};

use crate::{
    administrator::administer,
    audit::Audit,
    cluster::{self, try_slurm},
    faults::{Candidates, Fault, Injector, Target},
    plan::Plan,
    report, shim,
    trace::{Line, Reader, Trace},
};

const BETWEEN_FAULTS: Duration = Duration::from_millis(250);
/// Several faults may start at once, to catch up when a busy machine has left them behind the work.
const MOST_AT_ONCE: usize = 3;
/// A wait gives a submitter on another host five minutes before it takes over that one's batch.
const LONGEST_SILENCE: Duration = Duration::from_secs(480);
const BETWEEN_ROUNDS_OF_UPKEEP: Duration = Duration::from_secs(5);
/// The last fault is due when this share of the work has begun, so that it still finds a target.
const FAULTY_SHARE: f64 = 0.9;

/// The process of the user's program, which a fault may kill and start again.
pub struct Submitter {
    trace: Trace,
    path: String,
    plan: [String; 2],
    process: Mutex<Option<Child>>,
    starts: AtomicUsize,
}

/// The two login hosts. On a local disk they are one.
pub enum Host {
    First,
    Second,
}

impl Submitter {
    /// This program in one of its roles, with the scheduler commands that may misbehave.
    pub fn command(&self, role: &str, host: Host) -> Result<Command> {
        let dir = &self.trace.dir;
        let log = File::options().create(true).append(true).open(dir.join("submitter.log"))?;
        let mut command = match host {
            Host::First => Command::new(env::current_exe()?),
            Host::Second => on_second_login(env::current_exe()?),
        };
        command.arg(role).arg(dir).current_dir(dir).env("PATH", &self.path).env(cluster::MARK, dir);
        command.stdout(log.try_clone()?).stderr(log);
        Ok(command)
    }

    fn start(&self) -> Result<()> {
        let host = if self.starts.fetch_add(1, SeqCst).is_multiple_of(2) {
            Host::First
        } else {
            Host::Second
        };
        *self.process.lock().unwrap() =
            Some(self.command("submit", host)?.args(&self.plan).spawn()?);
        Ok(())
    }

    fn kill(&self) -> Result<bool> {
        let Some(mut process) = self.process.lock().unwrap().take() else { return Ok(false) };
        process.kill()?;
        Ok(process.wait()?.code().is_none())
    }

    pub fn kill_and_rerun(&self, pause: Duration) -> Result<bool> {
        if self.process.lock().unwrap().is_none() {
            return Ok(false);
        }
        let took_effect = self.kill()?;
        sleep(pause);
        self.start().map(|()| took_effect)
    }

    fn has_ended(&self) -> Result<bool> {
        let status =
            self.process.lock().unwrap().as_mut().map(Child::try_wait).transpose()?.flatten();
        ensure!(status.is_none_or(|status| status.success()), "the submitter crashed: {status:?}");
        Ok(status.is_some())
    }
}

pub fn run(plan: Plan) -> Result<ExitCode> {
    let folder = setting("FOLDER").context("start the campaign with integration/campaign")?;
    let trace = Trace::at(Path::new(&folder).join("campaign"));
    fs::create_dir(&trace.dir)?;
    // The trace stays on the local disk, where every host's lines show at once.
    if let Some(shared) = setting("SHARED").map(|shared| Path::new(&shared).join("campaign")) {
        fs::create_dir(&shared).and_then(|()| symlink(shared, trace.dir.join("logs")))?;
    }
    let submitter = Submitter {
        path: shim::install(&trace)?,
        plan: [plan.seed.to_string(), plan.scale.to_string()],
        trace: trace.clone(),
        process: Mutex::new(None),
        starts: AtomicUsize::new(0),
    };
    let (began, mut reader) = (Instant::now(), trace.reader());
    let (workloads, cluster, down) =
        (&plan.workloads, sendoff_integration::cluster(), Mutex::default());
    submitter.start()?;
    let injector = Injector { trace: &trace, workloads, submitter: &submitter, cluster, down };
    let watched = watch_submitter(&plan, &injector, &mut reader, true).and_then(|has_ended| {
        // The submitter runs once more and reads every outcome again, so that one which was replaced shows.
        Ok(has_ended
            && submitter
                .start()
                .and_then(|()| watch_submitter(&plan, &injector, &mut reader, false))?)
    });
    submitter.kill()?;
    let has_ended = watched?;
    let left = leftovers(&injector)?;
    let mut audit = Audit::of(&plan.workloads, reader.lines()?);
    audit.left = left;
    audit.hung.extend((!has_ended).then(|| "the submitter did not end".into()));
    report::print(&plan, &trace, reader.lines()?, &audit, began.elapsed())?;
    Ok(if audit.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns once the submitter has ended, or with `false` once nothing has happened for too long.
fn watch_submitter(
    plan: &Plan,
    injector: &Injector,
    reader: &mut Reader,
    has_faults: bool,
) -> Result<bool> {
    let Injector { trace, submitter, .. } = injector;
    let mut faults: VecDeque<_> = plan.faults.iter().copied().filter(|_| has_faults).collect();
    let mut random = fastrand::Rng::with_seed(plan.seed);
    let (mut last_progress, mut last_upkeep, mut known) = (Instant::now(), Instant::now(), 0);
    thread::scope(|scope| {
        let mut injecting: Vec<(Fault, thread::ScopedJoinHandle<Result<bool>>)> = Vec::new();
        loop {
            sleep(BETWEEN_FAULTS);
            for (fault, thread) in injecting.extract_if(.., |(_, thread)| thread.is_finished()) {
                if !thread.join().expect("a fault does not panic")? {
                    faults.insert(faults.len().min(8), fault);
                }
            }
            if injecting.is_empty() && submitter.has_ended()? {
                return Ok(true);
            }
            let lines = reader.lines()?;
            if lines[known..].iter().any(|line| !matches!(line, Line::Error(_))) {
                last_progress = Instant::now();
            } else if last_progress.elapsed() > LONGEST_SILENCE {
                return Ok(false);
            }
            known = lines.len();
            let due = plan.faults.len() as f64 * share_begun(plan, lines) / FAULTY_SHARE;
            // Finding them reads the whole trace and /proc, so it waits until a fault is due.
            let candidates = LazyCell::new(|| find_candidates(trace, lines));
            let mut budget = 0..MOST_AT_ONCE;
            while ((plan.faults.len() - faults.len()) as f64) < due
                && budget.next().is_some()
                && let Some(at) = faults.iter().position(|fault| candidates.has_one_for(*fault))
                && let Some(fault) = faults.remove(at)
            {
                let (candidates, seed) = (Candidates::clone(&candidates), random.u64(..));
                injecting
                    .push((fault, scope.spawn(move || injector.inject(fault, candidates, seed))));
            }
            if last_upkeep.elapsed() > BETWEEN_ROUNDS_OF_UPKEEP
                && injector.down.lock().unwrap().is_empty()
            {
                administer(injector)?;
                last_upkeep = Instant::now();
            }
        }
    })
}

/// The share of the work that has begun, weighted by the CPU time that it takes.
fn share_begun(plan: &Plan, lines: &[Line]) -> f64 {
    let begun: HashSet<usize> = lines
        .iter()
        .filter_map(|line| match line {
            Line::Resumed { unit, .. } | Line::Outcome { unit, .. } => Some(*unit),
            _ => None,
        })
        .collect();
    let weight =
        |unit: usize| (plan.workloads[unit].steps * u64::from(plan.workloads[unit].ranks())) as f64;
    begun.into_iter().map(weight).sum::<f64>() / (0..plan.workloads.len()).map(weight).sum::<f64>()
}

fn find_candidates(trace: &Trace, lines: &[Line]) -> Candidates {
    let (mut running, mut unfinished) = (HashMap::new(), BTreeMap::new());
    for line in lines {
        match line {
            Line::Submitted { unit, job, scheduler_id } => {
                let target = Target { unit: *unit, job: *job, scheduler_id: scheduler_id.clone() };
                unfinished.insert(*unit, target);
            }
            Line::Start(start) => {
                let scheduler_id = Some(start.launch.id.clone());
                unfinished
                    .insert(start.unit, Target { unit: start.unit, job: start.job, scheduler_id });
                running.insert(start.pid, start);
            }
            Line::Done { unit, pid } => _ = (running.remove(pid), unfinished.remove(unit)),
            Line::Outcome { unit, .. } | Line::Cancelling { unit } => _ = unfinished.remove(unit),
            _ => {}
        }
    }
    let mut running: Vec<_> = running
        .into_values()
        .filter(|start| cluster::start_ticks(start.pid) == start.start_ticks)
        .filter(|start| cluster::is_marked(trace, start.pid))
        .cloned()
        .collect();
    running.sort_by_key(|start| (start.unit, start.rank));
    Candidates { running, unfinished: unfinished.into_values().collect() }
}

/// The jobs and processes that do not go by themselves.
fn leftovers(injector: &Injector) -> Result<Vec<String>> {
    let began = Instant::now();
    loop {
        administer(injector)?;
        let queue =
            try_slurm(&["squeue", "-h", "-o", "job %i: %T %r %o"]).context("squeue failed")?;
        let mut left = cluster::processes(injector.trace)?;
        left.extend(queue.lines().map(String::from));
        if left.is_empty() || began.elapsed() > PATIENCE / 2 {
            return Ok(left);
        }
        sleep(Duration::from_millis(500));
    }
}
