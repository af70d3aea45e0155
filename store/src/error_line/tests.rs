use super::*;

const DIVERGED: &str = "Traceback (most recent call last):
  File \"train.py\", line 3, in <module>
    raise ValueError(\"diverged\")
ValueError: diverged
";

/// What torchrun printed after its workers' output, with shorter paths and fewer frames.
fn torchrun_report(cause: &str) -> String {
    format!(
        "\
W1230 05:42:34.806000 8516 site-packages/torch/distributed/elastic/multiprocessing/api.py:1028] Sending process 8586 closing signal SIGTERM
E1230 05:42:34.838000 8516 site-packages/torch/distributed/elastic/multiprocessing/api.py:1002] failed (exitcode: 1) local_rank: 1 (pid: 8587) of binary: python
Traceback (most recent call last):
  File \"torch/distributed/launcher/api.py\", line 383, in launch_agent
    raise ChildFailedError(
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\x20
============================================================
train.py FAILED
------------------------------------------------------------
Failures:
[1]:
  rank      : 0 (local_rank: 0)
  traceback : Signal 15 (SIGTERM) received by PID 8586
------------------------------------------------------------
Root Cause (first observed failure):
[0]:
  rank      : 1 (local_rank: 1)
  traceback : {cause}
============================================================
"
    )
}

#[track_caller]
fn check(log: &str, expected: &str) {
    assert_eq!(choose(log).as_deref(), Some(expected), "{log}");
}

#[test]
fn noise_is_never_the_line() {
    let rule = "-".repeat(74);
    for noise in [
        "\n  \n\tat Main.run\n=====\n",
        "\r 40%|████      | 2/5 [00:00<00:00, 85.73it/s, lr=[0.1]]\n",
        "\rstep 1\rstep 2",
        "step 1\rstep 2\r",
        "\r  0%|  | 0/2 [00:00<?, ?it/s]\x1b[A\n\r     \x1b[A",
        "\r 2/5 [00:00<00:00, 1.2s/it]sendoff: 2026-12-30T05:42:34.806Z attempt 1 failed\n",
        "srun: error: n1: task 0: Exited with exit code 1\n",
        "slurmstepd-n3: error: *** STEP 7.0 ON n3 CANCELLED AT 2030-01-02T03:04:05 ***\n",
        "[2030-01-02T03:04:05.123] error: *** STEP 7.0 ON n3 CANCELLED AT 2030-01-02T03:04:05 ***\n",
        "[2030-01-02T03:04:05.123] srun: error: n1: task 0: Killed\n",
        "t.py:4: UserWarning: two\nlines\n  warnings.warn(\"two\\nlines\")\n",
        "sys:1: ResourceWarning: unclosed file\n",
        "/lib/lightning/slurm.py:204: The `srun` command is available on your system\n",
        "resource_tracker.py:279: UserWarning: resource_tracker: There appear to be 1 leaked\n",
        "[rank0]:[W1230 05:42:34.806 ProcessGroupNCCL.cpp:1250] Warning: WARNING: destroy_process_group() was not called\n",
        "Exception ignored in: <function A.__del__>\nTraceback (most recent call last):\n  File \"a.py\"\nOSError: closed\n",
        "\x1b[34m\x1b[1mwandb\x1b[0m: 🚀 View run at: \x1b[4mhttps://wandb.ai/a\x1b[0m\nwandb:\n",
        "stack backtrace:\n   0: main\nnote: Some details are omitted\n",
        "ERROR conda.cli.main_run:execute(148): `conda run python` failed. (See above for error)\n",
        &format!(
            "{rule}\nPrimary job  terminated normally, but 1 process returned\n\nerror: x\n{rule}\n"
        ),
        &torchrun_report("To enable traceback see: https://pytorch.org"),
    ] {
        assert_eq!(choose(noise), None, "{noise}");
        check(&format!("loading\nno data\n{noise}"), "no data");
        check(&format!("{DIVERGED}{}", noise.repeat(20)), "ValueError: diverged");
    }
}

#[test]
fn a_clear_error_outranks_a_little_later_chatter() {
    for (error, expected) in [
        (DIVERGED, "ValueError: diverged"),
        (
            "Traceback (most recent call last):\n  File \"a\"\nKeyboardInterrupt\n",
            "KeyboardInterrupt",
        ),
        (
            "\rstep 2Traceback (most recent call last):\n  File \"a\"\nm.Stuck: at 3\n",
            "m.Stuck: at 3",
        ),
        ("RuntimeError: in loading:\n\tMissing key\n", "RuntimeError: in loading: Missing key"),
        ("  | ExceptionGroup: many\n  +-+--- 1 ---\n    | KeyError: 'a'\n", "KeyError: 'a'"),
        ("thread 'main' (7) panicked at src/main.rs:3:5:\nno data\nnote: run with\n", "no data"),
        ("Error: no data\n\nCaused by:\n    gone\n", "Error: no data"),
        ("\x1b[1;31merror\x1b[0m: no\tdata\r\n", "error: no data"),
        ("\x1b]8;;file:///a\x1b\\a.py\x1b]8;;\x07: error: no flag\n", "a.py: error: no flag"),
        ("[2030-01-02T03:04:05] error: no data\n", "[2030-01-02T03:04:05] error: no data"),
        ("03:04:05 - ERROR - no data\n", "03:04:05 - ERROR - no data"),
        ("terminate called after throwing\n  what():  bad_alloc\n", "bad_alloc"),
        ("Fatal Python error: Segmentation fault\n", "Fatal Python error: Segmentation fault"),
        ("\r 2/5 [00:00<00:00, 8it/s]Error: no data\n", "Error: no data"),
    ] {
        check(&format!("Error: an earlier one\n{error}{}", "bye\n".repeat(9)), expected);
        check(&format!("{error}{}", "bye\n".repeat(LINES_AFTER)), "bye");
    }
}

#[test]
fn without_an_error_the_last_line_is_taken() {
    check("test error: 0.3\nTest Error: 0.3\nno space left", "no space left");
    check("\r 2/5 [00:00<00:00, 8it/s]\r      \rno data\n\r 2/5 [00:00<00:00, 8it/s]", "no data");
    check("a.py:1: UserWarning: x\nno data\nb.py:1: UserWarning: y\n  warn(y)\n", "no data");
    check(&format!("{}\nno data\n", "-".repeat(74)), "no data");
}

#[test]
fn the_worker_that_failed_first_speaks_for_torchrun() {
    let first: String = DIVERGED.lines().map(|line| format!("[rank1]: {line}\n")).collect();
    let others = "[rank0]: Traceback (most recent call last):\n[rank0]:     work.wait()\n\
        [rank0]: RuntimeError: [pair.cc:553] Connection closed by peer [127.0.0.1]:31874.\n"
        .repeat(15);
    let report = torchrun_report("To enable traceback see: https://pytorch.org");
    check(&format!("{first}{others}{report}"), "ValueError: diverged");
    check(
        &format!("{}{report}", first.replace("[rank", "[default1]:[rank")),
        "ValueError: diverged",
    );
    let crash = "Signal 11 (SIGSEGV) received by PID 8881";
    check(&format!("epoch 3\n{others}{}", torchrun_report(crash)), crash);
}

#[test]
fn the_line_is_short_and_cannot_drive_a_terminal() {
    check(&"é".repeat(1000), &format!("{}…", "é".repeat(MAX_LETTERS)));
    check("a\x08b\u{9b}\x1b[2J", r"a\u{8}b\u{9b}");
    let pieces = [
        "\x1b",
        "[",
        "]",
        "\r",
        "\n",
        "é",
        "0:",
        "/s",
        " ",
        "Error:",
        "[rank",
        "]:",
        "a.py:1: ",
        "=====",
        "torch..ChildFailedError:",
        "thread ' panicked at :",
        TRACEBACK,
        "  what():",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let log: String = (0..12).map(|_| pieces[random.usize(..pieces.len())]).collect();
        let line = choose(&log);
        assert!(line.is_none_or(|it| !it.is_empty() && !it.contains(char::is_control)), "{log:?}");
    }
}

#[test]
fn only_whole_lines_of_the_part_are_read() {
    let log = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&log, format!("Error: old\nnew\n {}\n", "x".repeat(100_000))).unwrap();
    assert_eq!(read(log.path(), 11..15).as_deref(), Some("new"));
    assert_eq!([15..15, 0..u64::MAX].map(|part| read(log.path(), part)), [None, None]);
}
