//! Packs many small items into two scheduler jobs.

use sendoff::{Executor, Options, task};

fn main() -> anyhow::Result<()> {
    sendoff::init();
    // Without `workers`, each item would be a scheduler job of its own.
    let executor = Executor::auto("logs")?.with(Options::new().workers(2));

    let starts = 1..=20_000_u64;
    let collatz = task!(|_, start: u64| {
        let next = |n: &u64| (*n > 1).then(|| if n.is_multiple_of(2) { n / 2 } else { 3 * n + 1 });
        Ok(std::iter::successors(Some(start), next).count() - 1)
    });
    let array = executor.map(starts.clone(), collatz)?;

    let mut longest = (0, 0);
    for (start, steps) in starts.zip(array.results()) {
        longest = longest.max((steps?, start));
    }
    println!(
        "of {} starts, {} takes the most steps to reach 1: {}",
        array.len(),
        longest.1,
        longest.0
    );
    Ok(())
}
