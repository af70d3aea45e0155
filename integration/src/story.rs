//! Reading a job's history as one line, and jobs that wait for the test.

use sendoff::{Command, Event, EventKind, Job, State};

use crate::until;

/// The events' names. Those that can leave more than one state have it too, as in `finish:failed`.
pub fn story(events: &[Event]) -> String {
    let word = |event: &Event| match (event.event, event.state) {
        (EventKind::Finish, state)
        | (EventKind::Queue | EventKind::Requeue, state @ State::Held) => {
            format!("{}:{state}", event.event)
        }
        (kind, _) => kind.to_string(),
    };
    events.iter().map(word).collect::<Vec<_>>().join(" ")
}

/// A command that runs `script` in bash.
pub fn bash(script: &str) -> Command {
    Command::new("bash").args(["-c", script])
}

/// A command whose first attempt makes the file `working` and never ends. Later ones succeed.
pub fn stuck_once() -> Command {
    bash("[ $SENDOFF_ATTEMPT -gt 1 ] || { touch working; exec sleep 1000; }")
}

/// Waits until the job is in `state`.
#[track_caller]
pub fn reach<R>(job: &Job<R>, state: State) {
    until(&format!("job {} is {state}", job.id()), || {
        let now = job.state().unwrap();
        assert!(now == state || !now.is_finished(), "{:?}", job.events());
        now == state
    });
}
