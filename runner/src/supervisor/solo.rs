//! Supervising one task's one process.

use sendoff_store::{Result, journal::Ending};

use super::{Supervisor, TICK};

pub(super) fn run(supervisor: &mut Supervisor) -> Result<Ending> {
    supervisor.processes.push(supervisor.start_process()?);
    let own = loop {
        supervisor.step(TICK);
        if let Some(ending) = supervisor.processes[0].ending() {
            break ending;
        }
    };
    let has_result = supervisor
        .unit
        .result(supervisor.brief.attempt.number, supervisor.brief.rank.rank)
        .exists();
    Ok(match supervisor.forced.take() {
        _ if has_result || own == Ending::Completed => Ending::Completed,
        Some(failure) => Ending::Failed(failure),
        None => own,
    })
}
