//! A study that grows: `study [TRIALS] [--with-bug]`. docs/study.md walks through it.
//!
//! Stop it at any time, and run it again with more trials or other code. It computes only what is new or has failed.

mod network;
mod stages;

use anyhow::Context as _;
use sendoff::{Executor, Options};
use stages::{Study, Trial};

fn main() -> anyhow::Result<()> {
    sendoff::init();
    let (flags, numbers): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|word| word == "--with-bug");
    let count = numbers
        .first()
        .map_or(Ok(10), |text| text.parse())
        .context("use it as in `study 60 --with-bug`")?;
    let submit = if flags.is_empty() { stages::submit::<false> } else { stages::submit::<true> };

    let executor = Executor::auto("logs")?.with(Options::new().cpus(1));
    let Study { fits, best } = submit(&executor, (0..count).map(Trial::number).collect())?;
    fits.wait()?;
    let counts = fits.counts()?;
    println!(
        "{}: {} trained, {} failed, {} pruned",
        fits.id(),
        counts.completed,
        counts.failed,
        counts.pruned
    );
    let best = best.result()?;
    println!("the best gets {:.1}% of new points right: {:?}", 100.0 * best.accuracy, best.trial);
    Ok(())
}
