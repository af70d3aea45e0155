//! Going through many jobs, with one query of the scheduler for each page of them.

use sendoff::Handle;

use crate::{Exit, Result, Session, output};

/// This many jobs share a query of the scheduler, and are in memory at once.
pub const PAGE: usize = 10_000;

/// A job, or each item of an array.
pub fn items(job: &Handle) -> Box<dyn Iterator<Item = Handle>> {
    match job.clone() {
        Handle::Array(array) => {
            Box::new((0..).map_while(move |index| array.get(index)).map(Handle::Job))
        }
        single => Box::new(std::iter::once(single)),
    }
}

/// Gives `visit` each job with what `read` reads of it, until `visit` returns `false`.
///
/// A job that cannot be read is reported, and does not hide the others.
pub fn visit_all<T>(
    session: &Session,
    jobs: impl Iterator<Item = sendoff::Result<Handle>>,
    first_page: usize,
    mut read: impl FnMut(&Handle) -> sendoff::Result<T>,
    mut visit: impl FnMut(&Handle, T) -> Result<bool>,
) -> Result {
    let (mut jobs, mut size) = (jobs.peekable(), first_page.clamp(1, PAGE));
    let (mut exit, mut asked) = (Exit::SUCCESS, Exit::SUCCESS);
    let mut skip = |error| exit = exit.max(output::report(error));
    'pages: while jobs.peek().is_some() {
        let page: Vec<_> =
            jobs.by_ref().take(size).filter_map(|job| job.map_err(&mut skip).ok()).collect();
        asked = asked.max(session.refresh(&page)?);
        for job in &page {
            if let Ok(value) = read(job).map_err(&mut skip)
                && !visit(job, value)?
            {
                break 'pages;
            }
        }
        size = PAGE;
    }
    Ok(exit.max(asked))
}
