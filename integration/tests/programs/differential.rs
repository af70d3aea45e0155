//! One table of scripts, each run by bare Slurm and by sendoff. Their files, streams, exit codes and
//! the signals that they see must be the same. docs/sbatch.md lists the differences that are meant.

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use anyhow::Result;
use sendoff_integration::{Bed, setting, slurm, submitter::output, until, until_some};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// `sbatch FILE` beside `sendoff submit --script FILE`.
    Script,
    /// `srun bash FILE` in a batch job, beside `sendoff submit -- bash FILE`.
    Step,
}

struct Case {
    mode: Mode,
    /// A script's directives, with `;` between the lines; or the flags that both commands take.
    options: &'static str,
    body: &'static str,
    /// scancel's flags, for once the body has made the file `ready`.
    scancel: Option<&'static str>,
    /// Text that the files hold, which shows that the case has done what it is for.
    shows: &'static str,
}

/// Slurm's exit code of each element, and every file by its name.
type Outcome = (Vec<String>, BTreeMap<String, String>);

fn submit(case: &Case, dir: &Path, bed: &Bed, is_bare: bool) -> Result<String> {
    fs::create_dir(dir)?;
    fs::write(dir.join("in"), "from a file\n")?;
    let lines = case.options.split(';').filter(|_| case.mode == Mode::Script);
    let header: String = lines.map(|line| format!("#SBATCH {line}\n")).collect();
    let wait = "wait_for_signals() { : >ready; while :; do sleep 0.1 & wait $!; done; }";
    fs::write(dir.join("job.sh"), format!("#!/bin/bash\n{header}{wait}\n{}\n", case.body))?;
    let mut command = Command::new(if is_bare { "sbatch".into() } else { setting("CLI").unwrap() });
    command.current_dir(dir).env("KEPT", "kept").env("DROPPED", "inherited");
    match is_bare {
        true => command.arg("--parsable"),
        false => {
            command.args(["--executor=slurm", "--json", "--folder"]).arg(bed.folder()).arg("submit")
        }
    };
    for (name, flag) in [("PARTITION", "--partition"), ("ACCOUNT", "--account")] {
        command.args(setting(name).map(|value| format!("{flag}={value}")));
    }
    let for_srun = case.options.strip_prefix("--srun-args=");
    let own = case.options.split_whitespace().filter(|_| !is_bare || for_srun.is_none());
    let flags = ["-o", "out", "-e", "err"].into_iter().chain(own);
    command.env("FOR_SRUN", for_srun.unwrap_or_default());
    command.args(flags.filter(|_| case.mode == Mode::Step));
    command.args(match (case.mode, is_bare) {
        (Mode::Script, true) => &["job.sh", "a b", "-c"][..],
        (Mode::Script, false) => &["--script", "job.sh", "--", "a b", "-c"],
        (Mode::Step, true) => &[
            "--wrap",
            "exec srun $FOR_SRUN ${SLURM_CPUS_PER_TASK:+-c $SLURM_CPUS_PER_TASK} bash job.sh",
        ],
        (Mode::Step, false) => &["--", "bash", "job.sh"],
    });
    let said = output(&mut command);
    Ok(match is_bare {
        true => said,
        false => serde_json::from_str::<sendoff::Info>(&said)?.scheduler_id.unwrap(),
    })
}

fn finish(case: &Case, dir: &Path, id: &str) -> Result<Outcome> {
    if let Some(flags) = case.scancel {
        until("the script is ready", || dir.join("ready").exists());
        slurm(&Vec::from_iter(["scancel", id].into_iter().chain(flags.split_whitespace())));
    }
    let ends = ["COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"];
    let number = |text: &str| text.parse::<u32>().unwrap();
    let mut codes = until_some("Slurm is done with it", || {
        let rows =
            slurm(&["squeue", "-h", "-r", "-t", "all", "-j", id, "-O", "State:|,exit_code:"]);
        let rows = Vec::from_iter(rows.lines().filter_map(|row| row.split_once('|')));
        // A cancelled job's code is that of whichever process Slurm saw die.
        let code = |(state, code): &(&str, &str)| {
            match (*state, code.split_once(':')) {
                ("CANCELLED", _) => "cancelled".into(),
                // Newer versions split the status that older ones give whole.
                (_, Some((code, signal))) => (number(code) << 8 | number(signal)).to_string(),
                (_, None) => code.to_string(),
            }
        };
        rows.iter()
            .all(|(state, _)| ends.contains(state))
            .then(|| Vec::from_iter(rows.iter().map(code)))
    });
    codes.sort();
    let (mut files, mut unvisited) = (BTreeMap::new(), vec![dir.to_owned()]);
    let plain = |text: &str| {
        let text = text.replace(dir.to_str().unwrap(), "DIR");
        text.replace(&format!("-{id}"), "-ID").replace(&format!("-{id:0>9}"), "-PADDED")
    };
    while let Some(path) = unvisited.pop() {
        if path.is_dir() {
            unvisited.extend(fs::read_dir(path)?.map(|entry| entry.unwrap().path()));
        } else if !path.ends_with("job.sh") {
            let text = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
            // The last of these is a race in Slurm between its signal and the script's end.
            let slurms = ["srun: ", "error: *** ", "error: _handle_signal_container"];
            let is_slurms = |line: &&str| slurms.iter().any(|words| line.contains(words));
            let text: String = text.split_inclusive('\n').filter(|line| !is_slurms(line)).collect();
            files.insert(plain(path.to_str().unwrap()), plain(&text));
        }
    }
    Ok((codes, files))
}

fn compare(case: Case) -> Result<()> {
    let bed = Bed::new("slurm");
    let (bare, ours) = (bed.path("bare"), bed.path("ours"));
    let ids = (submit(&case, &bare, &bed, true)?, submit(&case, &ours, &bed, false)?);
    let (found, expected) = std::thread::scope(|scope| {
        let expected = scope.spawn(|| finish(&case, &bare, &ids.0));
        (finish(&case, &ours, &ids.1), expected.join().unwrap())
    });
    let (found, expected) = (found?, expected?);
    assert!(format!("{expected:?}").contains(case.shows), "bare Slurm gave {expected:#?}");
    assert_eq!(found, expected);
    Ok(())
}

macro_rules! table {
    ($($name:ident: $mode:ident $options:literal, $body:literal, $(scancel $flags:literal,)? shows $shows:literal;)*) => {
        on_slurm! {$(
            fn $name() {
                let scancel = None$(.or(Some($flags)))?;
                compare(Case { mode: Mode::$mode, options: $options, body: $body, scancel, shows: $shows })
            }
        )*}
    };
}

table! {
    the_default_file: Script "", r#"echo a; echo b >&2; echo c; printf '<%s>' "$@""#, shows r"a\nb\nc\n<a b><-c>";
    named_files: Script "-J 'my job' -o %x-%j.out;--error=%u-%9j-%%-%s-%t.err", "echo a; echo b >&2", shows "-PADDED-%-batch-0.err";
    one_file_named_twice: Script "-o log -e log", "echo a; echo b >&2; echo c", shows r"a\nb\nc";
    only_errors_named: Script "-e err", "echo a; echo b >&2", shows "slurm-ID.out";
    no_file: Script "-o /dev/null", "echo a; exit 3", shows "768";
    a_file_is_truncated: Script "-o in", "echo new", shows r#"in": "new"#;
    a_file_is_appended_to: Script "-o in --open-mode=append", "echo new", shows r"from a file\nnew";
    standard_input: Script "--input=in", "cat", shows r#"out": "from a file"#;
    no_standard_input: Script "", "cat; [ -t 0 -o -t 1 ] || echo no terminal", shows "no terminal";
    bytes_that_are_no_text: Script "", r"printf 'a\0\377\r'; head -c 300000 /dev/zero | tr '\0' b >&2", shows "bbb";
    another_directory: Script "-D /tmp -o /dev/null", r#"echo "$PWD $SLURM_SUBMIT_DIR" >"$SLURM_SUBMIT_DIR/where""#, shows "/tmp DIR";
    the_allocation: Script "-N 2 --ntasks-per-node=2 -c 3 --mem=50 -t 1:30;--comment=\"a # b\" --nice=7",
        "env | grep -E '^SLURM_(NTASKS|NNODES|CPUS_PER|MEM_PER|JOB_NAME|TASKS_PER|PROCID)' | sort; squeue -h -j $SLURM_JOB_ID -o '%l %k %y %C'; echo ${RANK-none}",
        shows "2:00 a # b 7 12";
    options_that_go_to_sbatch_as_they_are: Script "--contiguous --core-spec=0 --cores-per-socket 1 --cpu-freq=low --deadline=2035-01-01 -m block;\
        --dependency=singleton -J raw --hint=nomultithread --kill-on-invalid-dep=yes -k --mail-type=BEGIN,END --mail-user=nobody;\
        --mem-per-cpu=10 --mincpus=2 --network=x -N 1-1 --ntasks-per-core=1 -O --profile=none --propagate=STACK --spread-job;\
        --switches=1 -t 9 --time-min=9 --tmp=0 --use-min-nodes --wait-all-nodes=1 --wckey=key -L solo:1 --gres-flags=enforce-binding",
        "scontrol show job $SLURM_JOB_ID | grep -vE 'Command=|SubmitLine=' | tr ' ' '\\n' | grep -vE '^$|Id=|Time=|Eval=|Std|Sid=|NodeList=|Host=|Priority=|Scheduler=|Reason=|Dependency='",
        shows "Contiguous=1";
    directives_that_are_not_read: Script "-c 2 # -c 3\n ##SBATCH -c 4\ntrue\n#SBATCH -c 5", "echo $SLURM_CPUS_PER_TASK", shows r#"out": "2"#;
    steps: Script "-N 2 -n 3", "srun -l printenv SLURM_STEP_ID | sort; srun -N1 -n1 --exact sh -c 'exit 4' & wait $!", shows "2: 0";
    an_array: Script "--array=3-9:3%2;-o %A.out -o a-%A_%a.out",
        "env | grep ^SLURM_ARRAY_TASK | sort; squeue -h -j ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID -o %K; exit $((SLURM_ARRAY_TASK_ID == 6))",
        shows "a-ID_9.out";
    components: Script "-c 1;hetjob;-c 2", "srun --het-group=1 printenv SLURM_CPUS_ON_NODE", shows r#"out": "2"#;
    gpus: Script "--gres=gpu:2", "echo $CUDA_VISIBLE_DEVICES | tr -d 0-9", shows r#"out": ","#;
    all_is_exported: Script "--export=ALL,NEW=1", "echo $KEPT $DROPPED $NEW", shows "kept inherited 1";
    some_is_exported: Script "--export=KEPT,NEW=1", "echo $KEPT $DROPPED $NEW $SLURM_NNODES", shows "kept 1 1";
    nothing_is_exported: Script "--export=NONE", "echo :$KEPT: $SLURM_EXPORT_ENV", shows ":: NONE";
    limits_and_signal_actions: Script "", "umask; ulimit -n -s; grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -c1-7,18-", shows "SigBlk";
    a_background_process_ends_with_the_script: Script "", "(sleep 600; touch late) & echo done", shows "done";
    an_exit_trap: Script "", "trap 'echo leaving with $?' EXIT; exit 7", shows "leaving with 7";
    a_signal_for_the_batch_process: Script "", "trap 'echo heard; kill -0 $helper && echo spared; exit 0' USR1; sleep 600 & helper=$!; wait_for_signals",
        scancel "--batch --signal=USR1", shows r"heard\nspared";
    a_signal_for_all_of_it: Script "", r#"trap 'until [ -e heard ]; do sleep 0.1; done; echo both; exit 0' USR1
            bash -c 'trap ": >heard; exit" USR1; : >ready; while :; do sleep 0.1 & wait; done' 2>/dev/null & exec 2>/dev/null; while :; do sleep 0.1 & wait $!; done"#,
        scancel "--full --signal=USR1", shows "both";
    a_signal_for_the_steps: Script "", r#"trap 'echo batch' USR2; srun bash -c 'trap "echo step; exit" USR2; : >ready; while :; do sleep 0.1 & wait; done' 2>/dev/null"#,
        scancel "--signal=USR2", shows r#"out": "step\n""#;
    // Slurm may send it 30 s early, and with a longer lead that could be before the trap is set.
    a_warning_before_the_limit: Script "-t 5 --signal=B:USR1@260", "trap 'echo warned; exit 2' USR1; wait_for_signals", shows "warned";
    a_cancelled_script_has_the_kill_wait: Script "-o /dev/null", "trap 'echo TERM >>seen; sleep 4; echo alive >>seen; sleep 600; echo never >>seen' TERM; wait_for_signals",
        scancel "", shows r#""TERM\nalive\n""#;
    a_cancelled_script_runs_its_exit_trap: Script "-o /dev/null", "trap 'touch cleaned' EXIT; wait_for_signals", scancel "", shows "cleaned";

    a_steps_streams: Step "", "echo a; echo b >&2; echo c >/dev/stdout; echo d | tee /dev/stderr; cat; [ -p /dev/stdout ] && printf pipe", shows r"a\nc\nd\npipe";
    a_steps_labels: Step "--srun-args=-l", "echo a; echo b >&2; echo; printf c; sleep 0.1; echo d", shows r"0: a\n0: \n0: cd\n";
    a_steps_input: Step "-i in", "cat", shows r#"out": "from a file"#;
    a_steps_exit_code: Step "", "exit 42", shows "10752";
    a_steps_variables: Step "-c 2 --mem=50 -J x", "env | grep -E '^SLURM_(NTASKS|CPUS_PER|MEM_PER|JOB_NAME|PROCID|LOCALID|STEP_ID)' | sort", shows "SLURM_CPUS_PER_TASK=2";
    a_steps_array: Step "--array=4", "env | grep ^SLURM_ARRAY_TASK | sort", shows "SLURM_ARRAY_TASK_ID=4";
    a_steps_signal_actions: Step "", "umask; grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -c1-7,18-", shows "SigIgn";
    a_steps_signal: Step "", r#"trap 'until [ -e heard ]; do sleep 0.1; done; echo both; exit 0' USR1
            setsid bash -c 'trap ": >heard; exit" USR1; : >ready; while :; do sleep 0.1 & wait; done' 2>/dev/null & exec 2>/dev/null; while :; do sleep 0.1 & wait $!; done"#,
        scancel "--signal=USR1", shows "both";
    a_cancelled_step_has_the_kill_wait: Step "", "exec 2>/dev/null; trap 'echo TERM >>seen; sleep 4; echo alive >>seen; sleep 600; echo never >>seen' TERM; wait_for_signals",
        scancel "", shows r#""TERM\nalive\n""#;
}
