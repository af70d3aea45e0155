//! Finished jobs whose files are damaged, or dated by clocks that differ, through the public API.

mod common;

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use common::{PATIENCE, files_in, fixture};
use jiff::{SignedDuration, Timestamp};
use sendoff::{Event, Executor, JobId, Result, Value};

/// Each item's and rank's result or failure. What cannot be read is left out.
fn answers(folder: &Executor, id: JobId) -> Result<BTreeMap<usize, String>> {
    let array = folder.attach_array::<Value>(id)?;
    assert!(array.wait_timeout(PATIENCE)?.is_some(), "job {id} never ends");
    let _ = (array.info(), array.events(), array.inputs().count());
    let answer = |index| {
        let job = array.get(index)?;
        let _ = (job.info(), job.stdout(), job.paths());
        let results = job.results().map(|results| format!("{results:?}"));
        Some((
            index,
            results.or_else(|error| error.failure().map(ToString::to_string).ok_or(())).ok()?,
        ))
    };
    Ok((0..array.len()).filter_map(answer).collect())
}

fn ids(folder: &Executor) -> Vec<JobId> {
    folder.jobs().map(|job| job.unwrap().id()).collect()
}

fn files_of(folder: &Executor, id: JobId) -> Vec<std::path::PathBuf> {
    files_in(&sendoff_store::Folder::new(folder.folder()).unwrap().job_dir(id))
}

/// `SENDOFF_CASES` sets how many damages there are, which take the files in turn.
#[test]
fn a_damaged_file_never_changes_an_answer_or_prolongs_a_wait() {
    let (_dir, folder) = fixture(1);
    let truths: BTreeMap<_, _> =
        ids(&folder).into_iter().map(|id| (id, answers(&folder, id).unwrap())).collect();
    let files =
        truths.keys().flat_map(|id| files_of(&folder, *id).into_iter().map(|file| (*id, file)));
    let files: Vec<_> = files.filter(|(_, file)| fs::metadata(file).unwrap().len() > 0).collect();
    let count =
        std::env::var("SENDOFF_CASES").map_or(4 * files.len(), |count| count.parse().unwrap());
    let (mut random, mut refusals) = (fastrand::Rng::with_seed(1), 0);
    for (id, file) in files.iter().cycle().take(count) {
        let whole = fs::read(file).unwrap();
        let (mut damaged, at) = (whole.clone(), random.usize(..whole.len()));
        match random.u8(..12) {
            bit @ ..8 => damaged[at] ^= 1 << bit,
            _ => damaged.truncate(at),
        }
        fs::write(file, damaged).unwrap();
        let answers = answers(&folder, *id).unwrap_or_default();
        for (index, answer) in &answers {
            let is_refusal = answer.contains("is damaged");
            assert!(is_refusal || *answer == truths[id][index], "byte {at} of {file:?}: {answer}");
        }
        refusals += usize::from(answers != truths[id]);
        fs::write(file, whole).unwrap();
    }
    assert!(refusals > 0);
    println!("{count} damages to {} files, {refusals} of them noticed", files.len());
}

/// Moves every time in a record or journal, as if the host that wrote it had another clock.
fn skew(file: &Path, by: SignedDuration) {
    let shift = |text: &str| {
        let shift = |part: &str| {
            part.parse::<Timestamp>().map_or(part.to_owned(), |time| (time + by).to_string())
        };
        text.split('"').map(shift).collect::<Vec<_>>().join("\"")
    };
    match file.extension().and_then(|extension| extension.to_str()) {
        Some("json") => {
            let record: Value = sendoff_store::files::expect_json(file).unwrap();
            fs::write(file, shift(&record.to_string())).unwrap();
        }
        Some("jsonl") => {
            let lines = sendoff_store::Journal::read(file).unwrap().0;
            let text = lines.iter().map(|line| {
                sendoff_store::journal::wrap(&shift(&serde_json::to_string(line).unwrap())) + "\n"
            });
            fs::write(file, text.collect::<String>()).unwrap();
        }
        _ => {}
    }
    fs::File::open(file).unwrap().set_modified((Timestamp::now() + by).into()).unwrap();
}

/// The events of each item and worker, which are in order whatever their times.
fn stories(folder: &Executor, id: JobId) -> BTreeMap<(JobId, Option<u64>), Vec<String>> {
    let mut stories = BTreeMap::<_, Vec<_>>::new();
    for Event { job, worker, event, run, attempt, state, cause, .. } in
        folder.attach_array::<Value>(id).unwrap().events().unwrap()
    {
        stories
            .entry((job, worker))
            .or_default()
            .push(format!("{event} {run} {attempt} {state} {cause:?}"));
    }
    stories
}

#[test]
fn clocks_that_differ_change_no_answer_and_no_order_of_events() {
    let (_dir, folder) = fixture(1);
    let mut random = fastrand::Rng::with_seed(2);
    for id in ids(&folder) {
        let read = || {
            let info = folder.attach_array::<Value>(id).unwrap().info().unwrap();
            (answers(&folder, id).unwrap(), stories(&folder, id), info.state, info.attempts)
        };
        let truth = read();
        for hours in [1, 24, 24 * 365, 24 * 365 * 20] {
            for file in files_of(&folder, id) {
                skew(&file, SignedDuration::from_secs(random.i64(-hours * 3600..hours * 3600)));
            }
            assert_eq!(read(), truth, "with clocks up to {hours} h apart");
        }
    }
}

#[test]
fn gc_goes_by_the_folders_clock_and_keeps_what_is_dated_ahead() -> Result<()> {
    let (dir, folder) = fixture(1);
    let (day, century) = (Duration::from_secs(86_400), SignedDuration::from_hours(24 * 36_500));
    let date = |name, time| {
        let job = folder.attach::<Value>(folder.find(name)?.id())?;
        fs::File::open(job.paths()?.dir).and_then(|dir| dir.set_modified(time)).unwrap();
        Result::<_>::Ok(job.id())
    };
    let records = files_in(dir.path()).into_iter().filter(|file| file.ends_with("outcome.1.json"));
    records.for_each(|file| skew(&file, -century / 4));
    let old = date("closure", SystemTime::now() - 3 * day)?;
    date("failed", SystemTime::now() + 3 * day)?;
    assert_eq!(folder.gc(day)?.jobs, [old]);
    Ok(())
}
