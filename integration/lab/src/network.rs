//! The loopback address and the ports that a cluster listens on.

use std::{
    fs::{self, File},
    net::{IpAddr, Ipv4Addr, TcpListener, ToSocketAddrs},
    ops::Range,
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, bail};
use nix::unistd::gethostname;

use crate::process;

/// These are below the ports that the kernel hands to clients.
const PORTS: Range<u16> = 20000..30000;
const BLOCK: u16 = 20;
/// Every cluster on the host takes its locks here, also one in another Debian root.
const LOCKS: &str = "/run/lock/sendoff-ports";
const WITH_OWN_HOST_NAME: [&str; 6] =
    ["unshare", "--uts", "sh", "-c", "hostname localhost && exec \"$@\"", "-"];

/// Slurm listens either everywhere or on the address of the host's name. Where that address is not
/// loopback, the daemons get a host name of their own.
pub struct Loopback {
    pub address: Ipv4Addr,
    prefix: &'static [&'static str],
}

impl Loopback {
    pub fn find() -> Result<Self> {
        let name = gethostname()?.to_string_lossy().into_owned();
        let mut addresses = (name.as_str(), 0).to_socket_addrs().into_iter().flatten();
        if let Some(IpAddr::V4(address)) = addresses.find(|a| a.is_ipv4()).map(|a| a.ip())
            && address.is_loopback()
        {
            return Ok(Self { address, prefix: &[] });
        }
        let own = Self { address: Ipv4Addr::LOCALHOST, prefix: &WITH_OWN_HOST_NAME };
        let trial = own.wrap(&["true"]);
        process::output(Command::new(trial[0]).args(&trial[1..])).with_context(|| {
            format!("cannot stay on loopback: map {name} to 127.0.0.1 in /etc/hosts")
        })?;
        Ok(own)
    }

    /// The command line that keeps one of Slurm's daemons on the address.
    pub fn wrap<'a>(&self, daemon: &[&'a str]) -> Vec<&'a str> {
        [self.prefix, daemon].concat()
    }
}

/// Free ports. The locks keep other clusters off them until the daemons listen.
pub struct PortClaim {
    pub ports: Vec<u16>,
    _locks: Vec<File>,
}

impl PortClaim {
    pub fn new(address: Ipv4Addr, count: usize) -> Result<Self> {
        fs::create_dir_all(LOCKS).with_context(|| format!("cannot create {LOCKS}"))?;
        // MariaDB is on 127.0.0.1, whichever address Slurm has.
        let addresses = [address, Ipv4Addr::LOCALHOST];
        let is_free = |port| addresses.iter().all(|on| TcpListener::bind((*on, port)).is_ok());
        Self::among(Path::new(LOCKS), count, is_free)
    }

    fn among(lock_dir: &Path, count: usize, is_free: impl Fn(u16) -> bool) -> Result<Self> {
        let (mut ports, mut locks) = (Vec::new(), Vec::new());
        for first in PORTS.step_by(BLOCK.into()) {
            let lock = File::create(lock_dir.join(first.to_string()))?;
            if lock.try_lock().is_ok() && (first..first + BLOCK).all(&is_free) {
                ports.extend(first..first + BLOCK);
                locks.push(lock);
            }
            if ports.len() >= count {
                return Ok(Self { ports, _locks: locks });
            }
        }
        bail!("no free block of ports")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_passes_over_blocks_that_are_locked_or_in_use() -> Result<()> {
        let locks = tempfile::tempdir()?;
        let first = PortClaim::among(locks.path(), 3, |_| true)?;
        let second = PortClaim::among(locks.path(), 21, |port| port != 20059)?;
        assert!(first.ports.into_iter().eq(20000..20020));
        assert!(second.ports.into_iter().eq((20020..20040).chain(20060..20080)));
        assert!(PortClaim::among(locks.path(), 1, |_| false).is_err());
        Ok(())
    }
}
