//! sbatch scripts, and the notices for a command that would not do what it seems to.

use expect_test::expect_file;

use crate::Desk;

#[test]
fn a_script_runs_with_its_directives_under_the_flags() {
    let desk = Desk::new();
    desk.write("job.sh", "#!/bin/sh\n#SBATCH -c 3 --array=2,5 -o out.%a\necho $SLURM_ARRAY_TASK_ID $SENDOFF_CPUS \"$@\"\n");
    desk.write("one.sh", "#!/bin/sh\n#SBATCH -t 5\necho \"$@\"\n#SBATCH -c 2\nexit 3\n");
    desk.write("steps.sh", "#!/bin/sh\n#SBATCH --nice=5\nsrun true\n");
    desk.write("wrong.sh", "#!/bin/sh\n#SBATCH -c 2\n#SBATCH --wait\n");
    desk.write("windows.sh", "#!/bin/sh\r\ntrue\r\n");
    desk.write("rows.csv", "fruit\npear\n");
    expect_file!["snapshots/scripts.txt"].assert_eq(&desk.transcript(
        r#"
        sendoff run --script job.sh -- '{a}' >/dev/null && cat out.2 out.5
        sendoff run --script job.sh -c 2 --array 7 -- {index} >/dev/null && cat out.7
        sendoff run --script one.sh --each rows.csv -- {fruit}
        sendoff run --script job.sh --each rows.csv -- {fruit}
        sendoff run --script one.sh plum --hold
        sendoff submit --script steps.sh
        sendoff submit --script wrong.sh
        sendoff submit --script windows.sh
        sendoff submit --script absent.sh
        "#,
    ));
}

#[test]
fn what_would_be_dropped_or_passed_by_gets_a_notice() {
    let desk = Desk::new();
    desk.write("job.sh", "#!/bin/sh\n#SBATCH -c 3\n");
    desk.write("tool.py", "");
    expect_file!["snapshots/notices.txt"].assert_eq(&desk.transcript(
        r#"
        sendoff submit --hold -- sh job.sh
        sendoff submit --hold --snapshot . -- python3 -m tool
        sendoff submit --hold --snapshot . --run-in-snapshot -- python3 -m tool
        sendoff submit --hold --array 0-1 --workers 1 --slots 2 --gpus 2 -- true
        sendoff submit --hold --ntasks-per-node 2 -- mpirun true
        "#,
    ));
}
