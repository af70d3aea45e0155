//! `sendoff watch`.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use sendoff::__private::Pace;
use sendoff::{Handle, Info, JobId, State};

use super::ls;
use crate::{
    CliError, Exit, Result, Session, bars,
    listing::{PAGE, visit_all},
    output,
    parameters::ItemLabels,
    show,
    timeout::Timeout,
    waiting::{self, JobErrors, WaitWithBars},
};

const PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct WatchArgs {
    /// An id or its start, a name, a key or a scheduler's id [default: every unfinished job]
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    #[command(flatten)]
    timeout: Timeout,
}

/// Prints a line for a job whenever that would differ from its last.
struct ChangePrinter {
    json: bool,
    labels: ItemLabels,
    /// Each job's label, which is read only once, and its last line.
    last: HashMap<JobId, (Option<String>, String)>,
}

impl ChangePrinter {
    fn print(&mut self, info: &Info) -> Result<()> {
        let (label, last) =
            self.last.entry(info.id).or_insert_with(|| (self.labels.get(info.id), String::new()));
        let [id, title, state, .., note] = ls::row(info, label.clone());
        let line = format!("{id}  {title}  {state}  {note}");
        match std::mem::replace(last, line.clone()) {
            last if last == line => Ok(()),
            _ if self.json => output::json(info),
            _ => output::line(line.trim_end()),
        }
    }
}

impl WatchArgs {
    pub fn run(self, session: &Session) -> Result {
        let (deadline, executor) = (self.timeout.start(session)?, session.executor()?);
        let (mut jobs, mut known) = (session.find_all(&self.ids)?, HashSet::new());
        let is_of_folder = self.ids.is_empty();
        if is_of_folder {
            let listed = visit_all(session, executor.jobs(), PAGE, Handle::info, |job, info| {
                known.insert(info.id);
                jobs.extend((!info.state.is_finished()).then(|| job.clone()));
                Ok(true)
            })?;
            // What could not be read may well be running.
            if jobs.is_empty() && listed != Exit::SUCCESS {
                return Ok(listed);
            }
            jobs.reverse();
        }
        if jobs.is_empty() {
            log::info!("no job in {} is waiting or running", executor.folder().display());
        }
        waiting::on_interrupt("stopped watching; the jobs go on".into())?;
        let mut waiting = WaitWithBars::new(&jobs)?;
        let has_bars =
            !output::BARS.is_hidden() && console::Term::stdout().is_term() && !session.json;
        let labels = ItemLabels::new(executor.clone());
        let (mut changes, mut exit) =
            (ChangePrinter { json: session.json, labels, last: HashMap::new() }, Exit::SUCCESS);
        let (mut pause, mut pace, mut errors) = (Duration::ZERO, Pace::new(), JobErrors::default());
        loop {
            let next_round = Instant::now() + pause.min(deadline.left());
            while let Some((job, state)) =
                waiting.next(next_round.saturating_duration_since(Instant::now()))
            {
                let Some(state) = errors.check(state) else { continue };
                exit = exit.max(Exit::of_state(state));
                errors.check(job.info()).map_or(Ok(()), |info| changes.print(&info))?;
            }
            let began = Instant::now();
            if is_of_folder {
                let new: Vec<Handle> =
                    executor.jobs().flatten().take_while(|job| known.insert(job.id())).collect();
                new.iter().rev().for_each(|job| waiting.add(job));
            }
            let unfinished = waiting.unfinished().len();
            if !has_bars {
                // With --json, a line of an item could be mistaken for one of a job that is watched.
                let reporting = |job: &Handle, info: &Info| match job {
                    Handle::Array(array) if info.state == State::Running && !session.json => {
                        bars::running_items(array)
                            .into_iter()
                            .filter(|item| item.metrics.is_some())
                            .collect()
                    }
                    _ => Vec::new(),
                };
                let infos =
                    waiting.unfinished().filter_map(|job| Some((job, errors.check(job.info())?)));
                let mut infos = infos.flat_map(|(job, info)| {
                    let items = reporting(job, &info);
                    [info].into_iter().chain(items)
                });
                pace.round(|| infos.try_for_each(|info| changes.print(&info)))?;
            }
            if unfinished == 0 {
                return Ok(exit.max(errors.exit));
            }
            if deadline.left().is_zero() {
                let left = show::counted(unfinished, "job");
                let message = format!("the timeout has passed, with {left} unfinished");
                return Err(CliError::new(Exit::TIMEOUT.max(errors.exit), message));
            }
            output::check_reader()?;
            pause = PAUSE.max(began.elapsed() * 4).max(pace.pause());
        }
    }
}
