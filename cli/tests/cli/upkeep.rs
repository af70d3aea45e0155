//! `plot`, `doctor` and `gc`.

use expect_test::expect_file;

use crate::Desk;

#[test]
fn a_timeline_has_a_lane_for_each_scheduler_job() {
    expect_file!["snapshots/plot.txt"].assert_eq(&Desk::new().transcript(
        r#"
        sendoff run -J '<b>&' --retries 1 -- sh -c '[ $SENDOFF_ATTEMPT = 2 ]' 2>/dev/null
        sendoff plot '<b>&' | grep -oE 'bold">[^<]*|<title>[a-z]*'
        sendoff run -J items --array 0-2 -- true
        sendoff run -J packed --array 0-9 --workers 2 -- true
        sendoff plot items packed -o two.svg && grep -oE 'bold">[^<]*|"end">[^<]*' two.svg
        sendoff plot items --json | cut -d'<' -f1
        sendoff plot items -o nowhere/one.svg
        sendoff plot nothing
        "#,
    ));
}

#[test]
fn the_doctor_names_what_to_change() {
    let desk = Desk::new();
    // How much room the folder has depends on the machine.
    expect_file!["snapshots/doctor.txt"].assert_eq(&desk.transcript(
        r#"
        sendoff doctor | grep -vw folder
        sendoff doctor --no-probe --json | grep -vw folder
        sendoff doctor --setup 'echo no such module >&2; false' | grep -vw folder
        sendoff doctor --mem 1G --mem-per-cpu 1G | grep -vw folder
        mkdir -m 777 open; sendoff --folder open doctor --no-probe | grep -A1 -w folder
        PATH=${PATH%%:*} sendoff --executor slurm doctor --json >found; code=$?; head -1 found; exit $code
        "#,
    ));
    assert_eq!(desk.executor().jobs().count(), 0, "a probe is left behind");
}

#[test]
fn gc_removes_only_what_is_old_and_unneeded() {
    expect_file!["snapshots/gc.txt"].assert_eq(&Desk::new().transcript(
        r#"
        sendoff gc
        sendoff --json run --key old -- true >old 2>/dev/null
        sendoff run -J parent -- true
        sendoff submit -J child --hold --after parent -- true
        sendoff gc
        sendoff gc --older-than 30
        sendoff gc --older-than 0 --dry-run | sed "s/$(cut -d'"' -f4 old)/OLD/"
        sendoff gc --older-than 0
        sendoff gc --older-than 0 --json
        sendoff status old
        sendoff release child && SENDOFF_QUIET=1 sendoff wait child
        "#,
    ));
}
