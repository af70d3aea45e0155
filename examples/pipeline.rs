//! Queues a job behind an array, whose results it reads. This program need not stay for that.

use sendoff::{Executor, Options, task};

fn main() -> anyhow::Result<()> {
    sendoff::init();
    let executor = Executor::auto("logs")?;

    let squares = executor.map(1..=4, task!(|_, n: u64| Ok(n * n)))?;
    let sum = task!([folder = executor.folder().to_owned(), squares = squares.id()], |_| {
        let squares = Executor::local(folder)?.attach_array::<u64>(squares)?;
        Ok(squares.results().sum::<sendoff::Result<u64>>()?)
    });
    let sum = executor.with(Options::new().after(&squares)).submit(sum)?;

    println!("job {} waits for array {}", sum.id(), squares.id());
    println!("the squares add up to {}", sum.result()?);
    Ok(())
}
