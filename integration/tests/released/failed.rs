//! Jobs that have failed when today's command meets them.

use std::fs;

use serde_json::json;

use crate::case::Case;

cases!([Single, Array, Packed] on [local, slurm]: it_is_shown_and_restarted);

/// Submits a job whose item 0 fails, and has the released command see it to its end.
pub fn submit_and_fail(case: &Case) -> String {
    case.touch("broken.0");
    case.touch("gate");
    let id = case.submit("--env WORD=old");
    case.released.exits(1, &format!("wait {id} --timeout 4m"));
    fs::remove_file(case.bed.path("broken.0")).unwrap();
    id
}

fn it_is_shown_and_restarted(case: &Case) {
    let id = submit_and_fail(case);
    case.await_states(&id, ["failed", "completed"]);
    assert_eq!(case.today.status(&id)["failure"], json!({"kind": "exit", "code": 7}));
    assert_eq!(case.today.json("ls --state failed")[0]["id"], id);
    assert_eq!(case.today.run(&format!("logs {}", case.items(&id)[0])), "item 0 starts");

    case.today.run(&format!("restart --failed {id} --env WORD=new"));
    let results = case.complete(&id);
    let words: Vec<_> = results.iter().map(|result| &result["word"]).collect();
    assert_eq!(words, case.per_item(["new", "old"]));
    assert_eq!(case.starts(), case.per_item([2, 1]));
    for field in ["run", "attempts"] {
        let counts =
            case.items(&id).into_iter().map(|item| case.today.status(&item)[field].clone());
        assert_eq!(Vec::from_iter(counts), case.per_item([2, 1]), "{field}");
    }
}
