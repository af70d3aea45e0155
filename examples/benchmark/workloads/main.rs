//! sendoff's side of the benchmark. Each workload checks its results and prints its figures as JSON.

mod capture;
mod checkpoint;
mod pool;
mod throughput;
mod waiting;

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use sendoff::Options;

fn main() -> Result<()> {
    sendoff::init();
    let mut args = Args(std::env::args());
    let (_program, workload): (String, String) = (args.next()?, args.next()?);
    let figures = match workload.as_str() {
        "latency" => throughput::latency(args),
        "map" => throughput::map("slurm", Options::workers, args),
        "throttled" => throughput::map("slurm", Options::max_running, args),
        "map-on-flux" => throughput::map("flux", Options::workers, args),
        "map-on-gridengine" => throughput::map("gridengine", Options::workers, args),
        "map-on-pbs" => throughput::map("pbs", Options::workers, args),
        "cached" => throughput::cached(args),
        "commands" => throughput::commands(args),
        "capture" => capture::measure(args),
        "checkpoint" => checkpoint::measure(args),
        "calls" => pool::calls(args),
        "crowd" => pool::crowd(args),
        "hold" => waiting::hold(args),
        "wait" => waiting::wait(args),
        _ => bail!("there is no workload named {workload}"),
    }?;
    println!("{figures}");
    Ok(())
}

struct Args(std::env::Args);

impl Args {
    fn next<T: FromStr>(&mut self) -> Result<T> {
        self.optional()?.context("an argument is missing; examples/benchmark/run gives them")
    }

    fn optional<T: FromStr>(&mut self) -> Result<Option<T>> {
        let parse = |word: String| word.parse().ok().context(format!("cannot use {word:?}"));
        self.0.next().map(parse).transpose()
    }
}

/// The most memory that a process has had in RAM.
fn peak_bytes(pid: u32) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(field.context("the kernel gives no peak")?.trim().parse::<u64>()? * 1024)
}
