//! When a supervisor reads the folder, and what it makes of it.
//!
//! A control comes with a signal and another rank's news comes over the link, so on a file server the
//! folder is only a backstop, which rank 0 alone reads.

use std::time::{Duration, Instant};

use sendoff_backend::tree;
use sendoff_store::{
    Ending, ErrorKind, Failure, Limit, Outcome, RequeueRequest, Result, SignalRequest,
};
use signal_hook::consts::SIGTERM;

use super::{
    link::Audience,
    policy::PolicyEvent,
    state::{Supervisor, TICK},
};
use crate::wire::ToTask;

const ON_OWN_DISK: Duration = Duration::from_millis(500);
const WITHOUT_A_LINK: Duration = Duration::from_secs(1);
const BACKSTOP: Duration = Duration::from_secs(30);
/// How long a rank that leaves waits for rank 0 to confirm it.
const FAREWELL: Duration = Duration::from_millis(500);

impl Supervisor<'_> {
    pub fn is_look_due(&self) -> bool {
        let is_linked = self.link.as_ref().is_some_and(|link| link.is_whole());
        let pause = match self.setup.attempt.world_size {
            // The news of many ranks is taken in by one look.
            _ if self.looks.is_called_for => TICK / 5,
            _ if !self.job.folder.is_shared() => ON_OWN_DISK,
            2.. if !is_linked => WITHOUT_A_LINK,
            _ if self.is_leader() => BACKSTOP,
            _ => Duration::MAX,
        };
        self.looks.last.is_none_or(|last| last.elapsed() >= pause)
    }

    /// Waits a moment, and says whether the folder may have changed.
    pub fn wait_for_news(&mut self) -> bool {
        let before = self.looks.last;
        self.step(TICK);
        self.looks.last != before
    }

    pub fn tell_ranks(&mut self, audience: Audience) {
        self.link.iter_mut().for_each(|link| link.tell(audience));
    }

    pub fn leave_ranks(&mut self) {
        self.link.iter_mut().for_each(|link| link.leave());
        let began = Instant::now();
        while self.link.as_ref().is_some_and(|link| link.has_unconfirmed_news())
            && began.elapsed() < FAREWELL
        {
            self.sleep(TICK);
        }
    }

    pub fn check_folder(&mut self) -> Result<()> {
        (self.looks.last, self.looks.is_called_for) = (Some(Instant::now()), false);
        let stops = |this: &Self| {
            (this.policy.cause(), this.looks.first_exit.is_some(), this.forced.is_some())
        };
        let before = stops(self);
        let read = self.read_folder();
        if self.is_leader() && stops(self) != before {
            self.tell_ranks(Audience::All);
        }
        if self.setup.attempt.world_size > 1 {
            self.tell_all(ToTask::Look);
        }
        read
    }

    /// Does what a scheduler does with a user's signal.
    fn deliver(&mut self, signal: i32) {
        if signal == SIGTERM {
            let _ = signal_hook::low_level::raise(signal);
        }
        tree::signal_all(signal);
        if self.is_leader() {
            self.tell_ranks(Audience::All);
        }
    }

    fn read_folder(&mut self) -> Result<()> {
        let (run, attempt) = (self.setup.attempt.run, self.setup.attempt.number);
        let view = match self.look() {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            // The task may have made its folder anew since the move.
            view => Some(view?).filter(|view| view.attempts() >= attempt),
        };
        let Some(view) = view else {
            let dir = self.job.dir().display();
            let message = format!(
                "its folder {dir} was moved or removed while it ran; move it back, and restart the job"
            );
            self.forced = Some(Failure::Lost { message });
            return Ok(());
        };
        if self.is_superseded(&view) {
            let message = "the scheduler gave this attempt up, and started another".into();
            self.forced = Some(Failure::Lost { message });
            return Ok(());
        }
        if view.listing.stop_marker(run).is_some() || view.listing.has::<Outcome>(run) {
            self.handle(PolicyEvent::Cancelled);
        }
        if view.listing.has::<RequeueRequest>(attempt) {
            self.handle(PolicyEvent::RequeueRequested);
        }
        while self.looks.signal_requests < view.listing.last::<SignalRequest>() {
            self.looks.signal_requests += 1;
            let request: SignalRequest = view.unit.read(self.looks.signal_requests)?;
            if request.attempt == attempt {
                self.deliver(request.signal);
            }
        }
        self.looks.first_exit = view.first_exit(attempt)?.map(|first_exit| first_exit.ending);
        if let Some(Ending::Interrupted(cause)) = self.looks.first_exit {
            self.handle(PolicyEvent::PeerStopped(cause));
        }
        if !self.clock.is_confirmed() && view.listing.has::<Limit>(attempt) {
            self.clock.learn_from_leader(&view.unit.read(attempt)?);
            self.tell_all(ToTask::TimeLeft(self.clock.left(Instant::now())));
        }
        Ok(())
    }
}
