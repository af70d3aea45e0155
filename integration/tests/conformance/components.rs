//! Heterogeneous jobs, on the back ends that have them.

use std::time::Duration;

use anyhow::Result;
use sendoff::{Options, State, task};
use sendoff_integration::{
    Bed,
    story::{bash, reach},
    until,
};

macro_rules! on_local_and_slurm {
    ($($test:ident),*) => {$(
        mod $test {
            #[test]
            fn local() -> anyhow::Result<()> {
                super::$test(&super::Bed::new("local"))
            }

            #[test]
            #[ignore = "needs Slurm: run integration/run"]
            fn slurm() -> anyhow::Result<()> {
                super::$test(&super::Bed::new("slurm"))
            }
        }
    )*};
}

on_local_and_slurm!(ranks_know_their_component, controls_reach_every_component);

fn mixed() -> Options {
    Options::new().component(Options::new().cpus(2)).component(Options::new().tasks_per_node(2))
}

fn ranks_know_their_component(bed: &Bed) -> Result<()> {
    let mixed = bed.with(mixed());
    let job = mixed.submit(task!(|ctx| Ok((ctx.component(), ctx.rank(), ctx.world_size()))))?;
    let command = mixed.command(bash("echo $SENDOFF_COMPONENT >$SENDOFF_RESULT"))?;
    assert_eq!(job.results()?, [(0, 0, 3), (1, 1, 3), (1, 2, 3)]);
    let values: Vec<_> = command.results()?.into_iter().map(|output| output.value).collect();
    assert_eq!(values, [0, 1, 1].map(|component| Some(component.into())));

    let refusal = mixed.map_commands([bash("true"), bash("true")]).unwrap_err();
    assert!(refusal.to_string().contains("an array cannot have components"), "{refusal}");
    assert_eq!(bed.jobs().count(), 2);
    Ok(())
}

fn controls_reach_every_component(bed: &Bed) -> Result<()> {
    let options = mixed().hold(true).rank_epilog("touch $SENDOFF_ENDING.$SENDOFF_RANK");
    let script = "touch working$SENDOFF_ATTEMPT.$SENDOFF_RANK; sleep 1000";
    let job = bed.with(options).command(bash(script))?;
    let have_all = |name: &str| (0..3).all(|rank| bed.path(&format!("{name}.{rank}")).exists());
    let refusal = job.update(Options::new().cpus(1)).unwrap_err();
    assert!(refusal.to_string().contains("has components"), "{refusal}");
    job.release()?;
    until("all ranks work", || have_all("working1"));
    job.requeue_held()?;
    reach(&job, State::Held);
    assert!(have_all("requeued"));
    job.release()?;
    until("all ranks work again", || {
        // Only backfill starts such a job, and on an idle Slurm that waits for something to change.
        let _ = job.update(Options::new().timeout(Duration::from_secs(600)));
        have_all("working2")
    });
    job.cancel()?;
    assert_eq!(job.wait()?, State::Cancelled);
    assert!(have_all("cancelled"));
    Ok(())
}
