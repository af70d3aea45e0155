//! `sendoff ls`.

use sendoff::{Handle, Info, State};

use crate::{
    exit::{Error, Exit, Result},
    output,
    session::Session,
    show::{self, table},
};

/// So many jobs share a query of the scheduler, and are in memory at once.
const PAGE: usize = 10_000;

#[derive(clap::Args)]
pub struct Ls {
    /// An array, whose items are listed instead
    #[arg(value_name = "ID")]
    array: Option<String>,
    /// How many to list
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    limit: usize,
    /// List all
    #[arg(short, long, conflicts_with = "limit")]
    all: bool,
    /// Only those in these states, such as pending,running
    #[arg(short, long, value_name = "STATES", value_delimiter = ',', value_parser = super::by_name::<State>)]
    state: Vec<State>,
}

/// A job, or each item of an array.
pub fn items(job: &Handle) -> Box<dyn Iterator<Item = Handle>> {
    match job.clone() {
        Handle::Array(array) => {
            Box::new((0..).map_while(move |index| array.get(index)).map(Handle::Job))
        }
        single => Box::new(std::iter::once(single)),
    }
}

/// Gives `visit` what is known of each job, until it has had enough.
///
/// A job that cannot be read is reported, and does not hide the others.
pub fn survey(
    session: &Session,
    jobs: impl Iterator<Item = sendoff::Result<Handle>>,
    first_page: usize,
    mut visit: impl FnMut(&Handle, Info) -> Result<bool>,
) -> Result {
    let (mut jobs, mut exit, mut size) =
        (jobs.peekable(), Exit::SUCCESS, first_page.clamp(1, PAGE));
    let mut skip = |error: sendoff::Error| exit = exit.max(Error::from(error).report());
    let mut asked = Exit::SUCCESS;
    'pages: while jobs.peek().is_some() {
        let page: Vec<_> =
            jobs.by_ref().take(size).filter_map(|job| job.map_err(&mut skip).ok()).collect();
        asked = asked.max(session.refresh(&page)?);
        for job in &page {
            if let Ok(info) = job.info().map_err(&mut skip)
                && !visit(job, info)?
            {
                break 'pages;
            }
        }
        size = PAGE;
    }
    Ok(exit.max(asked))
}

impl Ls {
    pub fn run(self, session: &Session) -> Result {
        let executor = session.executor()?;
        let jobs: Box<dyn Iterator<Item = _>> = match &self.array {
            Some(id) => Box::new(items(&executor.find(id)?).map(Ok)),
            None => Box::new(executor.jobs()),
        };
        let limit = if self.all { usize::MAX } else { self.limit };
        let first_page = if self.state.is_empty() { limit.saturating_add(1) } else { PAGE / 10 };
        let (mut rows, mut matches) = (Vec::new(), 0);
        let exit = survey(session, jobs, first_page, |_, info| {
            if self.state.is_empty() || self.state.contains(&info.state) {
                matches += 1;
                match (matches <= limit, session.json) {
                    (true, true) => output::json(&info)?,
                    (true, false) => rows.push(row(&info)),
                    (false, _) => return Ok(false),
                }
            }
            Ok(true)
        })?;
        if !rows.is_empty() {
            print(&rows)?;
        }
        if matches == 0 && exit == Exit::SUCCESS {
            let which = if self.state.is_empty() { "" } else { "such " };
            log::info!("there are no {which}jobs in {}", executor.folder().display());
        } else if matches > limit {
            log::info!("there are more; --all lists them");
        }
        Ok(exit)
    }
}

pub fn print(rows: &[[String; 6]]) -> Result<()> {
    table::print(["ID", "NAME", "STATE", "SUBMITTED", "TIME", "NOTE"], rows, &[1, 5])
}

pub fn row(info: &Info) -> [String; 6] {
    // The items of an array share its name, and differ in their commands.
    let own = info.command.as_ref().filter(|_| info.id.index().is_some());
    let title = own.map_or_else(|| show::title(info), show::command);
    let mut note = show::note(info);
    if info.counts.is_none() && info.attempts > 1 {
        note =
            format!("attempt {}{}{note}", info.attempts, if note.is_empty() { "" } else { ": " });
    }
    [
        info.id.to_string(),
        if title.is_empty() { "-".into() } else { console::truncate_str(&title, 60, "…").into() },
        show::state(info.state),
        show::time(info.submitted).get(5..16).unwrap_or("-").into(),
        show::elapsed(info).map_or("-".into(), show::span),
        note,
    ]
}
