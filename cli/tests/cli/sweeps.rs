//! `--array` and `--each`.

use expect_test::expect_file;
use serde_json::json;

use crate::Desk;

#[test]
fn an_array_with_a_failed_item_is_restarted() {
    let desk = Desk::new();
    desk.write("item", "echo $1 $SENDOFF_INDEX; [ $1 != 7 -o -e mended ] && echo {\\\"twice\\\": $(($1 * 2))} > $SENDOFF_RESULT");
    expect_file!["snapshots/array.txt"].assert_eq(&desk.transcript(
        r#"
        sendoff submit -J a --array 5-9:2%2 -- sh item {index}
        sendoff wait a
        sendoff result a
        sendoff result a --flat
        sendoff ls a --state failed
        sendoff logs a
        sendoff logs a --item 2
        sendoff status a | grep -E '^(state|failure|items)'
        touch mended; sendoff restart --failed a
        sendoff result a_1
        sendoff ls a
        "#,
    ));
}

#[test]
fn a_spreadsheets_values_reach_the_command_as_typed() {
    let desk = Desk::new();
    desk.write(
        "saved.csv",
        "\u{feff}lr;café\r\n0,010;\"a; b, \"\"c\"\"\"\r\n;\r\n007;$(crème) {lr}\r\n",
    );
    let line = "sendoff run --json --each - --workers 1 --slots 2 -J s -- printf '%s|%s' {lr} x{café} < saved.csv";
    let mut lines: Vec<_> =
        desk.json(line).iter().filter_map(|line| line.get("line").cloned()).collect();
    lines.sort_by_key(ToString::to_string);
    assert_eq!(lines, ["0,010|xa; b, \"c\"", "007|x$(crème) {lr}"]);
    assert_eq!(
        desk.json("sendoff result s")[1]["input"],
        json!({ "lr": "007", "café": "$(crème) {lr}" })
    );
}

#[test]
fn a_faulty_sweep_queues_nothing() {
    let desk = Desk::new();
    desk.write("good.csv", "\nlr,seed\n0.1,1\n0.2,2\n");
    desk.write("ragged.csv", "lr,seed\n0.1,1\n\n0.2\n");
    desk.write("gap.jsonl", "{\"lr\": 1}\n{\"seed\": 2}\n");
    expect_file!["snapshots/faulty-sweeps.txt"].assert_eq(&desk.transcript(
        r#"
        sendoff submit --each ragged.csv -- echo {lr}
        sendoff submit --each good.csv -- echo {rate}
        sendoff submit --each good.csv -- echo {}
        sendoff submit --each gap.jsonl -- echo {lr}
        sendoff submit --each missing.csv -- echo {lr}
        sendoff submit --each - -- echo {lr}
        sendoff submit --array 0-3 -- echo {lr}
        sendoff submit --array 0-99999999999 -- true
        sendoff submit --array 0-10000 -- true
        sendoff submit --each good.csv --dry-run -- echo {index}:{lr} {{seed}} >/dev/null
        "#,
    ));
    assert_eq!(desk.executor().jobs().count(), 0);
}
