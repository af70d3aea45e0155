//! A pool's workers under a real scheduler's preemption and refusals.

use std::{fs, time::Duration};

use sendoff::{Failure, Needs, Options, PoolEventKind, task};
use sendoff_integration::{
    Bed, Nodes,
    pool::{await_calls, await_event, events, gated, open, single, worker_for},
    until,
};

use crate::await_the_end_in_slurm;

on_slurm! {
    fn the_calls_of_a_preempted_worker_run_again_elsewhere() {
        let bed = Bed::new("slurm");
        let node = Nodes::take(1);
        // The second profile is too large to be asked for until a call needs its label.
        let pool = open(&bed, [single(1).options(node.low()), {
            sendoff::WorkerProfile::new("safe").label("safe").cpus(8).max_workers(1)
        }])?;
        let (gate, started) = (bed.path("gate"), bed.path("started"));
        let call = task!([started = started.clone()], |ctx| {
            fs::write(started, "")?;
            until("it is preempted", || ctx.attempt() > 1);
            Ok((ctx.job_id(), ctx.attempt()))
        });
        let call = pool.submit(call, Needs::new())?;
        let beside = gated(&pool, &gate, Needs::new())?;
        await_calls(&pool, 2, 0);
        until("the call runs", || started.exists());
        let first = bed.attach::<()>(pool.status()?.workers[0].job)?;
        let safe = worker_for(&pool, Needs::new().label("safe"))?;

        let high = bed.with(node.high()).submit(task!([gate = gate.clone()], |_| {
            until("the gate opens", || gate.exists());
            Ok(())
        }))?;
        assert_eq!(call.result()?, (safe, 2));
        fs::write(gate, "")?;
        assert_eq!(beside.result()?, (safe, 2));
        high.result()?;

        assert_eq!(await_event(&pool, PoolEventKind::Lose).job, Some(first.id()));
        assert_eq!(first.result().unwrap_err().failure(), Some(&Failure::Preempted));
        await_the_end_in_slurm(&first)?;
        assert_eq!(first.info()?.attempts, 1, "the worker was requeued");
        Ok(())
    }

    fn a_refused_submission_shows_slurms_words_and_is_tried_a_few_times() {
        let bed = Bed::new("slurm");
        let nowhere = Options::new().partition("no-such-partition");
        let pool = open(&bed, [single(1).options(nowhere).max_tries(3)])?;
        let error = worker_for(&pool, Needs::new()).unwrap_err();
        assert!(matches!(error.failure(), Some(Failure::Launch { .. })), "{error}");

        let (profile, refusals) = (&pool.status()?.profiles[0], events(&pool, PoolEventKind::Refuse));
        assert_eq!((profile.is_outstanding, profile.failed_tries, refusals.len()), (false, 3, 3));
        for words in [Some(error.to_string()), profile.refusal.clone(), refusals[0].reason.clone()] {
            assert!(words.as_ref().unwrap().contains("Invalid partition name"), "{words:?}");
        }
        for (pair, seconds) in refusals.windows(2).zip([0.9, 1.9]) {
            assert!(pair[1].time.duration_since(pair[0].time)? > Duration::from_secs_f64(seconds));
        }
        assert!(worker_for(&pool, Needs::new()).is_err());
        assert_eq!((events(&pool, PoolEventKind::Refuse).len(), bed.jobs().count()), (3, 0));
        Ok(())
    }
}
