//! Cancelling, holding, releasing, updating, requeueing and signalling.

use sendoff_backend::{Control, HELD_BY_USER};
use sendoff_store::{
    ErrorKind, FinalState, Hold, RequeueRequest, Result, Selection, SignalRequest, StopMarker, err,
    warn,
};

use crate::{State, StoredJob, UnitView, origins::Share, unit::OptionUpdate};

const HAS_ENDED: &str = "it has ended; restart it to run it again";

fn verb(control: &Control) -> &'static str {
    match control {
        Control::Cancel => "cancel",
        Control::Hold => "hold",
        Control::Release | Control::Unblock => "release",
        Control::Update(_) => "update",
        Control::Requeue { .. } => "requeue",
        Control::Signal(_) => "signal",
    }
}

/// Leaves a signal for the unit's supervisors to deliver.
fn request_signal(view: &UnitView, signal: i32) -> Result<()> {
    let mut number = view.listing.last::<SignalRequest>() + 1;
    while !view.unit.claim(number, &SignalRequest { attempt: view.attempts(), signal })? {
        number += 1;
    }
    Ok(())
}

impl Share<'_> {
    /// Each unfinished item by its origin's index, or with `may_be_whole` one `None` if they are all that it has left.
    fn to_control(&self, may_be_whole: bool) -> Result<Vec<Option<u64>>> {
        let own = Share::own(self.origin, self.origin.storage.files().own.spans().collect());
        let (open, theirs) =
            (own.select(|_, state| Ok(!matches!(state, Ok(Some(_)))))?, self.their_items());
        let chosen = Vec::from_iter(open.iter().filter(|item| theirs.contains(*item)).map(Some));
        let is_whole = may_be_whole && !open.is_empty() && chosen.len() as u64 == open.len();
        Ok(if is_whole { vec![None] } else { chosen })
    }
}

impl StoredJob {
    /// Applies a control to one item, or to those units of the job that it suits.
    ///
    /// A unit whose files are at fault is reported once the others have been controlled.
    pub fn control(&self, item: Option<u64>, control: Control) -> Result<()> {
        let is_cancel = matches!(control, Control::Cancel);
        self.control_where_it_runs(item, control)?;
        let shares = if is_cancel { self.shares_of(item)? } else { Vec::new() };
        shares.iter().try_for_each(|share| share.origin.resend_cancels())
    }

    fn control_where_it_runs(&self, item: Option<u64>, control: Control) -> Result<()> {
        if self.spec.computed.is_none() {
            return self.control_own(item, &control);
        }
        // An item is the same one in every job that reuses it, so it is controlled where it runs.
        let (mut is_any_done, mut outcome) = (false, Ok(()));
        for share in self.shares_of(item)? {
            let (id, theirs) = (self.spec.id, share.origin.spec.id);
            if matches!(control, Control::Cancel)
                && theirs != id
                && !share.has_finished().unwrap_or(true)
            {
                warn!(
                    "this also cancels the items of job {theirs} that job {id} reuses; submitting them again resumes them"
                );
            }
            for item in share.to_control(item.is_none())? {
                match share.origin.control_own(item, &control) {
                    Ok(()) => is_any_done = true,
                    Err(why) if why.kind() == ErrorKind::Refused => outcome = outcome.and(Err(why)),
                    failed => outcome = failed,
                }
            }
        }
        match outcome {
            Err(why)
                if why.kind() == ErrorKind::Refused
                    && is_any_done
                    && !matches!(control, Control::Cancel) =>
            {
                Ok(())
            }
            Ok(()) if !is_any_done && !matches!(control, Control::Cancel) => {
                Err(err!(Refused, "cannot {} job {}: {HAS_ENDED}", verb(&control), self.id(item)))
            }
            outcome => outcome,
        }
    }

    /// Gives one item up for good, or every item that has no result. What has not finished is cancelled.
    pub fn prune(&self, item: Option<u64>) -> Result<()> {
        let shares = self.shares_of(item)?;
        let mut pruned = Vec::new();
        for share in &shares {
            let own = Share::own(share.origin, share.their_items().spans().collect());
            let items =
                own.select(|_, state| Ok(!matches!(state, Ok(Some(FinalState::Completed)))))?;
            // The markers come first, so that no dependent sees a mere cancel.
            items.iter().try_for_each(|item| share.origin.paths.mark_pruned(item))?;
            pruned.push((share.origin, items));
        }
        self.control(item, Control::Cancel)?;
        pruned.iter().try_for_each(|(origin, items)| origin.tell_dependents(items))
    }

    fn control_own(&self, item: Option<u64>, control: &Control) -> Result<()> {
        let done = match control {
            Control::Cancel => self.cancel(item),
            _ => self.control_unfinished(item, control),
        };
        self.expect_change();
        done
    }

    fn units_to_control(&self, item: Option<u64>, verb: &str) -> Result<Selection> {
        match item {
            Some(item) => {
                self.storage.unit_to_control(item, verb).map(|unit| (unit..unit + 1).into())
            }
            None => self.storage.units(),
        }
    }

    fn cancel(&self, item: Option<u64>) -> Result<()> {
        let marker = StopMarker::Cancelled;
        let unsent = match item.filter(|_| self.is_array()) {
            Some(item) => match self.storage.cancel_alone(item)? {
                Some(unit) => self.stop_units([unit], marker)?,
                None => return self.wake_worker_of(item),
            },
            None => self.stop_units(self.storage.units()?.iter(), marker)?,
        };
        self.cancel_unrecorded(unsent)
    }

    /// Has the worker that runs a packed item, if one does, find that it is cancelled.
    fn wake_worker_of(&self, item: u64) -> Result<()> {
        if let Some(worker) = self.storage.unit_to_ask_about(item)? {
            self.wake([&self.read_unit(worker)?]);
        }
        Ok(())
    }

    fn control_unfinished(&self, item: Option<u64>, control: &Control) -> Result<()> {
        let (verb, needs_running) =
            (verb(control), matches!(control, Control::Requeue { .. } | Control::Signal(_)));
        let (mut suited, mut is_any_unfinished, mut unreadable) = (Vec::new(), false, Ok(()));
        let mut is_any_suspended = false;
        for seen in self.observe_each(self.units_to_control(item, verb)?.iter(), true) {
            is_any_suspended |=
                seen.as_ref().is_ok_and(|seen| seen.state().is_ok_and(|it| it == State::Suspended));
            match seen.and_then(|seen| {
                Ok((seen.view.is_finished() || seen.is_running()? == needs_running, seen.view))
            }) {
                Ok((_, view)) if view.is_finished() || view.stop_marker().is_some() => {}
                Ok((is_suited, view)) => {
                    is_any_unfinished = true;
                    suited.extend(is_suited.then_some(view));
                }
                Err(error) => unreadable = Err(error),
            }
        }
        let why_not = match control {
            _ if !is_any_unfinished => HAS_ENDED,
            // What is not running is in the queue already, and only needs the hold.
            Control::Requeue { hold: true } if suited.is_empty() => {
                return self.control_unfinished(item, &Control::Hold);
            }
            Control::Signal(_) if suited.is_empty() => "it is not running",
            Control::Hold | Control::Update(_) if suited.is_empty() => match is_any_suspended {
                true => "it has started, and is suspended; requeue it with a hold first",
                false => "it is running; requeue it with a hold first",
            },
            _ => match self.carry_out(&suited, control, item.is_some())? {
                true if is_any_suspended && matches!(control, Control::Requeue { .. }) => {
                    let id = self.id(item);
                    warn!("job {id} is suspended; it is requeued once it runs and can save");
                    return unreadable;
                }
                true => return unreadable,
                false => "it is still being submitted; try again when that is done",
            },
        };
        unreadable?;
        Err(err!(Refused, "cannot {verb} job {}: {why_not}", self.id(item)))
    }

    /// Tells the scheduler, and records the control. False if it is an update and the scheduler,
    /// which alone can say whether it takes one, has none of the units yet.
    fn carry_out(&self, views: &[UnitView], control: &Control, is_alone: bool) -> Result<bool> {
        let (mut jobs, mut unsent) = (Vec::new(), Vec::new());
        for view in views {
            if let Control::Update(options) = control {
                self.spec.check_options_are_known(options)?;
                let mut merged = self.settings(view)?;
                merged.validate_update(options)?;
                merged.overlay((**options).clone());
                sendoff_backend::validate(&merged)?;
            }
            match self.queued(view)? {
                Some(queued) => jobs.push(queued),
                None => unsent.push(view),
            }
        }
        if jobs.is_empty() && matches!(control, Control::Update(_)) {
            return Ok(false);
        }
        if let (&Control::Signal(signal), false) =
            (control, self.backend.can_control(control, false))
        {
            return views.iter().try_for_each(|view| request_signal(view, signal)).map(|()| true);
        }
        if let [view] = views
            && is_alone
            && !self.backend.can_control(control, true)
            && self.scheduler_job(view)?.is_some_and(|job| job.array.is_some())
        {
            return self.control_by_replacing(view, control).map(|()| true);
        }
        match (self.control_jobs(&jobs, control), control) {
            // Where the scheduler does not requeue, each supervisor finds a request and does it itself.
            (Err(error), &Control::Requeue { hold }) if error.kind() == ErrorKind::Refused => {
                let request =
                    |view: &UnitView| view.unit.claim(view.attempts(), &RequeueRequest { hold });
                views.iter().try_for_each(|view| request(view).map(drop))?;
                self.wake(views);
                return Ok(true);
            }
            (told, _) => told?,
        }
        for view in views {
            let was_unsent = unsent.binary_search_by_key(&view.index, |it| it.index).is_ok();
            self.record(view, control, is_alone, was_unsent)?;
        }
        // These may have been submitted meanwhile, before their records were there to be seen.
        self.tell_scheduler(unsent, control).map(|()| true)
    }

    /// Takes an item out of the scheduler's array, as a job of its own that has the control applied.
    fn control_by_replacing(&self, view: &UnitView, control: &Control) -> Result<()> {
        if let Control::Update(_) = control {
            // With no job to change, this only refuses what no update may.
            self.backend.control(&[], control)?;
        }
        let hold = match control {
            Control::Hold => Some(true),
            Control::Release => Some(false),
            _ => None,
        };
        if hold != Some(self.was_held(view)?) {
            self.record(view, control, true, false)?;
            self.replace_waiting(vec![self.read_unit(view.index)?], hold)?;
        }
        Ok(())
    }

    fn record(
        &self,
        view: &UnitView,
        control: &Control,
        is_alone: bool,
        was_unsent: bool,
    ) -> Result<()> {
        let held = matches!(control, Control::Hold);
        match control {
            Control::Hold | Control::Release if self.was_held(view)? != held => {
                let hold = view.hold_record(held, held.then(|| HELD_BY_USER.into()));
                view.record_hold(&Hold { is_alone, was_unsent, ..hold })
            }
            Control::Update(options) => {
                let (submission, options) = (view.submission_number, (**options).clone());
                let update = OptionUpdate { submission, options };
                let mut number = view.listing.last::<OptionUpdate>() + 1;
                while !view.unit.claim(number, &update)? {
                    number += 1;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
