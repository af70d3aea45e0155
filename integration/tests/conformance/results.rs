//! Errors of the task's own type, numbers that JSON lacks, and a stop that the task hides.

use std::fmt;

use anyhow::{Context as _, Result};
use sendoff::{Context, Failure, Value, task};
use sendoff_integration::{
    Bed, many::*, on_every_back_end, probe::assert_says, story::bash, until,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

on_every_back_end!(
    a_typed_error_comes_home,
    a_result_after_a_stop_gets_a_warning,
    nan_is_kept_apart_from_null
);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Fault {
    Diverged { step: u32 },
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl std::error::Error for Fault {}

fn diverge(_: &Context, step: u32) -> Result<()> {
    anyhow::ensure!(step > 0, "another error");
    Err(Fault::Diverged { step }).context("while fitting")
}

fn a_typed_error_comes_home(bed: &Bed) -> Result<()> {
    in_each_shape(bed, |_, executor| {
        let array = executor.map([7, 0], task!(diverge).fails_with::<Fault>())?;
        let errors = Vec::from_iter(array.results().map(Result::unwrap_err));
        assert_eq!(errors[0].downcast::<Fault>(), Some(Fault::Diverged { step: 7 }));
        assert_eq!((errors[1].downcast::<Fault>(), errors[0].downcast::<String>()), (None, None));
        assert!(
            matches!(errors[0].failure(), Some(Failure::Task { chain }) if chain[0] == "while fitting")
        );
        assert_eq!(array.get(0).unwrap().info()?.error, Some(json!({ "Diverged": { "step": 7 } })));
        Ok(())
    })
}

fn a_result_after_a_stop_gets_a_warning(bed: &Bed) -> Result<()> {
    let job = bed.submit(task!(|ctx| {
        ctx.restore::<u8>()?;
        note("started", "");
        until("it is told to stop", || ctx.interrupted());
        Ok(ctx.checkpoint(&1_u8).is_err())
    }))?;
    await_notes(bed.path("started"), 1);
    job.requeue()?;
    assert!(job.result()?);
    assert_says(&job.info()?.warning.unwrap(), &["Ok", "stop"]);
    until("the log has it", || job.stderr().unwrap().contains("fails_with"));
    Ok(())
}

fn nan_is_kept_apart_from_null(bed: &Bed) -> Result<()> {
    let expected = json!(["NaN", "Infinity", "-Infinity", null]);
    let closure = bed.submit(task!(|_| Ok([
        Some(f64::NAN),
        Some(f64::INFINITY),
        Some(f64::NEG_INFINITY),
        None
    ])))?;
    let command =
        bed.command(bash(r#"echo '[NaN, Infinity, -Infinity, null]' >"$SENDOFF_RESULT""#))?;
    assert!(closure.result()?[0].is_some_and(f64::is_nan));
    assert_eq!(bed.attach::<Value>(closure.id())?.result()?, expected);
    assert_eq!(command.result()?.value, Some(expected));
    Ok(())
}
