//! `max_memory` and `max_timeout`.

use std::{hint::black_box, time::Duration};

use anyhow::Result;
use sendoff::{Event, Failure, JobId, MapTask, Memory, Options, task};
use sendoff_integration::{
    Bed,
    many::*,
    on_every_back_end,
    probe::{assert_says, refusal},
    until,
};

on_every_back_end!(a_time_limit_doubles_with_no_submitter, memory_doubles_with_no_submitter);

/// Submits from a process that has ended when this returns.
fn submit_and_leave(
    bed: &Bed,
    name: &str,
    options: Options,
    inputs: [u64; 2],
    is_memory: bool,
) -> Result<JobId> {
    let recipe = (bed.name().to_owned(), options);
    let submit = task!([recipe, name = name.to_owned(), inputs, is_memory], |_| {
        Ok(executor_of(&recipe).map(inputs, needing(name, is_memory))?.id())
    });
    Ok(other_process(bed).submit(submit)?.result()?)
}

/// Takes as many mebibytes or attempts as its input says, and then notes that in the file `name`.
fn needing(name: String, is_memory: bool) -> MapTask<u64, u32> {
    task!([name, is_memory], |ctx, need: u64| {
        let held = black_box(vec![1_u8; if is_memory { (need as usize) << 20 } else { 0 }]);
        let attempts = if is_memory { 1 + (need / 60).min(2) } else { need };
        until("it runs out", || u64::from(ctx.attempt()) >= attempts);
        note(&name, held.len());
        Ok(ctx.attempt())
    })
}

fn reasons(events: Vec<Event>) -> String {
    Vec::from_iter(events.into_iter().filter_map(|event| event.reason)).join("; ")
}

fn a_time_limit_doubles_with_no_submitter(bed: &Bed) -> Result<()> {
    in_each_shape(bed, |name, executor| {
        let seconds = Duration::from_secs;
        let options = executor.options().timeout(seconds(3)).max_timeout(seconds(6));
        let id = submit_and_leave(bed, &name, options, [2, 99], false)?;
        await_notes(bed.path(&name), 1);
        let array = bed.attach_array::<u32>(id)?;
        let [enough, never] = [0, 1].map(|index| array.get(index).unwrap());
        assert_eq!(enough.result()?, 2);
        assert_eq!(failure_of(never.result()), Failure::TimedOut);
        assert_says(&reasons(array.events()?), &["time limit, and tries again with 6s"]);
        Ok(())
    })
}

fn memory_doubles_with_no_submitter(bed: &Bed) -> Result<()> {
    let options = Options::new().memory(Memory::mib(50)).max_memory(Memory::mib(200));
    if bed.name() == "flux" {
        assert_says(
            &refusal(bed.with(options.ignore_unsupported(false)).command(["true"])),
            &["memory"],
        );
        return Ok(());
    }
    in_each_shape(bed, |name, executor| {
        let slots = if name == "packed" { options.clone().slots(1) } else { options.clone() };
        let id = submit_and_leave(bed, &name, executor.options().merge(slots), [120, 1], true)?;
        await_notes(bed.path(&name), 2);
        let array = bed.attach_array::<u32>(id)?;
        assert_eq!(array.results().collect::<Result<Vec<_>, _>>()?, [3, 1]);
        assert_says(&reasons(array.events()?), &["100M", "200M"]);
        Ok(())
    })
}

#[test]
fn a_job_that_needs_more_than_the_most_fails() -> Result<()> {
    let bed = Bed::new("local");
    let options = Options::new().memory(Memory::mib(30)).max_memory(Memory::mib(40));
    let job = bed.with(options).map([150], needing("ran".into(), true))?.get(0).unwrap();
    assert_eq!((failure_of(job.result()), job.info()?.attempts), (Failure::OutOfMemory, 2));
    assert_says(
        &refusal(bed.with(Options::new().max_memory(Memory::gib(1))).command(["true"])),
        &["set memory"],
    );
    Ok(())
}
