//! A closure goes out, and its result comes back.

use anyhow::Result;
use sendoff::{State, task};
use sendoff_integration::{Bed, on_every_back_end};

on_every_back_end!(a_closure_returns_its_result);

fn a_closure_returns_its_result(bed: &Bed) -> Result<()> {
    let (a, b) = (5, 7);
    let job = bed.submit(task!([a, b], |_| Ok(a + b)))?;
    assert_eq!(job.result()?, 12);
    assert_eq!(job.state()?, State::Completed);
    Ok(())
}
