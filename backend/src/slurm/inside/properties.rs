//! Verdicts on a model of the controller, whose rows are those that real ones print.

use sendoff_testing::{Rng, cases, fuzz, pick};

use super::*;

/// One job, from the start of an attempt.
#[derive(Debug)]
struct Controller {
    now: u64,
    /// What the job's state is under its COMPLETING.
    state: &'static str,
    reason: &'static str,
    restarts: u32,
    preempt_time: Option<u64>,
    end_time: u64,
    grace: u64,
    preemption_requeues: bool,
    truth: AllocationState,
}

impl Controller {
    fn new(random: &mut Rng, restarts: u32) -> Self {
        Self {
            now: 100,
            state: "RUNNING",
            reason: "None",
            restarts,
            preempt_time: None,
            end_time: 100 + pick(random, &[3, 900]),
            grace: pick(random, &[0, 1, 5]),
            preemption_requeues: random.bool(),
            truth: AllocationState::Running,
        }
    }

    fn end(&mut self, state: &'static str, truth: AllocationState) {
        (self.state, self.end_time, self.truth) = (state, self.now, truth);
        self.restarts += u32::from(state == "PENDING");
    }

    fn end_preemption(&mut self) {
        self.preempt_time = Some(self.now);
        match self.preemption_requeues {
            true => self.end("PENDING", AllocationState::Requeueing(Cause::Preempted)),
            false => self.end("PREEMPTED", AllocationState::Ending(Cause::Preempted)),
        }
    }

    fn step(&mut self, random: &mut Rng) {
        match (random.u8(..10), self.state) {
            (0..2, "RUNNING") if self.truth == AllocationState::Running => {
                (self.preempt_time, self.end_time) = (Some(self.now), self.now + self.grace);
                self.truth = AllocationState::Notice;
            }
            (2, "RUNNING") => self.end("CANCELLED", AllocationState::Ending(Cause::Cancelled)),
            (3, "RUNNING") => {
                let cause = self.preempt_time.map_or(Cause::Requeued, |_| Cause::Preempted);
                self.end("PENDING", AllocationState::Requeueing(cause));
            }
            (4, "RUNNING") if self.truth == AllocationState::Running => {
                self.reason = "NodeDown";
                self.end("NODE_FAIL", AllocationState::Ending(Cause::NodeFailure));
            }
            _ => self.now += random.u64(..3),
        }
        if self.state == "RUNNING" && self.now >= self.end_time {
            if self.truth == AllocationState::Notice {
                return self.end_preemption();
            }
            self.reason = "TimeLimit";
            self.end("TIMEOUT", AllocationState::Ending(Cause::TimeLimit));
        }
    }

    fn row(&self, random: &mut Rng) -> String {
        let Self { reason, restarts, end_time, .. } = self;
        let state = match self.state {
            "RUNNING" => pick(random, &["RUNNING", "SIGNALING", "SUSPENDED", "NEVER_SEEN"]),
            state => pick(random, &["COMPLETING", "COMPLETING", state]),
        };
        let preempt_time = self.preempt_time.map_or("N/A".into(), |time| time.to_string());
        format!("{state}|{reason}|{restarts}|{preempt_time}|{end_time}|15:00|1:00|")
            .replace('|', "\x1f")
    }
}

#[test]
fn the_verdict_is_what_the_controller_did() {
    cases(2000, |random| {
        let restarts = random.u32(..3);
        let (mut controller, noticed) = (Controller::new(random, restarts), OnceLock::new());
        let order_was_sent_again = random.bool();
        for _ in 0..12 {
            controller.step(random);
            // Nothing asked, or the query failed.
            if random.bool() {
                continue;
            }
            let row = controller.row(random);
            let is_plain = controller.state == "CANCELLED" || order_was_sent_again;
            match status_of(&row, restarts, &noticed, &|| is_plain).unwrap().state {
                AllocationState::Undecided => {
                    assert!(is_plain && controller.preempt_time == Some(controller.end_time))
                }
                told => assert_eq!(told, controller.truth, "{controller:?}"),
            }
        }
    });
}

#[test]
fn fuzz_the_row_of_a_job() {
    let rows = [
        "RUNNING|None|1|N/A|900|1-00:00:00|59:58|",
        "COMPLETING|TimeLimit|1|105|105|1:00|INVALID|",
        "CANCELLED|BeginTime|2|100|NONE|UNLIMITED|NOT_SET|",
    ];
    fuzz(&rows.map(|row| row.replace('|', "\x1f")), 0, |row| {
        let found = status_of(row, 1, &OnceLock::new(), &|| false);
        if let Some(AllocationStatus { state, .. }) =
            found.filter(|_| row.starts_with("CANCELLED\x1f"))
        {
            assert_eq!(state, AllocationState::Ending(Cause::Cancelled));
        }
    });
}

#[test]
fn fuzz_the_variables_of_a_rank() {
    let samples = [
        "JOB_ID=9 ARRAY_JOB_ID=7 ARRAY_TASK_ID=3 RESTART_COUNT=2 SLURMD_NODENAME=n2 STEP_NODELIST=n[1-2] \
         PROCID=3 LOCALID=1 NODEID=1 STEP_NUM_TASKS=4 STEP_TASKS_PER_NODE=2(x2)",
        "JOB_ID=9 STEP_NODELIST=n[1-2],w1 JOB_NODELIST_HET_GROUP_0=w1 JOB_NODELIST_HET_GROUP_1=n[1-2] \
         PROCID=0 LOCALID=0 NODEID=0 STEP_NUM_TASKS=5 STEP_TASKS_PER_NODE=2(x2),1 SLURMD_NODENAME=w1",
    ];
    fuzz(&samples, 2 * hosts::tests::ALLOWANCE, |env| match super::tests::seated(env) {
        Ok(rank_info) => {
            assert!(
                parse::SlurmId::parse(&rank_info.id.id).is_some() && !rank_info.hosts.is_empty()
            )
        }
        Err(refusal) => assert!(refusal.to_string().starts_with("SLURM_"), "{refusal}"),
    });
}
