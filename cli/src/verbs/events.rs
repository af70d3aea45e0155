//! `sendoff events`.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant, SystemTime},
};

use sendoff::{Event, EventKind, Executor, Handle, JobId};

use crate::{
    exit::{Error, Exit, Result},
    output,
    session::Session,
    show,
};

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// Finished jobs are read again, for restarts, for at most this share of the time.
const PAUSES_PER_SWEEP: u32 = 20;
/// So many jobs are open at once.
const PAGE: usize = 10_000;

#[derive(clap::Args)]
pub struct Events {
    /// An id or its start, a name, a key or a scheduler's id [default: every job in the folder]
    id: Option<String>,
    /// Go on until the job has finished, or for the folder until interrupted
    #[arg(short, long)]
    follow: bool,
}

/// Events are told apart by this and by how often it has occurred, since their times can be revised.
type Kind = (JobId, Option<u64>, u32, u32, EventKind);

#[derive(Default)]
struct Printer {
    printed: HashMap<Kind, usize>,
    /// Each with a time that keeps its job's order, whatever the clocks said.
    news: Vec<(SystemTime, Event)>,
}

impl Printer {
    fn read(&mut self, job: &Handle) -> sendoff::Result<()> {
        let (mut seen, mut latest) = (HashMap::new(), SystemTime::UNIX_EPOCH);
        for event in job.events()? {
            let kind = (event.job, event.worker, event.run, event.attempt, event.event);
            let occurrence = *seen.entry(kind).and_modify(|count| *count += 1).or_insert(1);
            let printed = self.printed.entry(kind).or_default();
            latest = latest.max(event.time);
            if occurrence > *printed {
                *printed = occurrence;
                self.news.push((latest, event));
            }
        }
        Ok(())
    }

    fn flush(&mut self, json: bool) -> Result<()> {
        self.news.sort_by_key(|(time, _)| *time);
        self.news.drain(..).try_for_each(|(_, event)| match json {
            true => output::json(&event),
            false => output::line(line(&event).trim_end()),
        })
    }
}

fn line(event: &Event) -> String {
    let worker = event.worker.map(|worker| format!(" worker {worker}")).unwrap_or_default();
    format!(
        "{}  {:<19}  {:<10}  attempt {}  {}  {}",
        show::time(event.time),
        format!("{}{worker}", event.job),
        event.event,
        event.attempt,
        console::pad_str(&show::state(event.state), 9, console::Alignment::Left, None),
        output::one_line(event.reason.as_deref().unwrap_or_default()),
    )
}

impl Events {
    pub fn run(self, session: &Session) -> Result {
        match &self.id {
            Some(id) => self.of_job(session, session.find(id)?),
            None => self.of_folder(session, &session.executor()?),
        }
    }

    fn of_job(&self, session: &Session, job: Handle) -> Result {
        let (mut printer, mut pause) = (Printer::default(), Duration::ZERO);
        let asked = session.refresh(std::slice::from_ref(&job))?;
        loop {
            let (is_over, began) =
                (!self.follow || job.wait_timeout(pause)?.is_some(), Instant::now());
            printer.read(&job)?;
            pause = SHORTEST_PAUSE.max(began.elapsed() * 4);
            printer.flush(session.json)?;
            if is_over {
                return Ok(if self.follow { Exit::SUCCESS } else { asked });
            }
            output::check_reader()?;
        }
    }

    fn of_folder(&self, session: &Session, executor: &Executor) -> Result {
        let (mut folder, mut next_sweep) = (Folder::default(), Instant::now());
        let mut exit = Exit::SUCCESS;
        for round in 0_u64.. {
            let began = Instant::now();
            let is_sweep = began >= next_sweep;
            let known = folder.known.clone();
            let is_new = |job: &sendoff::Result<Handle>| {
                job.as_ref().is_ok_and(|job| !known.contains(&job.id()))
            };
            let mut jobs = executor.jobs().take_while(|job| is_sweep || is_new(job)).peekable();
            while jobs.peek().is_some() {
                // A damaged job is reported once, and does not hide the others.
                let mut report = |error| {
                    exit = exit.max(if round == 0 { Error::from(error).report() } else { exit })
                };
                let page: Vec<_> = jobs
                    .by_ref()
                    .take(PAGE)
                    .filter_map(|job| job.map_err(&mut report).ok())
                    .collect();
                let asked = if round == 0 { session.refresh(&page)? } else { Exit::SUCCESS };
                page.into_iter()
                    .filter_map(|job| folder.read(job, self.follow).err())
                    .for_each(report);
                exit = exit.max(asked);
            }
            if is_sweep {
                next_sweep = Instant::now() + began.elapsed() * PAUSES_PER_SWEEP;
            } else {
                for job in folder.unfinished.values().cloned().collect::<Vec<_>>() {
                    let _ = folder.read(job, true);
                }
            }
            folder.printer.flush(session.json)?;
            if !self.follow {
                break;
            }
            output::check_reader()?;
            std::thread::sleep(SHORTEST_PAUSE);
        }
        Ok(exit)
    }
}

#[derive(Default)]
struct Folder {
    printer: Printer,
    known: HashSet<JobId>,
    /// While they are held here, the SDK asks their schedulers about them.
    unfinished: HashMap<JobId, Handle>,
}

impl Folder {
    fn read(&mut self, job: Handle, follow: bool) -> sendoff::Result<()> {
        self.known.insert(job.id());
        let job = self.unfinished.remove(&job.id()).unwrap_or(job);
        if follow && job.wait_timeout(Duration::ZERO)?.is_none() {
            self.unfinished.insert(job.id(), job.clone());
        }
        self.printer.read(&job)
    }
}
