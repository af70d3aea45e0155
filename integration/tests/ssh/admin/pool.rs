//! A pool whose hub runs in the agent.

use std::fs;

use anyhow::Result;
use sendoff::{Failure, Needs, State, task};
use sendoff_integration::{
    pool::{await_calls, gated, open, single, worker_for},
    until,
};

use super::login::as_client;

#[test]
#[ignore = "needs Slurm and sshd: run integration/run"]
fn calls_outlast_a_cut_and_closing_leaves_no_worker() -> Result<()> {
    as_client(|login| {
        let executor = login.executor();
        let pool = open(&executor, [single(2)])?;
        let squares = pool.map(0..1000_u64, task!(|_, n| Ok(n * n)), Needs::new())?;
        assert!(squares.results().map(Result::unwrap).eq((0..1000).map(|n| n * n)));
        let first = worker_for(&pool, Needs::new())?;

        let running = gated(&pool, &login.path("gate"), Needs::new().cpus(2))?;
        let waiting = pool.map(1..=3, task!([by = 10], |_, n| Ok(n * by)), Needs::new())?;
        let cancelled = pool.submit(task!(|_| Ok(())), Needs::new())?;
        await_calls(&pool, 1, 4);
        login.cut();
        cancelled.cancel()?;
        until("the pool connects again", || login.connections().len() == 2);
        assert_eq!(cancelled.result().unwrap_err().failure(), Some(&Failure::Cancelled));
        fs::write(login.path("gate"), "")?;
        assert_ne!(running.result()?.0, first);
        assert_eq!(waiting.results().collect::<Result<Vec<i32>, _>>()?, [10, 20, 30]);

        pool.close()?;
        for worker in executor.jobs() {
            assert_eq!(worker?.wait()?, State::Cancelled);
        }
        Ok(())
    })
}
