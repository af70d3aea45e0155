//! A job keeps the build that submitted it, which may know fewer options than this one, or more.

mod common;

use std::{fs, path::Path};

use anyhow::Result;
use common::{files_in, local};
use sendoff::{ErrorKind, Job, Options, State, task};
use serde_json::Value;

/// Changes a job's description, as another build would have written it.
fn rewrite<R>(job: &Job<R>, change: impl FnOnce(&mut Value)) -> Result<()> {
    let path = job.paths()?.dir.join("job.json");
    let mut description: Value = serde_json::from_slice(&fs::read(&path)?)?;
    description.as_object_mut().unwrap().remove("crc");
    change(&mut description);
    Ok(fs::write(path, description.to_string())?)
}

fn forget_option(description: &mut Value, name: &str) {
    let known = description["known_options"].as_str().unwrap_or("name hold cwd");
    description["known_options"] =
        known.split(' ').filter(|known| *known != name).collect::<Vec<_>>().join(" ").into();
}

fn mentions(dir: &Path, word: &str) -> bool {
    let has_it = |file| String::from_utf8_lossy(&fs::read(file).unwrap()).contains(word);
    files_in(dir).iter().any(has_it)
}

#[test]
fn an_option_that_the_jobs_build_lacks_is_refused_by_name() -> Result<()> {
    sendoff::init();
    let dir = tempfile::tempdir()?;
    let executor = local(dir.path());
    let job = executor.with(Options::new().hold(true)).submit(task!(|ctx| Ok(ctx.attempt())))?;
    rewrite(&job, |description| forget_option(description, "timeout"))?;
    let job = executor.attach::<u32>(job.id())?;

    let newer = || Options::new().timeout(std::time::Duration::from_secs(600));
    let update = job.update(newer());
    job.release()?;
    assert_eq!(job.result()?, 1);
    for refusal in [update, job.restart_with(newer())] {
        let error = refusal.expect_err("the option was written");
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.to_string().contains("has no option `timeout`"), "{error}");
    }
    assert!(!mentions(&job.paths()?.dir, "\"timeout\""));
    assert_eq!(job.state()?, State::Completed);

    job.restart_with(Options::new().retries(1))?;
    assert_eq!(job.result()?, 2);
    Ok(())
}

#[test]
fn a_job_with_a_newer_option_asks_for_an_upgrade() -> Result<()> {
    sendoff::init();
    let dir = tempfile::tempdir()?;
    let executor = local(dir.path());
    let job = executor.submit(task!(|_| Ok(1)))?;
    job.wait()?;
    rewrite(&job, |description| description["options"]["from_a_later_build"] = 1.into())?;
    let error = executor.attach::<u32>(job.id()).unwrap_err().to_string();
    assert!(
        error.contains("\"from_a_later_build\"") && error.contains("upgrade sendoff"),
        "{error}"
    );
    assert!(!error.contains("damaged"), "{error}");
    Ok(())
}
