//! Jobs that have not started when today's command meets them.

use sendoff_integration::{
    many::{await_notes, notes},
    submitter::output,
    until,
};
use serde_json::json;

use crate::case::{Build, Case};

cases!([Single, Array, Packed] on [local, slurm]:
    it_is_released_held_and_updated,
    it_is_cancelled_and_restarted,
    its_key_is_found_and_a_new_job_runs_after_it,
);
cases!([Single] on [local]: both_builds_share_the_local_queue, gc_keeps_it_and_its_build);

fn it_is_released_held_and_updated(case: &Case) {
    let id = case.submit("--name old --hold --begin now+1hour --time 5");
    case.await_state(&id, "held");
    let listed = case.today.json("ls").remove(0);
    assert_eq!([&listed["id"], &listed["name"], &listed["state"]], [&id, "old", "held"]);

    case.today.run("release old");
    case.await_state(&id, "pending");
    case.today.run("hold old");
    case.await_state(&id, "held");
    case.today.run("update old --begin now --time 7 --comment later");
    case.await_state(&id, "held");
    assert_eq!(case.starts(), case.per_item([0, 0]));

    case.today.run("release old");
    case.complete(&id);
    assert_eq!(case.starts(), case.per_item([1, 1]));
    assert_eq!(case.released.status(&case.items(&id)[0])["options"]["comment"], "later");
}

fn it_is_cancelled_and_restarted(case: &Case) {
    let id = case.submit("--begin now+1hour");
    case.await_state(&id, "pending");
    case.today.run(&format!("cancel {id}"));
    case.await_state(&id, "cancelled");
    assert_eq!(case.starts(), case.per_item([0, 0]));

    case.today.run(&format!("restart {id} --begin now"));
    case.complete(&id);
    assert_eq!(case.starts(), case.per_item([1, 1]));
}

fn its_key_is_found_and_a_new_job_runs_after_it(case: &Case) {
    let id = case.submit("--key once --hold");
    assert_eq!(case.today.run(&case.submission("--key once --hold")), id);
    let placement = case.placement();
    let child = case.today.run(&format!("submit {placement} --after once -- test -e gate"));

    case.today.run("release once");
    case.await_starts([1, 1]);
    assert_eq!(case.today.status(&child)["state"], "pending");
    case.complete(&id);
    case.today.run(&format!("wait {child} --timeout 4m"));
}

// On this back end the job that ends starts the next, so each build has to start the other's job.
fn both_builds_share_the_local_queue(case: &Case) {
    let submit =
        |build: &Build, line: &str| output(build.command(line).env("SENDOFF_LOCAL_CPUS", "1"));
    let first = submit(&case.released, &case.submission(""));
    case.await_starts([1, 1]);
    let second = submit(&case.today, "submit -- sh -c 'echo today >>order'");
    let third = submit(&case.released, "submit -- sh -c 'echo released >>order'");
    case.await_state(&second, "pending");
    case.await_state(&third, "pending");

    case.touch("gate");
    await_notes(case.bed.path("order"), 2);
    assert_eq!(notes(case.bed.path("order")), ["today", "released"]);
    case.complete(&first);
}

fn gc_keeps_it_and_its_build(case: &Case) {
    let id = case.submit("--hold");
    let finished = case.released.run("submit -- true");
    case.await_state(&finished, "completed");
    until("gc has removed the finished job", || {
        case.today.json("gc --older-than 0s")[0]["jobs"] == json!([finished])
    });
    case.today.run(&format!("release {id}"));
    case.complete(&id);
}
