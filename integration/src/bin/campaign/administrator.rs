//! What Slurm leaves to its administrator after a fault. It never touches sendoff or its folder.

use anyhow::Result;
use nix::sys::signal::Signal;

use crate::{
    cluster::{self, attempt},
    faults::Saboteur,
    ledger::Line,
};

pub fn administer(saboteur: &Saboteur) -> Result<()> {
    // Slurm drains a node, and holds a job, whose launch has failed.
    let nodes = attempt(&["sinfo", "-h", "-p", "high", "-t", "drain,down", "-o", "%N"]);
    for nodes in nodes.unwrap_or_default().lines() {
        attempt(&["scontrol", "update", &format!("NodeName={nodes}"), "State=RESUME"]);
    }
    let rows = attempt(&["squeue", "-h", "-r", "-t", "pending", "-o", "%i %Q"]).unwrap_or_default();
    for id in rows.lines().filter_map(|row| row.strip_suffix(" 0")) {
        if attempt(&["scontrol", "release", id]).is_some() {
            saboteur.ledger.write(Line::Released);
        }
    }
    expose_lost_launches(saboteur)
}

/// A controller that stops just as it starts a job may never send it. Slurm notices when the node
/// next registers, which can take half an hour, and which a restart of its slurmd brings forward.
fn expose_lost_launches(saboteur: &Saboteur) -> Result<()> {
    let rows = attempt(&["squeue", "-h", "-t", "running", "-o", "%A %B %M"]).unwrap_or_default();
    for row in rows.lines() {
        if let [id, node, elapsed] = row.split(' ').collect::<Vec<_>>()[..]
            && !elapsed.starts_with("0:")
            && !cluster::has_script(node, id)?
            && saboteur.outage(Some(node), Signal::SIGTERM, || {})?
        {
            saboteur.ledger.write(Line::Registered);
        }
    }
    Ok(())
}
