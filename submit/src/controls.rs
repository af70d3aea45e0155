//! The methods that jobs and arrays share.

/// Expands to methods of a type whose `target` gives its `JobRef` and, for one item, that item's index.
macro_rules! controls {
    ($what:literal) => {
        #[doc = concat!("The id of this ", $what, ".")]
        pub fn id(&self) -> JobId {
            let (job, item) = self.target();
            job.id(item)
        }

        /// The state now. A change that only the scheduler knows of may take a few seconds to show.
        ///
        /// An array has finished when all of its items have: `Failed` if any failed, or else
        /// `Cancelled` if any was cancelled. A pruned item counts as neither.
        pub fn state(&self) -> Result<State> {
            let (job, item) = self.target();
            job.state(item)
        }

        /// What the folder and the scheduler know: state and reason, nodes, attempts, times and usage.
        pub fn info(&self) -> Result<Info> {
            let (job, item) = self.target();
            job.info(item)
        }

        /// The history so far, in order. It stays when the scheduler has forgotten the job.
        pub fn events(&self) -> Result<Vec<Event>> {
            let (job, item) = self.target();
            job.events(item)
        }

        #[doc = concat!("Waits until this ", $what, " has finished, in any way, and returns its state.")]
        pub fn wait(&self) -> Result<State> {
            loop {
                if let Some(state) = self.wait_timeout(std::time::Duration::MAX)? {
                    return Ok(state);
                }
            }
        }

        /// Like [`wait`](Self::wait), but returns `None` once `timeout` has passed.
        ///
        /// However short that is, a login node gets up to a second for its first answer.
        pub fn wait_timeout(&self, timeout: std::time::Duration) -> Result<Option<State>> {
            let (job, item) = self.target();
            $crate::wait::for_state(job, item, timeout)
        }

        /// Cancels what has not finished. It is never requeued after that; a resumable task saves first.
        ///
        /// It returns at once, and [`wait`](Self::wait) returns when the processes are gone.
        pub fn cancel(&self) -> Result<()> {
            self.control(sendoff_backend::Control::Cancel)
        }

        /// Keeps what is waiting from starting, until it is released.
        pub fn hold(&self) -> Result<()> {
            self.control(sendoff_backend::Control::Hold)
        }

        /// Lets what is held start.
        pub fn release(&self) -> Result<()> {
            self.control(sendoff_backend::Control::Release)
        }

        /// Interrupts what is running and queues it again. A resumable task saves and resumes, and
        /// any other starts over, so this rehearses a preemption.
        pub fn requeue(&self) -> Result<()> {
            self.control(sendoff_backend::Control::Requeue { hold: false })
        }

        /// Like [`requeue`](Self::requeue), but it is then held.
        pub fn requeue_held(&self) -> Result<()> {
            self.control(sendoff_backend::Control::Requeue { hold: true })
        }

        /// Changes the options that `options` sets in what is waiting. If that is refused, none changes.
        pub fn update(&self, options: sendoff_backend::Options) -> Result<()> {
            self.control(sendoff_backend::Control::Update(Box::new(options.into())))
        }

        /// Sends a signal to every process of what is running.
        pub fn signal(&self, signal: sendoff_backend::Signal) -> Result<()> {
            self.control(sendoff_backend::Control::Signal(signal.number()))
        }

        /// Opens a new run of what has finished, under the same id and with the same code.
        ///
        /// It goes on from its checkpoint, unless it had completed. It fails if anything has not finished.
        pub fn restart(&self) -> Result<()> {
            self.restart_with(sendoff_backend::Options::new())
        }

        /// Like [`restart`](Self::restart), with `options` on top of those that it had.
        pub fn restart_with(&self, options: sendoff_backend::Options) -> Result<()> {
            let (job, item) = self.target();
            job.restart(job.items_to_restart(item)?, options.into())
        }

        /// Restarts the jobs and items that have failed only for want of this one, and those behind them.
        ///
        /// Call it after a restart. It leaves out what still lacks a parent, and returns how many it took.
        pub fn restart_dependents(&self) -> Result<usize> {
            self.target().0.restart_dependents()
        }

        /// Gives up for good what has no result. What has not finished is cancelled first.
        ///
        /// It then fails nothing that depends on it. `restart_failed` and a cache leave it as it is,
        /// and only a restart of that one job or item runs it again.
        pub fn prune(&self) -> Result<()> {
            let (job, item) = self.target();
            job.prune(item)
        }

        fn control(&self, control: sendoff_backend::Control) -> Result<()> {
            let (job, item) = self.target();
            job.control(item, control)
        }
    };
}

pub(crate) use controls;
