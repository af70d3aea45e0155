//! A job of higher priority takes the node.

use std::{thread::sleep, time::Duration};

use anyhow::Result;
use sendoff::{Cause, EventKind, State, task};
use sendoff_integration::{Bed, Nodes, until};

#[test]
#[ignore = "needs Slurm: run integration/run"]
fn resumes_from_its_checkpoint() -> Result<()> {
    let bed = Bed::new("slurm");
    let node = Nodes::take(1);
    let (working, gate) = (bed.path("working"), bed.path("gate"));
    let low = bed.with(node.low()).submit(task!([working = working.clone()], |ctx| {
        let (mut step, mut sum): (u64, u64) = ctx.restore()?.unwrap_or_default();
        let first = step;
        while ctx.attempt() == 1 || step < first + 10 {
            (step, sum) = (step + 1, sum + step);
            std::fs::write(&working, "")?;
            ctx.checkpoint(&(step, sum))?;
            sleep(Duration::from_millis(50));
        }
        Ok((first, step, sum))
    }))?;
    until("the first job works", || working.exists());

    let high = bed.with(node.high()).submit(task!([gate = gate.clone()], |_| {
        until("the gate opens", || gate.exists());
        Ok("high")
    }))?;
    until("the second job runs", || high.state().unwrap() == State::Running);
    assert_eq!(low.state()?, State::Pending);
    let interruptions: Vec<_> =
        low.events()?.into_iter().filter(|event| event.event == EventKind::Interrupt).collect();
    assert_eq!(
        interruptions.iter().map(|event| event.cause).collect::<Vec<_>>(),
        [Some(Cause::Preempted)]
    );
    assert_eq!(low.stderr()?.matches("was interrupted: preempted").count(), 1);

    std::fs::write(gate, "")?;
    assert_eq!(bed.attach::<String>(high.id())?.result()?, "high");
    let (first, steps, sum) = low.result()?;
    assert!(first > 0, "it started over");
    assert_eq!((sum, low.info()?.attempts), ((0..steps).sum(), 2));
    Ok(())
}
