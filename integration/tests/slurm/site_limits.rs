//! Arrays that are too large for the site.

mod admin {
    use std::time::Duration;

    use anyhow::Result;
    use sendoff::{Executor, Failure, Handle, Options, State, task};
    use sendoff_integration::{Bed, many::*, slurm, until, until_some};
    use sendoff_lab::{Description, TemporaryCluster};

    #[test]
    #[ignore = "needs Slurm: run integration/run"]
    fn an_array_is_split_and_max_running_holds_across_its_parts() -> Result<()> {
        let bed = Bed::new("slurm");
        let config = slurm(&["scontrol", "show", "config"]);
        let line = config.lines().find(|line| line.starts_with("MaxArraySize")).unwrap();
        let most: usize = line.rsplit(' ').next().unwrap().parse()?;
        let task = task!(|_, n: usize| {
            note("running", 1);
            await_notes("gate", 1);
            note("running", -1);
            Ok(n)
        });
        let array = bed.with(Options::new().max_running(12)).map(0..most + 3, task)?;
        await_notes(bed.path("running"), 12);
        let last = array.get(most + 2).unwrap();
        until("the second part waits its turn", || {
            last.info().unwrap().reason.as_deref() == Some("Dependency")
        });
        assert!(last.scheduler_id()?.unwrap().ends_with("_2"));

        note(bed.path("gate"), "");
        assert!(array.results().map(Result::unwrap).eq(0..most + 3));
        let running = notes(bed.path("running")).into_iter().scan(0, |running, change| {
            *running += change.parse::<i32>().unwrap();
            Some(*running)
        });
        assert_eq!(running.max(), Some(12));
        Ok(())
    }

    #[test]
    #[ignore = "needs Slurm: run integration/run"]
    fn at_a_submit_limit_submission_waits_and_goes_on() -> Result<()> {
        // Local, so that this process never asks the wrong cluster about these jobs.
        let bed = Bed::new("local");
        // A cluster of its own, since a full queue would stall all other tests.
        let small = Description::standard().with_setting("MaxJobCount=8");
        let cluster = TemporaryCluster::start(&small.with_setting("MinJobAge=2"))?;
        let conf = cluster.slurm_conf();
        let there = bed.with(Options::new().env("SLURM_CONF", conf.to_string_lossy()));
        Ok(there.submit(task!(|_| fill_the_queue()))?.result()?)
    }

    fn fill_the_queue() -> Result<()> {
        let executor = Executor::slurm("small")?;
        let held = executor.with(Options::new().hold(true)).with_key("many");
        let submission = std::thread::spawn(move || held.map(0..11, task!(|_, n: u32| Ok(n))));
        let Handle::Array(array) = until_some("it is visible", || executor.find("many").ok())
        else {
            anyhow::bail!("it is no array");
        };
        let item = |index| array.get(index).unwrap();
        until("a part is queued", || item(5).scheduler_id().unwrap().is_some());

        // There is room for two at the most, and held jobs make none.
        let impatient = Options::new().hold(true).max_pending(Duration::from_secs(1));
        let expired = executor.with(impatient).map_commands([["true"]; 4])?;
        assert_eq!(
            expired.results().map(failure_of).collect::<Vec<_>>(),
            vec![Failure::PendingTooLong; 4]
        );
        assert!(!submission.is_finished() && item(10).scheduler_id()?.is_none());

        // Controls reach the items that Slurm does not have yet.
        item(8).cancel()?;
        array.update(Options::new().comment("updated"))?;
        array.release()?;
        item(10).hold()?;
        let typed = submission.join().unwrap()?;
        let last = item(10).scheduler_id()?.unwrap();
        assert_eq!(slurm(&["squeue", "-h", "-j", &last, "-o", "%k %r"]), "updated JobHeldUser");
        assert_eq!(item(10).state()?, State::Held);
        item(10).release()?;
        let results: Vec<_> = typed.results().map(Result::ok).collect();
        assert_eq!(results, (0..11).map(|n| (n != 8).then_some(n)).collect::<Vec<_>>());
        Ok(())
    }
}
