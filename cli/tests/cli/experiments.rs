//! A sweep that grows: caches, stages, metrics, pruning and debugging.

use expect_test::expect_file;
use serde_json::json;

use crate::Desk;

const FIT: &str = r#"
echo $1 >>ran
[ $1 != 3 -o -e mended ] || { echo 'ValueError: a bug' >&2; exit 1; }
for step in 1 2; do echo "{\"step\": $step, \"loss\": 0.$1$step}" >>$SENDOFF_METRICS; done
[ $1 = 4 ] && echo '{"loss": NaN}' >$SENDOFF_RESULT || echo "{\"loss\": 0.$1}" >$SENDOFF_RESULT
"#;

#[test]
fn a_sweep_grows_and_its_results_flow_on() {
    let desk = Desk::new();
    desk.write("fit", FIT);
    expect_file!["snapshots/experiments.txt"].assert_eq(&desk.transcript(
        r#"
        sendoff submit -J one --cache fit --grid n=1,2,3 -- sh fit {n}
        sendoff submit -J score --each-result one -- echo {n} has {loss}
        sendoff wait one score
        sendoff ls score
        sendoff debug one_2
        sendoff debug one
        touch mended; sendoff restart --failed --dependents one
        sendoff wait score >/dev/null; sendoff logs score
        rm ran; sendoff submit -J two --cache fit --grid n=4,3,2,1 -- sh fit {n}
        sendoff result two --flat; cat ran
        sendoff ls two
        sendoff status two_1 | grep -E '^(cache|reuses|state|metrics)'
        sendoff metrics two_0
        sendoff restart one_0; sendoff wait one >/dev/null; sendoff ls score
        sendoff result score_0
        sendoff plot two --metric loss | grep -c '<title>. *n='
        sendoff plot two --metric accuracy >/dev/null
        sendoff plot two -o two.PNG; ls two.*
        sendoff submit --each-result two_0 -- true
        "#,
    ));
}

#[test]
fn daily_use() {
    let desk = Desk::new();
    desk.write("list", "\u{feff}# two lines\r\nseq 5 | tac\r\n\r\necho {a,b} \"c  d\"\r\n");
    desk.write("sheet.csv", "folder,sample\n#old,a\nnew,b\n");
    desk.write("rows.jsonl", "{\"lr\": 1}\n{lr: 2}\n");
    expect_file!["snapshots/daily.txt"].assert_eq(&desk.transcript(
        r#"
        sendoff submit -J list --commands list
        sendoff submit -J slow --hold -- true; sendoff submit -J slow --hold --array 0-1 -- true
        sendoff submit -J other --hold --key k -- true
        sendoff submit --key k -- false
        sendoff wait --any slow list other 2>/dev/null
        sendoff logs list --tail 2
        sendoff prune slow_0; sendoff cancel --name slow; sendoff wait slow
        sendoff cancel --name fast
        sendoff cancel --all; sendoff wait other
        sendoff submit --dry-run --each sheet.csv -- echo {folder} >/dev/null
        sendoff submit --each rows.jsonl -- echo {lr}
        sendoff submit --grid a=1 --grid a=2 -- echo {a}
        sendoff submit --commands list -- true
        "#,
    ));
}

#[test]
fn a_metrics_name_stays_text_in_the_picture() {
    let desk = Desk::new();
    desk.write("report", r#"echo '{"<b>&": 1}' >>$SENDOFF_METRICS"#);
    let drawn =
        desk.json("sendoff run -J '<i>' -- sh report && sendoff plot --json '<i>' --metric '<b>&'");
    let svg = drawn[0]["svg"].as_str().unwrap();
    assert!(
        svg.contains("&lt;b&gt;&amp;") && !svg.contains("<b>") && !svg.contains("<i>"),
        "{svg}"
    );
    assert_eq!(desk.json("sendoff status --json '<i>'")[0]["metrics"], json!({ "<b>&": 1 }));
}
