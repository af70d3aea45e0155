//! sendoff beside a logger, rayon, clap and tokio.

use clap::Parser;
use rayon::prelude::*;
use sendoff::{Executor, task};

#[derive(Parser)]
struct Args {
    #[arg(default_value_t = 100)]
    up_to: u64,
}

/// What the submitter and each task both need.
fn set_up() {
    env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("info")).init();
    rayon::ThreadPoolBuilder::new().thread_name(|n| format!("adder-{n}")).build_global().unwrap();
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    sendoff::init_with(set_up);
    // A job has other arguments, and never gets here.
    let Args { up_to } = Args::parse();

    let job = Executor::auto("logs")?.submit(task!([up_to], |_| {
        let thread = rayon::scope(|_| std::thread::current().name().map(String::from));
        log::info!("adding in {}", thread.unwrap_or_default());
        let sum: u64 = (1..=up_to).into_par_iter().sum();
        tokio::runtime::Runtime::new()?
            .block_on(async { Ok(tokio::spawn(async move { sum }).await?) })
    }))?;
    let sum = job.clone().await?;
    anyhow::ensure!(sum == up_to * (up_to + 1) / 2 && job.stderr()?.contains("adding in adder-"));
    log::info!("the sum is {sum}");
    Ok(())
}
