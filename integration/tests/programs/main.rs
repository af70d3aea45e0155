//! Other people's programs on a real Slurm: sbatch scripts, wrappers, PyTorch and the example study.

#[macro_use]
extern crate sendoff_integration;

mod differential;
#[path = "../../../examples/study/network.rs"]
mod network;
mod requeues;
mod scripts;
#[path = "../../../examples/study/stages.rs"]
mod stages;
mod study;
mod training;

use std::fs;

use anyhow::Result;
use sendoff::{Script, State};
use sendoff_integration::{Bed, Nodes, probe::Probe, until};

/// Writes a bash script that has these directives, and reads it.
fn script(bed: &Bed, directives: &str, body: &str) -> Result<Script> {
    fs::write(bed.path("job.sh"), format!("#!/bin/bash\n#SBATCH {directives}\n{body}\n"))?;
    Ok(Script::read(bed.path("job.sh"))?)
}

/// Takes the first of the nodes from what runs there, and gives it back.
fn preempt(bed: &Bed, nodes: &Nodes) -> Result<()> {
    let probe = Probe::new(bed, "high");
    probe.open();
    let high = bed.with(nodes.high()).submit(probe.plain())?;
    until("the preemptor has run", || high.state().unwrap() == State::Completed);
    Ok(())
}
