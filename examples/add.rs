//! Runs a closure as a job: on Slurm if it is installed, and otherwise on this machine.

use sendoff::{Executor, task};

fn main() -> anyhow::Result<()> {
    sendoff::init();
    let executor = Executor::auto("logs")?;

    let (a, b) = (5, 7);
    let job = executor.submit(task!([a, b], |_| Ok(a + b)))?;
    println!("job {} says that {a} + {b} = {}", job.id(), job.result()?);
    Ok(())
}
