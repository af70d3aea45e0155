//! Queues a job behind an array, whose results it reads. This program need not stay for that.

use sendoff::{Executor, task};

fn main() -> anyhow::Result<()> {
    sendoff::init();
    let executor = Executor::auto("logs")?;

    let squares = executor.map(1..=4, task!(|_, n: u64| Ok(n * n)))?;
    let sum = task!([squares = squares.clone()], |_| Ok(squares
        .results()
        .sum::<sendoff::Result<u64>>()?));
    let sum = executor.submit(sum)?;

    println!("job {} waits for array {}", sum.id(), squares.id());
    println!("the squares add up to {}", sum.result()?);
    Ok(())
}
