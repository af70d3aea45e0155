//! Prologs and epilogs.

use std::{fs, time::Duration};

use anyhow::Result;
use sendoff::{Failure, Options, State, task};
use sendoff_integration::{
    Bed, on_every_back_end,
    story::{bash, stuck_once},
    until,
};

on_every_back_end!(
    hooks_run_in_order_and_hand_on_variables,
    a_bad_prolog_keeps_the_task_from_running,
    one_ranks_prolog_stops_every_rank,
    an_epilog_is_told_how_each_attempt_ended,
    a_cancel_cuts_a_prolog_short,
    a_bad_epilog_costs_no_result,
    a_worker_runs_its_hooks_once,
);

/// Holds rank 1 in a hook until rank 0 has come to its own. Nothing shows that rank 0 then waits, so
/// it also gets a second in which it could wrongly go on.
const RANK_1_LAGS: &str = "if [ $SENDOFF_RANK = 0 ]; then touch ahead; \
    else until [ -e ahead ]; do sleep 0.05; done; sleep 1; fi";

fn trace(bed: &Bed) -> Vec<String> {
    fs::read_to_string(bed.path("trace")).unwrap_or_default().lines().map(Into::into).collect()
}

fn telling() -> Options {
    Options::new().node_epilog("echo $SENDOFF_ENDING $STAGED >>trace")
}

fn hooks_run_in_order_and_hand_on_variables(bed: &Bed) -> Result<()> {
    let options = Options::new()
        .tasks_per_node(2)
        .env("GIVEN", "x")
        .node_prolog("echo node >>trace\necho \"STAGED=$GIVEN y\" >>$SENDOFF_ENV")
        .rank_prolog("echo rank >>trace; echo \"OWN=$STAGED $SENDOFF_RANK\" >>$SENDOFF_ENV")
        .rank_epilog(format!("{RANK_1_LAGS}; echo $OWN $SENDOFF_ENDING >>trace"));
    let job = bed.with(options.merge(telling())).submit(task!(|_| Ok(std::env::var("OWN")?)))?;
    assert_eq!(job.results()?, ["x y 0", "x y 1"]);
    let mut trace = trace(bed);
    trace[3..5].sort();
    assert_eq!(
        trace,
        ["node", "rank", "rank", "x y 0 completed", "x y 1 completed", "completed x y"]
    );
    Ok(())
}

fn a_bad_prolog_keeps_the_task_from_running(bed: &Bed) -> Result<()> {
    let new = Options::new;
    let cases = [
        (new().node_prolog("echo no disk >&2; (exit 3); true"), "node_prolog exited with code 3"),
        (new().rank_prolog("echo words >$SENDOFF_ENV"), "rank_prolog wrote line 1"),
        (
            new().rank_prolog("sleep 1000").hook_timeout(Duration::from_secs(4)),
            "rank_prolog did not end within the hook_timeout of 4s",
        ),
    ];
    let submit = |(options, words)| {
        Ok((bed.with(telling().merge(options)).command(bash("touch ran"))?, words))
    };
    let jobs = cases.into_iter().map(submit).collect::<Result<Vec<_>>>()?;
    for (job, words) in &jobs {
        let error = job.result().unwrap_err();
        assert!(matches!(error.failure(), Some(Failure::Launch { .. })), "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
    assert!(jobs[0].0.stderr()?.contains("no disk"));
    assert!(!bed.path("ran").exists());
    assert_eq!(trace(bed), ["failed"; 3]);
    Ok(())
}

fn one_ranks_prolog_stops_every_rank(bed: &Bed) -> Result<()> {
    let options =
        telling().tasks_per_node(2).rank_prolog(format!("{RANK_1_LAGS}; [ $SENDOFF_RANK = 0 ]"));
    let error = bed.with(options).command(bash("touch ran"))?.result().unwrap_err().to_string();
    assert!(error.contains("rank 1") && error.contains("rank_prolog exited"), "{error}");
    assert!(!bed.path("ran").exists());
    assert_eq!(trace(bed), ["failed"]);
    Ok(())
}

fn an_epilog_is_told_how_each_attempt_ended(bed: &Bed) -> Result<()> {
    let script = "touch working.$SENDOFF_ATTEMPT; [ $SENDOFF_ATTEMPT != 3 ] || exit 1; sleep 1000";
    let job = bed.with(telling()).command(bash(script))?;
    until("it works", || bed.path("working.1").exists());
    job.requeue()?;
    until("it works again", || bed.path("working.2").exists());
    job.cancel()?;
    assert_eq!(job.wait()?, State::Cancelled);
    job.restart()?;
    assert_eq!(job.wait()?, State::Failed);
    assert_eq!(trace(bed), ["requeued", "cancelled", "failed"]);
    Ok(())
}

fn a_cancel_cuts_a_prolog_short(bed: &Bed) -> Result<()> {
    let options =
        telling().node_prolog("echo STAGED=half >>$SENDOFF_ENV; touch staging; sleep 1000");
    let job = bed.with(options.rank_epilog("echo unreached >>trace")).command(stuck_once())?;
    until("it stages", || bed.path("staging").exists());
    job.cancel()?;
    assert_eq!(job.wait()?, State::Cancelled);
    assert!(!bed.path("working").exists());
    assert_eq!(trace(bed), ["cancelled half"]);
    Ok(())
}

fn a_bad_epilog_costs_no_result(bed: &Bed) -> Result<()> {
    let options = Options::new().rank_epilog("exit 4").node_epilog("sleep 1000");
    let job = bed.with(options.hook_timeout(Duration::from_secs(4))).submit(task!(|_| Ok(5)))?;
    assert_eq!(job.result()?, 5);
    let log = job.stderr()?;
    assert!(log.contains("rank_epilog exited with code 4"), "{log}");
    assert!(log.contains("node_epilog did not end"), "{log}");
    Ok(())
}

fn a_worker_runs_its_hooks_once(bed: &Bed) -> Result<()> {
    let options = telling().workers(1).slots(2);
    let options = options.node_prolog("echo node >>trace; echo STAGED=x >>$SENDOFF_ENV");
    let array = bed.with(options).map(0..6_u8, task!(|_, _| Ok(std::env::var("STAGED")?)))?;
    assert_eq!(array.results().collect::<Result<Vec<_>, _>>()?, ["x"; 6]);
    until("the worker has left", || trace(bed).len() > 1);
    assert_eq!(trace(bed), ["node", "completed x"]);
    Ok(())
}
