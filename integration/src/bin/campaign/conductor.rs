//! Runs the submitter to its end, and spreads the faults over its work.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    env,
    fs::{self, File},
    path::Path,
    process::{Child, Command, ExitCode},
    sync::Mutex,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use sendoff_integration::{PATIENCE, setting};

use crate::{
    administrator::administer,
    audit::Audit,
    cluster::{self, attempt},
    faults::{Fault, Saboteur, Target, Victims},
    ledger::{Ledger, Line, Reader},
    plan::Plan,
    report, shim,
};

const BETWEEN_FAULTS: Duration = Duration::from_millis(250);
/// For catching up, on a machine so busy that the faults have fallen behind the work.
const MOST_AT_ONCE: usize = 3;
const BETWEEN_ROUNDS_OF_UPKEEP: Duration = Duration::from_secs(5);
/// The last fault is due when this share of the work has begun, so that it still finds a victim.
const FAULTY_SHARE: f64 = 0.9;

/// The user's program, in its current life.
pub struct Submitter {
    ledger: Ledger,
    path: String,
    plan: [String; 2],
    process: Mutex<Option<Child>>,
}

impl Submitter {
    /// This program in one of its roles, with the scheduler commands that may misbehave.
    pub fn command(&self, role: &str) -> Result<Command> {
        let dir = &self.ledger.dir;
        let log = File::options().create(true).append(true).open(dir.join("submitter.log"))?;
        let mut command = Command::new(env::current_exe()?);
        command.arg(role).arg(dir).current_dir(dir).env("PATH", &self.path).env(cluster::MARK, dir);
        command.stdout(log.try_clone()?).stderr(log);
        Ok(command)
    }

    fn start(&self) -> Result<()> {
        *self.process.lock().unwrap() = Some(self.command("submit")?.args(&self.plan).spawn()?);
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
        let has_hit = self.kill()?;
        sleep(pause);
        self.start().map(|()| has_hit)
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
    let ledger = Ledger::at(Path::new(&folder).join("campaign"));
    fs::create_dir(&ledger.dir)?;
    let submitter = Submitter {
        path: shim::install(&ledger)?,
        plan: [plan.seed.to_string(), plan.scale.to_string()],
        ledger: ledger.clone(),
        process: Mutex::new(None),
    };
    let (began, mut reader) = (Instant::now(), ledger.reader());
    submitter.start()?;
    let (chores, down) = (&plan.chores, Mutex::default());
    let saboteur = Saboteur { ledger: &ledger, chores, submitter: &submitter, down };
    let endured = endure(&plan, &saboteur, &mut reader, true).and_then(|has_ended| {
        // A last life reads every outcome once more, so that one which was replaced shows.
        Ok(has_ended
            && submitter.start().and_then(|()| endure(&plan, &saboteur, &mut reader, false))?)
    });
    submitter.kill()?;
    let has_ended = endured?;
    let left = leftovers(&saboteur)?;
    let mut audit = Audit::of(&plan.chores, reader.lines()?);
    audit.left = left;
    audit.hung.extend((!has_ended).then(|| "the submitter did not end".into()));
    report::print(&plan, &ledger, reader.lines()?, &audit, began.elapsed())?;
    Ok(if audit.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns once the submitter has ended, or with `false` once nothing has happened for too long.
fn endure(plan: &Plan, saboteur: &Saboteur, reader: &mut Reader, has_faults: bool) -> Result<bool> {
    let Saboteur { ledger, submitter, .. } = saboteur;
    let mut faults: VecDeque<_> = plan.faults.iter().copied().filter(|_| has_faults).collect();
    let mut random = fastrand::Rng::with_seed(plan.seed);
    let (mut stirred, mut tended, mut known) = (Instant::now(), Instant::now(), 0);
    thread::scope(|scope| {
        let mut striking: Vec<(Fault, thread::ScopedJoinHandle<Result<bool>>)> = Vec::new();
        loop {
            sleep(BETWEEN_FAULTS);
            for (fault, thread) in striking.extract_if(.., |(_, thread)| thread.is_finished()) {
                if !thread.join().expect("a fault does not panic")? {
                    faults.insert(faults.len().min(8), fault);
                }
            }
            if striking.is_empty() && submitter.has_ended()? {
                return Ok(true);
            }
            let lines = reader.lines()?;
            if lines[known..].iter().any(|line| !matches!(line, Line::Error(_))) {
                stirred = Instant::now();
            } else if stirred.elapsed() > PATIENCE {
                return Ok(false);
            }
            known = lines.len();
            let due = plan.faults.len() as f64 * share_begun(plan, lines) / FAULTY_SHARE;
            let victims = victims(ledger, lines);
            let mut budget = 0..MOST_AT_ONCE;
            while ((plan.faults.len() - faults.len()) as f64) < due
                && budget.next().is_some()
                && let Some(at) = faults.iter().position(|fault| victims.has_one_for(*fault))
                && let Some(fault) = faults.remove(at)
            {
                let (victims, seed) = (victims.clone(), random.u64(..));
                striking.push((fault, scope.spawn(move || saboteur.inflict(fault, victims, seed))));
            }
            if tended.elapsed() > BETWEEN_ROUNDS_OF_UPKEEP
                && saboteur.down.lock().unwrap().is_empty()
            {
                administer(saboteur)?;
                tended = Instant::now();
            }
        }
    })
}

/// By the CPU time that the work takes.
fn share_begun(plan: &Plan, lines: &[Line]) -> f64 {
    let begun: HashSet<usize> = lines
        .iter()
        .filter_map(|line| match line {
            Line::Resumed { unit, .. } | Line::Outcome { unit, .. } => Some(*unit),
            _ => None,
        })
        .collect();
    let weight =
        |unit: usize| (plan.chores[unit].steps * u64::from(plan.chores[unit].ranks())) as f64;
    begun.into_iter().map(weight).sum::<f64>() / (0..plan.chores.len()).map(weight).sum::<f64>()
}

fn victims(ledger: &Ledger, lines: &[Line]) -> Victims {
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
        .filter(|start| cluster::birth(start.pid) == start.birth)
        .filter(|start| cluster::is_marked(ledger, start.pid))
        .cloned()
        .collect();
    running.sort_by_key(|start| (start.unit, start.rank));
    Victims { running, unfinished: unfinished.into_values().collect() }
}

/// The jobs and processes that do not go by themselves.
fn leftovers(saboteur: &Saboteur) -> Result<Vec<String>> {
    let began = Instant::now();
    loop {
        administer(saboteur)?;
        let queue =
            attempt(&["squeue", "-h", "-o", "job %i: %T %r %o"]).context("squeue failed")?;
        let mut left = cluster::processes(saboteur.ledger)?;
        left.extend(queue.lines().map(String::from));
        if left.is_empty() || began.elapsed() > PATIENCE / 2 {
            return Ok(left);
        }
        sleep(Duration::from_millis(500));
    }
}
