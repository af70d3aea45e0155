//! Interrupts a job half way, as a preemption would, and shows that it resumes from its checkpoint.

use std::{thread::sleep, time::Duration};

use anyhow::ensure;
use sendoff::{Executor, task};

fn main() -> anyhow::Result<()> {
    sendoff::init();
    let executor = Executor::auto("logs")?;

    let steps = 100_u64;
    let job = executor.submit(task!([steps], |ctx| {
        let (mut step, mut sum): (u64, u64) = ctx.restore()?.unwrap_or_default();
        println!("attempt {} starts at step {step}", ctx.attempt());
        while step < steps {
            sleep(Duration::from_millis(50));
            (step, sum) = (step + 1, sum + step);
            ctx.progress(step, steps);
            ctx.checkpoint(&(step, sum))?;
        }
        Ok(sum)
    }))?;

    while job.info()?.progress.is_none_or(|progress| progress.done < steps / 5) {
        ensure!(
            job.wait_timeout(Duration::from_millis(200))?.is_none(),
            "it ended early: {:?}",
            job.result()
        );
    }
    job.requeue()?;

    let sum = job.result()?;
    print!("{}", job.stdout()?);
    for event in job.events()? {
        println!(
            "{:<10} attempt {} {}",
            event.event,
            event.attempt,
            event.reason.unwrap_or_default()
        );
    }
    ensure!(sum == (0..steps).sum::<u64>(), "a step was lost or repeated");
    println!("the sum is {sum}, with every step counted once");
    Ok(())
}
