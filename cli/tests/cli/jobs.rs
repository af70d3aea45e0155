//! Single jobs: submitting, finding, showing and waiting.

use std::collections::BTreeMap;

use expect_test::expect_file;
use sendoff::task;
use serde_json::json;

use crate::Desk;

#[test]
fn a_job_that_completes() {
    expect_file!["snapshots/completes.txt"].assert_eq(&Desk::new().transcript(
        r#"
        sendoff ls
        sendoff submit --key k -J sum -t 2h30m --mem 1.5GB -c 1 -- sh -c 'echo hello; echo [0.30000000000000004] > $SENDOFF_RESULT'
        sendoff submit --key k -- false
        sendoff wait k sum
        sendoff result k
        sendoff result k --rank 1
        sendoff status sum
        sendoff status sum --json
        sendoff logs k
        sendoff events k
        sendoff events --json
        sendoff run --after sum -- echo '{not}' '$HOME' 'a  b'
        sendoff ls -n 1
        "#,
    ));
}

#[test]
fn a_job_that_fails() {
    expect_file!["snapshots/fails.txt"].assert_eq(&Desk::new().transcript(
        r#"
        sendoff run -J bad -- sh -c 'echo out; echo err >&2; exit $CODE$((SENDOFF_ATTEMPT + 6))'
        sendoff wait bad
        sendoff result bad
        sendoff logs bad --stream stderr
        sendoff logs bad --json
        sendoff restart bad --env CODE=1 -t 5
        sendoff logs -f bad --stream stdout
        sendoff status bad
        sendoff run -- sh -c 'kill -USR1 $$'
        sendoff run -- no-such-program
        sendoff run -t 1s -- sleep 100 2>/dev/null
        sendoff ls --state failed,cancelled
        "#,
    ));
}

#[test]
fn wrong_usage_queues_nothing() {
    let desk = Desk::new();
    expect_file!["snapshots/usage.txt"].assert_eq(&desk.transcript(
        r#"
        sendoff submit -t 2h30 -- true
        sendoff submit --mem 1G --mem-per-cpu 1G -- true
        sendoff submit --after nothing -- true
        sendoff submit --memroy 1G -- true
        sendoff submit --ntasks=2 -- true
        sendoff run -d afterok:1 -- true 2>&1 | grep tip
        sendoff submit --test-only --array 0-20000 -- true
        sendoff status nothing
        sendoff cancel ''
        SENDOFF_SSH=false sendoff --login '' ls
        sendoff ls --state done
        sendoff --executor lsf ls 2>&1 | cut -d';' -f1
        touch file; sendoff --folder file submit -- true 2>/dev/null
        PATH=${PATH%%:*} sendoff --executor slurm submit -- true
        sendoff submit --dry-run -- echo 'a b' >/dev/null
        "#,
    ));
    assert_eq!(desk.executor().jobs().count(), 0);
}

#[test]
fn a_job_is_found_by_whatever_names_it() {
    let desk = Desk::new();
    let job =
        desk.json("SENDOFF_FOLDER=there sendoff --json submit -J name --key key -- true").remove(0);
    let (id, schedulers) = (job["id"].as_str().unwrap(), job["scheduler_id"].as_str().unwrap());
    for text in [id, &id[..7], "name", "key", schedulers] {
        let line = format!("SENDOFF_FOLDER=not sendoff wait {text} --json --folder there");
        assert_eq!(desk.json(&line)[0]["id"], id);
    }
}

#[test]
fn a_rust_programs_jobs_are_read_as_json() -> sendoff::Result<()> {
    let desk = Desk::new();
    let job = desk.executor().submit(task!(|_| Ok(BTreeMap::from([("value", (1, 0.5))]))))?;
    assert_eq!(desk.json(&format!("sendoff result {}", job.id())), [json!({ "value": [1, 0.5] })]);
    let array = desk.executor().map([3, 4], task!(|_, side: u32| Ok(side * side)))?;
    let items = desk.json(&format!("sendoff result {}", array.id()));
    let pairs: Vec<_> = items.iter().map(|item| [&item["input"], &item["result"]]).collect();
    assert_eq!(json!(pairs), json!([[3, 9], [4, 16]]));
    Ok(())
}

#[test]
fn a_damaged_job_hides_no_other() {
    let desk = Desk::new();
    let lines = "sendoff run -J one -- true && sendoff run -J two -- true && ";
    let damage = "echo '{' > $(grep -rl '\"one\"' logs/jobs --include job.json) && ";
    let listed = desk.json(&format!("{lines}{damage}sendoff ls --json; [ $? = 6 ]"));
    assert_eq!(listed.iter().map(|job| &job["name"]).collect::<Vec<_>>(), ["two"]);
}

#[test]
fn a_folder_that_cannot_be_read_is_not_called_empty() {
    let said = Desk::new().transcript(
        "sendoff run -- true 2>/dev/null; echo '{' > $(find logs/jobs -name job.json)
         sendoff ls
         sendoff watch",
    );
    assert_eq!(said.matches("exit 6").count(), 2, "{said}");
    assert!(!said.contains("no job"), "{said}");
}

#[test]
fn a_burst_of_jobs_is_listed_newest_first() -> sendoff::Result<()> {
    let desk = Desk::new();
    let inline = sendoff::Executor::inline(desk.path("logs"))?;
    let submit = |_| inline.submit(task!(|_| Ok(()))).map(|job| json!(job.id()));
    let mut ids = (0..80).map(submit).collect::<sendoff::Result<Vec<_>>>()?;
    ids.reverse();
    let listed = desk.json("sendoff ls --all --json");
    assert_eq!(listed.iter().map(|job| job["id"].clone()).collect::<Vec<_>>(), ids);
    assert_eq!(desk.json("sendoff ls --json"), listed[..20]);
    Ok(())
}
