//! Jobs that run when today's command meets them.

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use sendoff_integration::until;

use crate::case::Case;

cases!([Single, Array, Packed] on [local, slurm]:
    it_is_requeued_updated_and_resumed,
    it_is_cancelled_and_resumed,
    it_is_queued_again_after_its_supervisor_is_killed,
);
cases!([Array, Packed] on [local, slurm]: one_item_is_cancelled_and_restarted);

fn start(case: &Case, flags: &str) -> String {
    let id = case.submit(flags);
    case.await_starts([1, 1]);
    case.await_state(&id, "running");
    id
}

/// Completes the job, and checks that each item's second start found what its first had saved.
fn complete_from_what_it_saved(case: &Case, id: &str) {
    for result in case.complete(id) {
        assert_eq!(result["saved"], result["item"]);
    }
    assert_eq!(case.starts(), case.per_item([2, 2]));
}

fn it_is_requeued_updated_and_resumed(case: &Case) {
    let id = start(case, "--resumable");
    assert_eq!(case.today.run(&format!("logs {}", case.items(&id)[0])), "item 0 starts");
    case.today.run(&format!("requeue --hold {id}"));
    case.await_state(&id, "held");
    case.today.run(&format!("update {id} --time 9"));
    case.today.run(&format!("release {id}"));
    complete_from_what_it_saved(case, &id);
}

fn it_is_cancelled_and_resumed(case: &Case) {
    let id = start(case, "--resumable");
    case.today.run(&format!("cancel {id}"));
    case.await_state(&id, "cancelled");
    assert_eq!(case.starts(), case.per_item([1, 1]));
    case.today.run(&format!("restart {id}"));
    complete_from_what_it_saved(case, &id);
}

// A killed supervisor cannot queue its job, so today's command has to.
fn it_is_queued_again_after_its_supervisor_is_killed(case: &Case) {
    let id = start(case, "--retries 1");
    let (supervisor, _) = case.parents(0)[0];
    kill(Pid::from_raw(supervisor), Signal::SIGKILL).unwrap();
    until("it has started again", || {
        case.today.status(&id);
        case.starts()[0] == 2
    });
    case.complete(&id);
}

fn one_item_is_cancelled_and_restarted(case: &Case) {
    let id = start(case, "");
    case.today.run(&format!("cancel {id}_0"));
    case.await_states(&id, ["cancelled", "running"]);
    case.touch("gate");
    case.await_states(&id, ["cancelled", "completed"]);
    case.today.run(&format!("restart {id}_0"));
    case.complete(&id);
    assert_eq!(case.starts(), [2, 1]);
}
