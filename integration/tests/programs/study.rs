//! The example study through a preemption, fifty more points, a fixed bug and a pruned trial.

use std::{collections::BTreeSet, process::Command};

use sendoff::{Cause, Failure, State, TestContext};
use sendoff_integration::{Bed, Nodes, many::failure_of, until, until_some};

use crate::{
    network::spirals,
    stages::{self, Trial},
};

/// Each stage prints a line as it starts. These are read from the files, so nothing that is reused counts twice.
struct Ledger<'a>(&'a Bed, Vec<String>);

impl Ledger<'_> {
    fn all(&self) -> Vec<String> {
        let mut grep = Command::new("grep");
        grep.args(["-rhE", "--include=*stdout.log", "^(preparing|training|scoring|picking)"]);
        let found = grep.arg(self.0.folder().join("jobs")).output().unwrap().stdout;
        String::from_utf8(found).unwrap().lines().map(String::from).collect()
    }

    /// The lines since the last call, sorted.
    fn news(&mut self) -> Vec<String> {
        let mut all = self.all();
        for old in &self.1 {
            all.remove(all.iter().position(|line| line == old).unwrap());
        }
        self.1.extend_from_slice(&all);
        all.sort();
        all
    }
}

fn lines(trained: &[(Trial, u64)], picked_from: usize) -> Vec<String> {
    let both = |(trial, epoch): &(Trial, u64)| {
        [format!("training {trial:?} from epoch {epoch}"), format!("scoring {trial:?}")]
    };
    let mut lines = Vec::from_iter(
        trained.iter().flat_map(both).chain([format!("picking from {picked_from}")]),
    );
    lines.sort();
    lines
}

on_slurm! {
    fn a_study_grows_and_nothing_else_runs_again() {
        let (bed, node) = (Bed::new("slurm"), Nodes::take(1));
        let (executor, mut ledger) = (bed.with(node.low()), Ledger(&bed, Vec::new()));
        // This one is sure to be running when the node is taken.
        let endless = Trial { width: 16, rate: 1e-9, epochs: u64::MAX };
        let trials = |count| Vec::from_iter([endless].into_iter().chain((0..count).map(Trial::number)));

        let first = stages::submit::<true>(&executor, trials(6))?;
        let slow = first.fits.get(0).unwrap();
        until("the others have ended", || first.fits.counts().is_ok_and(|it| it.completed + it.failed == 6));
        until("its curve shows", || !slow.metrics().unwrap().is_empty());
        crate::preempt(&bed, &node)?;
        let resumed_at: usize = until_some("it has resumed", || {
            slow.stdout().unwrap().lines().nth(1)?.rsplit(' ').next()?.parse().ok()
        });
        until("its curve goes on", || slow.metrics().unwrap().len() > resumed_at);
        slow.prune()?;
        assert!(matches!(failure_of(first.best.result()), Failure::Dependency { .. }));
        assert_eq!((first.fits.wait()?, slow.state()?), (State::Failed, State::Pruned));
        assert!(resumed_at > 0 && first.fits.events()?.iter().any(|it| it.cause == Some(Cause::Preempted)));
        let steps = Vec::from_iter(slow.metrics()?.iter().map(|record| record.get("step").unwrap() as usize));
        assert!(steps.iter().copied().eq(1..=steps.len()), "a step is missing or repeated");

        // The first run's scores may still be under way, so the two runs are added up.
        let second = stages::submit::<false>(&executor, trials(6))?;
        second.best.result()?;
        let (narrow, all): (Vec<_>, Vec<_>) = ([0, 3].map(Trial::number).into(), (0..6).map(Trial::number).collect());
        let mut expected = lines(&Vec::from_iter(all.iter().map(|trial| (*trial, 0))), 7);
        expected.extend(narrow.iter().map(|trial| format!("training {trial:?} from epoch 100")));
        expected.extend([0, resumed_at].map(|epoch| format!("training {endless:?} from epoch {epoch}")));
        expected.push("preparing".into());
        expected.sort();
        assert_eq!(ledger.news(), expected);
        let unbroken = stages::train(&*TestContext::new()?, spirals(1, 200), narrow[0], false)?;
        let mended = second.fits.get(1).unwrap().result()?.1;
        assert_eq!(serde_json::to_value(mended)?, serde_json::to_value(unbroken)?);

        let third = stages::submit::<false>(&executor, trials(56))?;
        let best = third.best.result()?;
        let added = Vec::from_iter((6..56).map(|number| (Trial::number(number), 0)));
        assert_eq!(BTreeSet::from_iter(lines(&added, 57)).len(), 101, "two trials are alike");
        assert_eq!(ledger.news(), lines(&added, 57));
        assert!(best.accuracy >= second.best.result()?.accuracy && best.accuracy > 0.9, "{best:?}");

        assert_eq!(stages::submit::<false>(&executor, trials(56))?.best.result()?, best);
        assert_eq!(ledger.news(), [""; 0]);
        Ok(())
    }
}
