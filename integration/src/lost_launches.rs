//! Jobs that Slurm shows as running, though their node never received them.
//!
//! A controller that stops just as it starts a job may never send it. Slurm notices when the node
//! next registers, which can take half an hour, and which a restart of its slurmd brings forward.

use anyhow::Result;
use sendoff_lab::{Cluster, Daemon};

/// Calls `restart` for each node that lacks the script of a job that began a minute ago or more.
pub fn expose_lost_launches(
    cluster: &Cluster,
    mut restart: impl FnMut(Daemon) -> Result<()>,
) -> Result<()> {
    // A controller that does not answer is asked again at the next call.
    let rows = cluster.slurm(&["squeue", "-h", "-t", "running", "-o", "%A %B %M"]);
    for row in rows.unwrap_or_default().lines() {
        if let [id, node, elapsed] = row.split(' ').collect::<Vec<_>>()[..]
            && !elapsed.starts_with("0:")
            && !cluster.has_script(node, id)
        {
            restart(Daemon::Node(node.to_owned()))?;
        }
    }
    Ok(())
}
