//! Reports on jobs that end and are forgotten, while squeue and sacct fail at will.

use sendoff_store::bail;
use sendoff_testing::{cases, pick};

use super::*;
use crate::{End, SchedulerId};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Life {
    Running,
    Cancelled,
    /// Only accounting knows it.
    Purged,
}

/// JobKey `n` is on the cluster `a` if `n` is even, and else on `b`.
struct Site {
    lives: [Life; 4],
    down: Vec<&'static str>,
    has_accounting: bool,
    sacct_fails: bool,
    now: Instant,
}

fn cluster_of(job: usize) -> &'static str {
    ["a", "b"][job % 2]
}

impl Site {
    fn new(lives: [Life; 4]) -> Self {
        let now = Instant::now();
        Self { lives, down: Vec::new(), has_accounting: true, sacct_fails: false, now }
    }

    fn query(&self, cache: &mut SlurmCache, jobs: &[usize], fresh: bool) -> Vec<Report> {
        let queued = |&job: &usize| Queued {
            id: SchedulerId { id: job.to_string(), cluster: Some(cluster_of(job).into()) },
            script: Path::new("/j").into(),
            owner: 0,
        };
        let jobs: Vec<Queued> = jobs.iter().map(queued).collect();
        cache.query(self, &jobs, fresh).unwrap_or_else(|_| vec![Report::Unseen; jobs.len()])
    }
}

impl QuerySource for Site {
    fn list(&self, (_, cluster): Scope) -> Result<SlurmListing> {
        if self.down.contains(&cluster.unwrap()) {
            bail!(Unreachable, "Socket timed out");
        }
        let row = |(job, life)| match life {
            Life::Running => format!("{job}|RUNNING|0|1|0|None|/j|\n"),
            Life::Cancelled => format!("{job}|CANCELLED|0|1|0|None|/j|\n"),
            Life::Purged => format!("{job}|RUNNING|0|1|0|None|/a/stranger|\n"),
        };
        let rows: String = self.lives.into_iter().enumerate().map(row).collect();
        Ok(SlurmListing::from_squeue(&rows.replace('|', "\x1f")))
    }

    fn account(&self, _: Option<&str>, jobs: &BTreeSet<u32>) -> Accounting {
        let row = |job| format!("{job}\x1fCANCELLED by 54321\x1f0:0\x1fsbatch /j\n");
        match (self.has_accounting, self.sacct_fails) {
            (false, _) => Accounting::Off,
            (true, true) => Accounting::Failed,
            _ => Accounting::Rows(SlurmListing::from_sacct(
                &jobs.iter().map(row).collect::<String>(),
            )),
        }
    }

    fn now(&self) -> Instant {
        self.now
    }
}

fn is_cancelled(report: &Report) -> bool {
    matches!(report, Report::Known(status) if status.phase == Phase::Ended(End::Cancelled))
}

#[test]
fn a_failed_query_ends_no_job_and_every_ended_job_is_reported() {
    cases(500, |random| {
        let mut site = Site { has_accounting: random.bool(), ..Site::new([Life::Running; 4]) };
        let (mut cache, mut purged) = (SlurmCache::default(), [None; 4]);
        for _ in 0..random.usize(..40) {
            let job = random.usize(..4);
            match (random.u8(..5), site.lives[job]) {
                (0, Life::Running) => site.lives[job] = Life::Cancelled,
                (0, Life::Cancelled) => {
                    (site.lives[job], purged[job]) = (Life::Purged, Some(site.now))
                }
                (1, _) => site.down = pick(random, &[vec![], vec![], vec!["a"], vec!["a", "b"]]),
                (2, _) => site.sacct_fails = random.bool(),
                _ => site.now += Duration::from_secs(pick(random, &[1, 10, 100])),
            }
            let jobs: Vec<usize> = (0..4).filter(|_| random.bool()).collect();
            for (&job, report) in jobs.iter().zip(site.query(&mut cache, &jobs, random.bool())) {
                if is_cancelled(&report) {
                    assert_ne!(site.lives[job], Life::Running);
                } else if report == Report::Gone {
                    let waited = site.now - purged[job].expect("it is listed");
                    assert!(
                        !site.has_accounting || site.sacct_fails && waited >= ACCOUNTING_PATIENCE
                    );
                }
            }
        }

        // Whatever sacct and the other cluster do.
        site.down.retain(|cluster| *cluster == "a");
        site.query(&mut cache, &[0, 1, 2, 3], true);
        site.now += ACCOUNTING_PATIENCE;
        let reports = site.query(&mut cache, &[0, 1, 2, 3], false);
        for job in [1, 3] {
            let has_ended = is_cancelled(&reports[job]) || reports[job] == Report::Gone;
            assert_eq!(has_ended, site.lives[job] != Life::Running, "{:?}", reports[job]);
        }
    });
}

#[test]
fn a_failing_sacct_is_waited_out_for_each_job() {
    let mut site = Site { sacct_fails: true, ..Site::new([Life::Purged; 4]) };
    let mut cache = SlurmCache::default();
    assert_eq!(site.query(&mut cache, &[0], true), [Report::Unseen]);
    site.now += ACCOUNTING_PATIENCE;
    assert_eq!(site.query(&mut cache, &[0, 2], true), [Report::Gone, Report::Unseen]);
    site.sacct_fails = false;
    assert!(is_cancelled(&site.query(&mut cache, &[2], true)[0]));
}

#[test]
fn a_cluster_that_is_down_hides_no_job_of_another() {
    let site = Site { down: vec!["a"], ..Site::new([Life::Cancelled; 4]) };
    let reports = site.query(&mut SlurmCache::default(), &[0, 1], true);
    assert!(reports[0] == Report::Unseen && is_cancelled(&reports[1]), "{reports:?}");
}
