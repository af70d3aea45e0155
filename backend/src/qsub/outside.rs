//! A scheduler with a `qsub` as a back end.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    marker::PhantomData,
    path::Path,
    sync::Mutex,
    time::{Duration, Instant},
};

use nix::unistd::getuid;
use sendoff_options::BackendColumn;
use sendoff_store::{
    Fingerprint, JobDir, Result, bail,
    files::{self, Mount},
    job_dir::scheduler_log,
    lock,
};

use super::{
    end::EndRecord,
    request::{has_dependency, resources},
    scheduler::{Listing, Row, Scheduler},
    script,
};
use crate::{
    Backend, Control, End, Finding, Launch, Phase, Queued, Receipt, Report, SchedulerId, Settings,
    Status, Submitted, scope, validate_values,
};

const PACE: Duration = Duration::from_secs(5);
/// A job that is woken before its other parents have ended queues itself again.
const MAX_DEPENDENCIES: usize = 100;
const MAX_NAME_CHARACTERS: usize = 64;

struct Answer {
    listing: Result<Listing>,
    /// A job that is not among these may be newer than the listing, or have ended before it.
    asked: HashSet<String>,
    time: Instant,
}

impl Answer {
    fn tells_of(&self, job: &Queued) -> bool {
        self.asked.contains(&job.id.id)
            || self.listing.as_ref().map_or(true, |rows| rows.contains_key(&job.id.id))
    }
}

#[derive(Default)]
pub(crate) struct Qsub<S> {
    /// The last answer for each owner.
    listings: Mutex<HashMap<u32, Answer>>,
    scheduler: PhantomData<S>,
}

/// The end of a job's name, which tells it from a stranger that has its id.
fn tag(script: &Path) -> String {
    let digest = Fingerprint::of_bytes(script.as_os_str().as_encoded_bytes()).to_string();
    format!(".{}", &digest[..8])
}

/// Both schedulers take few characters in a name.
fn name(launch: &Launch) -> String {
    let own =
        launch.settings.name.as_deref().or(launch.default_name.as_deref()).unwrap_or("sendoff");
    let plain = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' };
    let start = if own.starts_with(|c: char| c.is_ascii_alphabetic()) { "" } else { "j" };
    format!(
        "{start}{}{}",
        String::from_iter(own.chars().take(MAX_NAME_CHARACTERS).map(plain)),
        tag(&launch.script)
    )
}

fn row_of<'a>(listing: &'a Listing, job: &Queued) -> Option<&'a Row> {
    listing.get(&job.id.id).filter(|row| row.name.ends_with(&tag(&job.script)))
}

fn waits(row: &Row) -> bool {
    matches!(row.status.phase, Phase::Pending | Phase::Held)
}

impl<S: Scheduler> Qsub<S> {
    /// PBS refuses an array of one, and a job of its own can be controlled in more ways.
    fn elements(launch: &Launch) -> Option<u64> {
        launch.slots.filter(|count| *count > 1)
    }

    fn arguments(launch: &Launch) -> Result<Vec<String>> {
        // The empty prefix keeps the scheduler from looking for directives.
        let own =
            ["-N", &name(launch), "-S", "/bin/bash", "-C", "", "-o", "/dev/null"].map(String::from);
        let array =
            Self::elements(launch).map(|count| S::array(count, launch.settings.max_running));
        let hold = launch.settings.is_held().then(|| "-h".to_owned());
        Ok(own
            .into_iter()
            .chain(array.into_iter().flatten())
            .chain(hold)
            .chain(S::request(&launch.settings)?)
            .collect())
    }

    fn dependency(launch: &Launch) -> Result<Vec<String>> {
        let own = launch.follows.as_ref().map(|job| job.id.as_str());
        // The job waits in place for an element that it follows.
        let whole = |job: &SchedulerId| match S::array_of(&job.id) {
            Some(array) => (own != Some(&job.id)).then_some(array),
            None => Some(job.id.clone()),
        };
        let ids = BTreeSet::from_iter(launch.after.iter().filter_map(whole));
        let ids = Vec::from_iter(ids.into_iter().rev().take(MAX_DEPENDENCIES));
        if ids.is_empty() { Ok(ids) } else { S::dependency(ids, own) }
    }

    fn receipt(launch: &Launch, id: String) -> Receipt {
        match Self::elements(launch) {
            Some(_) => Receipt::Array(S::id(id)),
            None => Receipt::Jobs(vec![S::id(id)]),
        }
    }

    /// What became of a job that the scheduler no longer has.
    fn by_the_folder(job: &Queued) -> Result<Report> {
        let log_dir = JobDir::of_script(&job.script).log_dir();
        let end = match EndRecord::read(&EndRecord::path(&log_dir, &job.id.id))? {
            // It was queued again, and only a deletion takes it from there.
            Some(EndRecord { code: Some(EndRecord::REQUEUE), .. }) => End::Cancelled,
            Some(EndRecord { code: Some(code), .. }) => End::Exited(code),
            None if S::shows_failed_starts()
                && Mount::of(&log_dir) != Mount::Unknown
                && !files::exists(&scheduler_log(&log_dir, &job.id.id))? =>
            {
                End::Cancelled
            }
            _ => return Ok(Report::Gone),
        };
        Ok(Report::Known(Status {
            phase: Phase::Ended(end),
            state: "ended".into(),
            reason: None,
            restarts: None,
        }))
    }

    /// The same jobs, with an array in the place of its elements. All of those that wait must be there.
    fn as_wholes(ids: Vec<String>, listing: &Listing) -> Result<Vec<String>> {
        let mut chosen = BTreeMap::<String, usize>::new();
        ids.into_iter()
            .for_each(|id| *chosen.entry(S::array_of(&id).unwrap_or(id)).or_default() += 1);
        for (id, _) in listing.iter().filter(|(_, row)| waits(row)) {
            if let Some(left) = S::array_of(id).and_then(|array| chosen.get_mut(&array)) {
                let Some(fewer) = left.checked_sub(1) else {
                    bail!(
                        Refused,
                        "{} can do that only to all of the array of {id}; name the whole job, or one item",
                        S::CLIENT.column.title()
                    );
                };
                *left = fewer;
            }
        }
        Ok(chosen.into_keys().collect())
    }
}

impl<S: Scheduler> Backend for Qsub<S> {
    fn require(&self, _: &Settings) -> Result<()> {
        S::CLIENT.find("qsub").map(drop)
    }

    fn column(&self) -> BackendColumn {
        S::CLIENT.column
    }

    fn accept_values(&self, settings: &Settings) -> Result<()> {
        let extra = settings.qsub_args.as_deref().unwrap_or_default();
        if has_dependency(extra) {
            bail!(
                "the option qsub_args has a dependency, and a job's name and id in the scheduler change; \
                 use the option after or after_any"
            );
        }
        let limit = S::DIALECT.time_limit();
        if settings.timeout.is_some() && resources(extra).any(|name| name == limit) {
            bail!("qsub's {limit} conflicts with the option timeout; give one or the other");
        }
        if let Some(word) = extra.iter().find(|word| S::RESERVED.contains(&word.as_str())) {
            bail!(
                "the option qsub_args has {word}, which sendoff must control; use sendoff's own option for it"
            );
        }
        S::request(settings).map(drop)
    }

    fn max_slots(&self) -> Result<u64> {
        S::max_slots()
    }

    fn render(&self, launch: &Launch) -> Result<String> {
        script::render::<S>(launch, &Self::arguments(launch)?)
    }

    fn check(&self, launch: &Launch) -> Result<String> {
        S::check(&Self::arguments(launch)?, &launch.settings)
    }

    fn submit(&self, launch: &Launch) -> Result<Submitted> {
        let dependency = Self::dependency(launch)?;
        let words = [dependency.clone(), Self::arguments(launch)?].concat();
        let stub = script::stub(launch, S::RUNS_SCRIPTS_BELOW_A_SHELL)?;
        let output = match S::RUNS_SCRIPTS_BELOW_A_SHELL {
            true => S::CLIENT.run(
                "qsub",
                &[words, ["--", "/bin/bash", "-c", &stub].map(String::from).into()].concat(),
                None,
            ),
            false => S::CLIENT.run("qsub", &words, Some(&format!("#!/bin/bash\n{stub}\n"))),
        }?;
        lock(&self.listings).clear();
        match S::id_in(&output.stdout).filter(|_| output.succeeded()) {
            // If it has run in that moment instead, the second job finds that and runs nothing.
            Some(id)
                if !dependency.is_empty()
                    && matches!(S::has_dropped(&id), Ok(true))
                    && Self::dependency(launch).is_ok_and(|now| now != dependency) =>
            {
                self.submit(launch)
            }
            Some(id) => Ok(Submitted::Accepted(Self::receipt(launch, id))),
            None if output.succeeded() => Err(output.lacks_job_id("qsub")),
            None if S::CLIENT.full.iter().any(|sign| output.words().contains(sign)) => {
                Ok(Submitted::QueueFull(output.words()))
            }
            None => {
                let queue = launch.settings.partition.as_ref();
                let queue = queue.map(|name| format!(" for the queue {name}")).unwrap_or_default();
                Err(S::CLIENT.failure(&output, &format!("take the job{queue}")))
            }
        }
    }

    fn find(&self, launch: &Launch) -> Result<Option<Receipt>> {
        Ok(S::named(&name(launch))?.into_iter().next().map(|id| Self::receipt(launch, id)))
    }

    fn query(&self, jobs: &[Queued], fresh: bool) -> Result<Vec<Report>> {
        scope::query(jobs, |(owner, _), jobs, _| {
            let mut listings = lock(&self.listings);
            let is_usable = |kept: &Answer| {
                !fresh && kept.time.elapsed() < PACE && jobs.iter().all(|job| kept.tells_of(job))
            };
            let ask = || {
                let ids = Vec::from_iter(jobs.iter().map(|job| job.id.id.as_str()));
                let listing = S::list(owner, &ids);
                Answer {
                    listing,
                    asked: ids.into_iter().map(String::from).collect(),
                    time: Instant::now(),
                }
            };
            let answer = listings.remove(&owner).filter(is_usable).unwrap_or_else(ask);
            let listing =
                listings.entry(owner).or_insert(answer).listing.as_ref().map_err(Clone::clone)?;
            files::Moment::renew();
            let report = |job: &&Queued| match row_of(listing, job) {
                Some(row) => Report::Known(row.status.clone()),
                None => Self::by_the_folder(job).unwrap_or(Report::Unseen),
            };
            Ok(jobs.iter().map(report).collect())
        })
    }

    fn may_have_been_cancelled(&self, log: &str) -> bool {
        script::ends_with_a_kill(log)
    }

    fn can_control(&self, control: &Control, is_one_element: bool) -> bool {
        S::can_control(control, is_one_element)
    }

    fn is_stuck(&self, status: &Status) -> bool {
        matches!(status.phase, Phase::Ended(End::NeverStarted | End::Requeued { .. }))
    }

    fn element_id(&self, array: &SchedulerId, slot: u64) -> Option<SchedulerId> {
        Some(S::id(S::element_id(&array.id, slot)))
    }

    fn pace(&self) -> Duration {
        PACE
    }

    fn control(&self, jobs: &[Queued], control: &Control) -> Result<()> {
        let title = S::CLIENT.column.title();
        match control {
            Control::Update(changes) => validate_values(changes)
                .and_then(|()| scope::refuse_fixed(S::CLIENT.column, changes))?,
            // PBS lets no user requeue a job, and Grid Engine would start the next run before this one has ended.
            Control::Requeue { .. } | Control::Unblock => {
                bail!(Refused, "{title} cannot do that to a job")
            }
            _ if !S::can_control(control, false) => {
                bail!(Refused, "{title} cannot do that to a job")
            }
            _ => {}
        }
        let (mut any_waits, mut any_runs) = (false, false);
        for ((owner, _), (_, own)) in scope::split(jobs) {
            let listing =
                S::list(owner, &Vec::from_iter(own.iter().map(|job| job.id.id.as_str())))?;
            let select = |is_wanted: &dyn Fn(&Row) -> bool| {
                Vec::from_iter(
                    own.iter()
                        .filter(|job| row_of(&listing, job).is_some_and(is_wanted))
                        .map(|job| job.id.id.clone()),
                )
            };
            let (waiting, running) = (
                select(&waits),
                select(&|row| matches!(row.status.phase, Phase::Active | Phase::Suspended)),
            );
            (any_waits, any_runs) =
                (any_waits || !waiting.is_empty(), any_runs || !running.is_empty());
            let ids = match control {
                // Those that wait go first, or they would start in the place of the others.
                Control::Cancel => {
                    [waiting, select(&|row| self.is_stuck(&row.status)), running].concat()
                }
                Control::Signal(_) => running,
                _ if S::can_control(control, true) => waiting,
                _ => Self::as_wholes(waiting, &listing)?,
            };
            let done = match control {
                Control::Update(changes) => {
                    changes.timeout.map_or(Ok(()), |limit| S::set_limit(&ids, limit.0))
                }
                _ => S::control(&ids, control),
            };
            lock(&self.listings).clear();
            done?;
        }
        scope::refuse_unsuited(title, jobs, control, any_waits, any_runs)
    }

    fn examine(&self, settings: &Settings) -> Result<Vec<Finding>> {
        S::list(getuid().as_raw(), &[])?;
        S::examine(settings)
    }
}
