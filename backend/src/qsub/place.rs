//! What a job's script tells its ranks.

use std::{
    env,
    path::PathBuf,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use nix::unistd::getuid;
use sendoff_store::{Result, err};

use super::scheduler::Scheduler;
use crate::{Phase, RankInfo};

/// The words of [`Place::parse`].
pub(super) const PLACE_VARIABLE: &str = "SENDOFF_QSUB_PLACE";
/// The start of the paths of this node's marks.
pub(super) const MARKS_VARIABLE: &str = "SENDOFF_QSUB_MARKS";
pub(super) const LOGS_VARIABLE: &str = "SENDOFF_QSUB_LOGS";
/// The word for what is not set.
pub(super) const NONE: &str = "-";

/// How long a job waits for its predecessor while the scheduler does not answer.
const PATIENCE: Duration = Duration::from_secs(120);

/// An empty file on the node, by which the script and its supervisors tell each other something.
#[derive(Clone, Copy)]
pub(crate) enum Mark {
    /// The scheduler has warned of a kill.
    Killed,
    /// It has warned of a suspension. The script adds a byte for each warning.
    Suspended,
    /// The script is to exit with the code for a requeue.
    Requeue,
}

impl Mark {
    pub fn name(self) -> &'static str {
        match self {
            Self::Killed => "killed",
            Self::Suspended => "suspended",
            Self::Requeue => "requeue",
        }
    }
}

pub(crate) struct Place {
    pub rank_info: RankInfo,
    /// When the script began.
    pub began: SystemTime,
    /// The limit that the job was submitted with.
    pub limit: Option<Duration>,
    pub may_requeue: bool,
    /// The job that this one follows, which may not have ended yet.
    predecessor: Option<String>,
    pub log_dir: PathBuf,
    marks: String,
}

impl Place {
    /// This rank's place. Rank 0 gets it once the job that it follows has ended.
    pub fn take<S: Scheduler>() -> Result<Self> {
        let get = |name| env::var(name).ok();
        let place = get(PLACE_VARIABLE).and_then(|words| {
            Self::parse::<S>(&words, get(LOGS_VARIABLE)?.into(), get(MARKS_VARIABLE)?)
        });
        let place = place.ok_or_else(|| {
            err!("{PLACE_VARIABLE} is missing or malformed; let sendoff submit the job's script")
        })?;
        place
            .predecessor
            .iter()
            .filter(|_| place.rank_info.rank == 0)
            .for_each(|id| wait_for::<S>(id));
        Ok(place)
    }

    fn parse<S: Scheduler>(words: &str, log_dir: PathBuf, marks: String) -> Option<Self> {
        let [id, slot, start, began, hosts, node, rank, each, limit, requeue, predecessor] =
            Vec::from_iter(words.split(' '))[..]
        else {
            return None;
        };
        let hosts = Vec::from_iter(hosts.split(',').map(String::from));
        let (node_rank, rank, local_size): (u32, u32, u32) =
            (node.parse().ok()?, rank.parse().ok()?, each.parse().ok()?);
        let own_host = hosts.get(node_rank as usize)?.clone();
        let alone = RankInfo::alone(S::id(id.into()), own_host.clone());
        let rank_info = RankInfo {
            restarts: start.parse().ok()?,
            slot: slot.parse().ok()?,
            rank,
            local_rank: rank.checked_rem(local_size)?,
            world_size: local_size.checked_mul(hosts.len() as u32)?,
            local_size,
            node_rank,
            address: if hosts.len() > 1 { own_host } else { alone.address },
            hosts,
            id: alone.id,
        };
        Some(Self {
            rank_info,
            began: SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(began.parse().ok()?))?,
            limit: limit.parse().ok().map(Duration::from_secs),
            may_requeue: requeue != NONE,
            predecessor: Some(predecessor.to_owned()).filter(|id| id != NONE),
            log_dir,
            marks,
        })
    }

    pub fn mark(&self, mark: Mark) -> PathBuf {
        format!("{}{}", self.marks, mark.name()).into()
    }

    /// The length of a mark, if it is there.
    #[allow(clippy::disallowed_methods, reason = "it is on this node's own disk")]
    pub fn length_of(&self, mark: Mark) -> Option<u64> {
        self.mark(mark).metadata().ok().map(|found| found.len())
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed().unwrap_or_default()
    }
}

/// Neither scheduler lets a job depend on one element of an array, so a successor waits for that in place.
fn wait_for<S: Scheduler>(id: &str) {
    let (began, mut answered) = (Instant::now(), Instant::now());
    loop {
        match S::list(getuid().as_raw(), &[id])
            .map(|mut rows| rows.remove(id).map(|row| row.status.phase))
        {
            Ok(Some(Phase::Active | Phase::Suspended)) => answered = Instant::now(),
            Err(_) if answered.elapsed() < PATIENCE => {}
            _ => return,
        }
        sleep((began.elapsed() / 4).clamp(Duration::from_millis(500), Duration::from_secs(30)));
    }
}
