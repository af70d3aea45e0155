//! Calls on warm workers: only the first waits in the queue.

use std::time::Instant;

use sendoff::{Executor, Needs, Pool, PoolConfig, WorkerProfile, task};

fn main() -> anyhow::Result<()> {
    sendoff::init();

    // The profiles and the address in sendoff.toml, if there are any, and one profile more.
    let config = PoolConfig::load()?.profile(WorkerProfile::new("small").cpus(2).max_workers(2));
    let pool = Pool::new(&Executor::auto("logs")?, config)?;

    for n in 1..=3_u64 {
        let began = Instant::now();
        let square = pool.submit(task!([n], |_| Ok(n * n)), Needs::new())?.result()?;
        println!("{n} squared is {square}, after {:.1?}", began.elapsed());
    }

    let table = vec![1.5_f64; 10_000];
    let doubled =
        pool.map(0..table.len(), task!([table], |_, i| Ok(table[i] * 2.0)), Needs::new())?;
    assert_eq!(doubled.results().sum::<Result<f64, _>>()?, 30_000.0);

    Ok(pool.close()?)
}
