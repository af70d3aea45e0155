//! Why a job failed, what it is warned of, and what tells items apart.

use expect_test::expect_file;
use sendoff::Value;
use serde_json::json;

use crate::Desk;

/// A field of what `status` says of a job, once that has finished.
fn field(desk: &Desk, id: &str, name: &str) -> Value {
    desk.json(&format!("sendoff wait {id} >/dev/null; sendoff --json status {id}"))[0][name].clone()
}

fn submit(desk: &Desk, flags: &str, script: &str) -> String {
    let line = format!("sendoff --json submit {flags} -- sh -c '{script}'");
    desk.json(&line)[0]["id"].as_str().unwrap().into()
}

#[test]
fn a_failure_shows_its_reason_and_an_item_its_parameters() {
    let desk = Desk::new();
    desk.write("grid.csv", "lr,model,data\n0.1,<a>,x\n0.2,b,x\n");
    desk.write(
        "train",
        r"[ $1 = 0.1 ] || { printf '\033[31mValueError: diverged\033[0m\nbye\n\r1/3' >&2; exit 3; }",
    );
    expect_file!["snapshots/reasons.txt"].assert_eq(&desk.transcript(
        r#"
        sendoff run -J one -- sh train 0.2 2>&1 | grep -o 'sendoff: job.*'
        sendoff status one | grep -E '^(failure|warning)'
        sendoff run -J grid --each grid.csv -- sh train {lr} {model} {data} 2>&1 | tail -1
        sendoff status grid | grep -E '^(failure|warning)'
        sendoff ls
        sendoff ls grid
        sendoff wait grid_1 grid_0
        sendoff watch grid_1
        sendoff plot grid | grep -oE '"end">[^<]*'
        "#,
    ));
    assert_eq!(field(&desk, "grid", "error_line"), "ValueError: diverged");
    assert_eq!(field(&desk, "grid_0", "error_line"), Value::Null);
    assert_eq!(field(&desk, "one", "failure"), json!({"kind": "exit", "code": 3}));
}

#[test]
fn the_line_is_never_an_earlier_attempts() {
    let desk = Desk::new();
    for flags in ["", "--merge-stderr", "--array 0-2", "--array 0-2 --workers 1"] {
        for (second, expected) in [("true", Value::Null), ("echo new >&2", json!("new"))] {
            let script = format!(
                "if [ $SENDOFF_ATTEMPT = 1 ]; then echo Error: old >&2; else {second}; fi; exit 1"
            );
            let id = submit(&desk, &format!("--retries 1 {flags}"), &script);
            assert_eq!(field(&desk, &id, "error_line"), expected, "{flags}");
        }
    }
}

#[test]
fn a_later_attempt_of_an_older_build_has_no_line() {
    let desk = Desk::new();
    let id = submit(&desk, "--retries 1", "echo attempt $SENDOFF_ATTEMPT >&2; exit 1");
    assert_eq!(field(&desk, &id, "error_line"), "attempt 2");
    desk.json(&format!("sed -i /log_start/d logs/jobs/*/*/{id}/journal.2.0.jsonl"));
    assert_eq!(field(&desk, &id, "error_line"), Value::Null);
}

#[test]
fn the_line_is_that_of_the_rank_the_item_and_the_stream_that_failed() {
    let desk = Desk::new();
    let script = "echo rank $SENDOFF_RANK >&2; [ $SENDOFF_RANK = 0 ] || kill -USR1 $$";
    let ranks = submit(&desk, "--tasks-per-node 2", script);
    assert_eq!(field(&desk, &ranks, "error_line"), "rank 1");

    let packed =
        submit(&desk, "--array 0-9 --workers 1", "echo item {index} >&2; [ {index} -lt 4 ]");
    assert_eq!(field(&desk, &packed, "error_line"), "item 4");
    assert_eq!(field(&desk, &format!("{packed}_5"), "error_line"), "item 5");

    let merged = submit(&desk, "", "echo attempt $SENDOFF_ATTEMPT >&2; exit 1");
    assert_eq!(field(&desk, &merged, "error_line"), "attempt 1");
    desk.json(&format!("sendoff restart {merged} --merge-stderr"));
    assert_eq!(field(&desk, &merged, "error_line"), "attempt 2");
}

#[test]
fn a_warning_shows_for_a_job_an_item_and_its_array() {
    let desk = Desk::new();
    let warn = r#"printf "saved \033nothing\n" > "$SENDOFF_DIR/../warning""#;
    let one = submit(&desk, "", warn);
    assert_eq!(field(&desk, &one, "warning"), "saved \x1bnothing");
    let shown = desk.transcript(&format!("sendoff status {one}\nsendoff ls"));
    for row in ["\nwarning  saved \\u{1b}nothing\n", "SPAN  warning: saved \\u{1b}nothing\n"] {
        assert!(shown.contains(row), "{shown}");
    }
    for flags in ["--array 0-3", "--array 0-3 --workers 1"] {
        let id = submit(&desk, flags, &format!("[ {{index}} -lt 2 ] || {warn}"));
        assert_eq!(field(&desk, &id, "warning"), format!("{id}_2: saved \x1bnothing"));
        assert_eq!(field(&desk, &format!("{id}_1"), "warning"), Value::Null);
        assert_eq!(field(&desk, &format!("{id}_3"), "warning"), "saved \x1bnothing");
    }
}
