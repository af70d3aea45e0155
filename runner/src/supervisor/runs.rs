//! Whole runs: the real admission, supervisor, watcher and folder, on a model of the scheduler.
//!
//! No process is started. The test says when a signal comes, how the task ends, and when the
//! supervisor is killed.

use std::{
    fs,
    sync::{Arc, Mutex},
    time::Instant,
};

use sendoff_backend::{AllocationState, BackendKind, RankInfo, Settings};
use sendoff_job::{JobSpec, State, StoredJob, UnitView};
use sendoff_store::{
    Attempt, Cause, Ending, ErrorKind, Failure, Folder, Process, files, job_dir::DESCRIPTION,
};
use sendoff_testing::{Rng, cases_apart, pick};

use super::{
    admission::{Admission, Candidate},
    policy::{
        PolicyEvent,
        model::{self, Inside, Model, Queue, Stage},
    },
    state::Supervisor,
};
use crate::signals::Signals;

struct Run {
    job: Arc<StoredJob>,
    model: Model,
    random: Rng,
    /// Through sendoff, and not by a bare `scancel`.
    is_cancelled: bool,
    /// Whether an attempt has written its result while the run had no outcome.
    has_result: bool,
}

fn stored_job(folder: &Folder, options: Settings, model: &Model) -> Arc<StoredJob> {
    let id = folder.reserve().unwrap();
    let spec = JobSpec {
        id,
        backend: BackendKind::Slurm,
        options,
        // The submitter has died, so a watcher sends the job.
        submitter: Process::of(u32::MAX),
        ..JobSpec::of_no_job()
    };
    files::claim_json(&folder.job_dir(id).join(DESCRIPTION), &spec).unwrap();
    let mut job = StoredJob::open(folder, id).unwrap();
    job.backend = Arc::new(model.clone());
    job.into()
}

impl Run {
    fn view(&self) -> UnitView {
        self.job.read_unit(0).unwrap()
    }

    #[track_caller]
    fn check(&self, holds: bool, what: &str) {
        assert!(holds, "{what}\n{:?}\n{:#?}", self.view().outcome(), self.model.queue());
    }

    fn tell(&self, event: impl Into<String>) {
        self.model.queue().story.push(event.into());
    }

    fn watch(&self) -> State {
        self.job.observe([0], true).unwrap()[0].state().unwrap()
    }

    fn watch_in_vain(&self) {
        let before = self.view();
        self.model.queue().is_down = true;
        self.watch();
        self.model.queue().is_down = false;
        let after = self.view();
        // A cancel's own marker needs no scheduler.
        let is_same = after.is_finished() == before.is_finished() || before.stop_marker().is_some();
        self.check(
            is_same && after.submission_number == before.submission_number,
            "silence changed the job",
        );
    }

    fn cancel(&mut self) {
        self.tell("job.cancel()");
        let cancelled = self.job.control(None, sendoff_backend::Control::Cancel);
        assert!(cancelled.err().is_none_or(|error| error.kind() == ErrorKind::Unreachable));
        self.is_cancelled = true;
    }

    /// The scheduler starts its job `id`, which runs until its supervisor exits or is killed.
    fn start(&mut self, id: usize) {
        let mut queue = self.model.queue();
        queue.story.push(format!("job {id} starts"));
        queue.entries[id].stage = Stage::Started(AllocationState::Running);
        let ([batch, script], restarts) =
            (queue.entries[id].role.clone(), queue.entries[id].restarts);
        drop(queue);
        let rank_info = RankInfo { restarts, ..RankInfo::alone(model::name(id), "n1".into()) };
        let signals = Signals::install().unwrap();
        let candidate = Candidate {
            job: &self.job,
            index: 0,
            batch: &batch,
            script: &script,
            rank_info: &rank_info,
            link: None,
        };
        let code = match candidate.admit(&signals).unwrap() {
            Admission::Leave(code) => code,
            Admission::Run(admitted) => {
                self.check(!self.has_result, "a task ran again after its result");
                let is_cancelled = self.is_cancelled || self.model.queue().cancelled.is_some();
                self.check(!is_cancelled, "a cancelled job ran again");
                let requeues = std::mem::take(&mut self.model.queue().requeues);
                self.check(requeues <= 1, "an attempt had two successors");
                self.supervise(id, admitted.1, rank_info, signals)
            }
        };
        self.model.queue().reap(id, code);
    }

    fn supervise(
        &mut self,
        id: usize,
        attempt: Attempt,
        rank_info: RankInfo,
        signals: Signals,
    ) -> i32 {
        let (job, result) = (self.job.clone(), self.view().unit.result(attempt.number, 0));
        let allocation = Box::new(Inside(self.model.clone(), rank_info));
        let mut supervisor =
            Supervisor::new(&job, (self.view(), attempt), allocation, (signals, Instant::now()))
                .unwrap();
        let is_stormy = self.model.queue().is_stormy;
        for _ in 0..if is_stormy { self.random.usize(..6) } else { 0 } {
            match self.random.u8(..16) {
                0..3 => self.model.queue().stir(id),
                3..8 => {
                    self.tell("a signal");
                    let state = supervisor.ask();
                    supervisor.handle(PolicyEvent::Signal(state));
                }
                8 => supervisor.handle(PolicyEvent::Late),
                9 => supervisor.handle(PolicyEvent::TimeUp),
                10 | 11 => supervisor.check_folder().unwrap(),
                12 | 13 => drop(self.watch()),
                14 => self.watch_in_vain(),
                _ => self.cancel(),
            }
        }

        let crash = Ending::Failed(Failure::Signal { signal: 15 });
        let saved = Ending::Interrupted(Cause::Yielded);
        let own = match is_stormy {
            true => pick(
                &mut self.random,
                &[Ending::Completed, crash.clone(), crash, saved.clone(), saved],
            ),
            false => Ending::Completed,
        };
        self.tell(format!("the task ends: {own:?}"));
        if own == Ending::Completed {
            self.has_result |= !self.view().is_finished();
            fs::write(result, "").unwrap();
        }
        if is_stormy && self.random.u8(..5) == 0 {
            self.tell("the supervisor is killed");
            return 137;
        }
        supervisor.conclude(own, false).unwrap_or(1)
    }

    /// Starts one of the jobs that wait, if there is one.
    fn start_any(&mut self) {
        let stages: Vec<Stage> =
            self.model.queue().entries.iter().map(|entry| entry.stage).collect();
        let waiting: Vec<usize> =
            (0..stages.len()).filter(|&id| stages[id] == Stage::Pending).collect();
        if !waiting.is_empty() {
            let id = pick(&mut self.random, &waiting);
            self.start(id);
        }
    }
}

#[test]
fn no_result_is_lost_no_cancel_undone_and_every_run_ends() {
    cases_apart(200, |random| {
        // In memory a commit is quick, and no watcher waits for files that show late.
        let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let model = Model(Arc::new(Mutex::new(Queue {
            random: random.fork(),
            entries: Vec::new(),
            refuses_requeue: random.u8(..3) == 0,
            is_stormy: true,
            is_down: false,
            cancelled: None,
            requeues: 0,
            story: Vec::new(),
        })));
        let options = Settings {
            resumable: Some(random.bool()),
            retries: Some(random.u32(..2)),
            ..Settings::default()
        };
        let job = stored_job(&Folder::new(dir.path()).unwrap(), options, &model);
        let mut run =
            Run { job, model, random: random.fork(), is_cancelled: false, has_result: false };

        let (mut first_outcome, storm) = (None, random.usize(2..12));
        for round in 0..storm + 4 {
            run.model.queue().is_stormy = round < storm;
            match random.u8(..30) {
                0 if round < storm => run.cancel(),
                1..6 if round < storm => run.watch_in_vain(),
                6..12 if round < storm => {}
                _ => drop(run.watch()),
            }
            run.start_any();
            let outcome = run.view().outcome().unwrap().map(|outcome| outcome.failure);
            run.check(first_outcome.is_none() || outcome == first_outcome, "an outcome changed");
            first_outcome = outcome;
        }

        let (state, cancelled) = (run.watch(), run.model.queue().cancelled);
        run.check(state.is_finished(), "the run does not end");
        run.check((state == State::Completed) == run.has_result, "a result was lost or made up");
        let is_cancelled = run.is_cancelled || cancelled.is_some();
        run.check(state != State::Cancelled || is_cancelled, "nobody cancelled it");
        let requeues = run.model.queue().requeues;
        run.check(requeues <= 1, "the last attempt had two successors");
        let is_left = run.model.queue().entries.iter().any(|entry| entry.stage == Stage::Pending);
        run.check(!is_left, "a job is left in the queue");
    });
}
