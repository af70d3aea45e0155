//! `sendoff events`.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant, SystemTime},
};

use sendoff::{__private::Pace, Event, EventKind, Executor, Handle, JobId};

use crate::{
    Exit, Result, Session,
    listing::{PAGE, visit_all},
    output,
    rounds::Rounds,
    show,
};

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// Finished jobs are read again, to find restarts, after this many times as long as that last took.
const PAUSE_PER_COST: u32 = 20;

#[derive(clap::Args)]
pub struct EventsArgs {
    /// An id or its start, a name, a key or a scheduler's id [default: every job in the folder]
    id: Option<String>,
    /// Go on until the job has finished, or for the folder until interrupted
    #[arg(short, long)]
    follow: bool,
}

/// Events are told apart by this and by how often it has occurred, since their times can be revised.
type EventKey = (JobId, Option<u64>, u32, u32, EventKind);

#[derive(Default)]
struct EventPrinter {
    printed: HashMap<EventKey, usize>,
    /// Each has a time to sort by, which keeps a job's events in order even if clocks differ.
    unprinted: Vec<(SystemTime, Event)>,
}

impl EventPrinter {
    fn read(&mut self, job: &Handle) -> sendoff::Result<()> {
        let (mut seen, mut latest) = (HashMap::new(), SystemTime::UNIX_EPOCH);
        for event in job.events()? {
            let kind = (event.job, event.worker, event.run, event.attempt, event.event);
            let occurrence = *seen.entry(kind).and_modify(|count| *count += 1).or_insert(1);
            let printed = self.printed.entry(kind).or_default();
            latest = latest.max(event.time);
            if occurrence > *printed {
                *printed = occurrence;
                self.unprinted.push((latest, event));
            }
        }
        Ok(())
    }

    fn flush(&mut self, json: bool) -> Result<()> {
        self.unprinted.sort_by_key(|(time, _)| *time);
        self.unprinted.drain(..).try_for_each(|(_, event)| match json {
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
        output::joined_lines(event.reason.as_deref().unwrap_or_default()),
    )
}

impl EventsArgs {
    pub fn run(self, session: &Session) -> Result {
        match &self.id {
            Some(id) => self.of_job(session, session.find(id)?),
            None => self.of_folder(session, &session.executor()?),
        }
    }

    fn of_job(&self, session: &Session, job: Handle) -> Result {
        let (mut printer, mut rounds) = (EventPrinter::default(), Rounds::new(&job, self.follow));
        let asked = session.refresh(std::slice::from_ref(&job))?;
        loop {
            let is_over = rounds.next_is_last(|cost| SHORTEST_PAUSE.max(cost * 4))?;
            rounds.pace.round(|| printer.read(&job))?;
            printer.flush(session.json)?;
            if is_over {
                return Ok(if self.follow { Exit::SUCCESS } else { asked });
            }
        }
    }

    fn of_folder(&self, session: &Session, executor: &Executor) -> Result {
        let (mut folder, began) = (FolderEvents::default(), Instant::now());
        let read = |job: &Handle| folder.read(job.clone(), self.follow);
        let exit = visit_all(session, executor.jobs(), PAGE, read, |_, ()| Ok(true))?;
        let mut next_full_read = Instant::now() + began.elapsed() * PAUSE_PER_COST;
        folder.printer.flush(session.json)?;
        if !self.follow {
            return Ok(exit);
        }
        let mut pace = Pace::new();
        loop {
            output::check_reader()?;
            std::thread::sleep(SHORTEST_PAUSE.max(pace.pause()));
            // A damaged job has been reported above, and is passed over from now on.
            let (began, jobs) = (Instant::now(), executor.jobs());
            if began >= next_full_read {
                jobs.flatten().for_each(|job| drop(folder.read(job, true)));
                next_full_read = Instant::now() + pace.due().max(began.elapsed() * PAUSE_PER_COST);
            } else {
                let new =
                    jobs.map_while(Result::ok).take_while(|job| !folder.known.contains(&job.id()));
                let open: Vec<_> = new.chain(folder.unfinished.values().cloned()).collect();
                open.into_iter().for_each(|job| drop(folder.read(job, true)));
            }
            folder.printer.flush(session.json)?;
        }
    }
}

#[derive(Default)]
struct FolderEvents {
    printer: EventPrinter,
    known: HashSet<JobId>,
    /// While they are held here, the SDK asks their schedulers about them.
    unfinished: HashMap<JobId, Handle>,
}

impl FolderEvents {
    fn read(&mut self, job: Handle, follow: bool) -> sendoff::Result<()> {
        self.known.insert(job.id());
        let job = self.unfinished.remove(&job.id()).unwrap_or(job);
        if follow && job.wait_timeout(Duration::ZERO)?.is_none() {
            self.unfinished.insert(job.id(), job.clone());
        }
        self.printer.read(&job)
    }
}
