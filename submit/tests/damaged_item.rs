//! One item's damaged files are that item's error, and no other's.

mod common;

use std::fs;

use anyhow::Result;
use common::{PATIENCE, await_quiet, local, until};
use sendoff::{Array, Command, ErrorKind, Failure, Output, State};
use tempfile::TempDir;

/// Three running items, of which the first has a damaged record. Each then runs its script once
/// the file `gate.INDEX` exists.
fn with_a_damaged_item(scripts: [&str; 3]) -> Result<(TempDir, Array<Output>)> {
    sendoff::init();
    let dir = tempfile::tempdir()?;
    let gated = |script| {
        let wait =
            "touch running.$SENDOFF_INDEX; until test -e gate.$SENDOFF_INDEX; do sleep 0.05; done";
        Command::new("sh").args(["-c", &format!("{wait}; {script}")])
    };
    let array = local(dir.path()).map_commands(scripts.map(gated))?;
    until("all run", || (0..3).all(|item| dir.path().join(format!("running.{item}")).exists()));
    fs::write(array.get(0).unwrap().paths()?.dir.join("attempt.1.json"), "{")?;
    let array = local(dir.path()).attach_array(array.id())?;
    Ok((dir, array))
}

#[test]
fn the_other_items_are_still_reconciled_and_awaited() -> Result<()> {
    // The second item kills its supervisor, so only a watcher can give it an outcome.
    let (dir, array) = with_a_damaged_item(["true", "kill -KILL $PPID", "true"])?;
    let [damaged, killed, healthy] = [0, 1, 2].map(|item| array.get(item).unwrap());

    let error = damaged.wait_timeout(PATIENCE).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Data && error.to_string().contains("attempt.1.json"),
        "{error}"
    );
    assert_eq!(healthy.state()?, State::Running);

    fs::write(dir.path().join("gate.1"), "")?;
    assert_eq!(killed.wait_timeout(PATIENCE)?, Some(State::Failed));
    assert_eq!(killed.result().unwrap_err().failure(), Some(&Failure::Signal { signal: 9 }));

    fs::write(dir.path().join("gate.2"), "")?;
    let kinds = array.results().map(|result| result.err().map(|error| error.kind()));
    assert_eq!(kinds.collect::<Vec<_>>(), [Some(ErrorKind::Data), Some(ErrorKind::Failed), None]);
    fs::write(dir.path().join("gate.0"), "")?;
    await_quiet(dir.path());
    Ok(())
}

#[test]
fn a_cancel_stops_every_item_and_then_names_the_damage() -> Result<()> {
    let (dir, array) = with_a_damaged_item(["true"; 3])?;
    let error = array.cancel().unwrap_err();
    assert!(error.to_string().contains("attempt.1.json"), "{error}");
    await_quiet(dir.path());
    for item in [1, 2] {
        assert_eq!(array.get(item).unwrap().state()?, State::Cancelled);
    }
    Ok(())
}
