//! Today's command stores an option as the released build reads it, or refuses it by name.

use std::collections::BTreeSet;

use sendoff_integration::{many::notes, until};

use crate::{
    case::{Build, Case},
    failed::submit_and_fail,
};

cases!([Single, Array, Packed] on [local, slurm]: the_released_build_reads_each_kind_of_value);
cases!([Single] on [local]: an_option_that_the_release_lacks_is_refused_by_name);

/// Each flag that `restart` has gained since the first release, as `--NAME=VALUE` or `--NAME`.
const ADDED_FLAGS: &[&str] = &[
    "--output=a",
    "--error=a",
    "--input=a",
    "--open-mode=append",
    "--run-in-snapshot",
    "--gpus-per-slot=1",
    "--max-memory=9G",
    "--max-timeout=9h",
    "--qsub-args=a",
    "--parallel-environment=a",
    "--multi-node-environment=a",
    "--gpu-resource=a",
    "--memory-resource=a",
];

/// Text, counts, switches, times, sizes, signals, lists and maps. A restart cannot change the codec.
const EACH_KIND: &str = "--name renamed --comment 'two words' --cpus 2 --mem 0.5G --time 1h30m \
    --resumable --stop-signal USR1 --merge-stderr=false \
    --checkpoint-interval 1500ms --warning-lead 45s --hook-timeout 4m --max-pending 1-00:00:00 \
    --retries 1 --max-timeouts 2 --max-requeues 3 --requeue-on-exit 75,76 --max-exit-requeues 4 \
    --env WORD=new --sbatch nice=0 --launcher 'env LAUNCHED=1' --srun-args '--cpu-bind=none' \
    --setup 'echo setup >>hooks' --teardown 'echo teardown >>hooks' \
    --node-prolog 'echo prolog >>hooks' --node-epilog 'echo epilog >>hooks'";

fn the_released_build_reads_each_kind_of_value(case: &Case) {
    let id = submit_and_fail(case);
    case.today.run(&format!("restart --failed {id} {EACH_KIND}"));
    assert_eq!(case.complete(&id)[0]["word"], "new");
    until("the teardown has run", || notes(case.bed.path("hooks")).len() >= 4);
    assert_eq!(notes(case.bed.path("hooks")), ["setup", "prolog", "epilog", "teardown"]);
}

fn flags_of_restart(build: &Build) -> BTreeSet<String> {
    let flag = |line: &str| {
        let word = line.split_whitespace().take(2).find(|word| word.starts_with("--"))?;
        word.split(['[', '=']).next().map(String::from)
    };
    build.run("restart --help").lines().filter_map(flag).collect()
}

fn an_option_that_the_release_lacks_is_refused_by_name(case: &Case) {
    let (released, today) = (flags_of_restart(&case.released), flags_of_restart(&case.today));
    assert!(released.contains("--retries"), "the help was misread: {released:?}");
    assert!(released.is_subset(&today), "gone: {:?}", released.difference(&today));

    let id = submit_and_fail(case);
    // That one is no option of the job.
    for flag in today.difference(&released).filter(|flag| *flag != "--dependents") {
        let used = ADDED_FLAGS.iter().find(|used| used.split('=').next() == Some(flag));
        let used = used.unwrap_or_else(|| panic!("add {flag} to ADDED_FLAGS"));
        let refusal = case.today.command(&format!("restart {id} {used}")).output().unwrap();
        let said = String::from_utf8_lossy(&refusal.stderr).replace('_', "-");
        assert!(!refusal.status.success() && said.contains(&flag[2..]), "{used}: {refusal:?}");
    }
    case.await_state(&id, "failed");
    case.today.run(&format!("restart {id}"));
    case.complete(&id);
}
