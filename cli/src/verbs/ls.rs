//! `sendoff ls`.

use sendoff::{Handle, Info, State};

use crate::{
    Exit, Result, Session,
    listing::{PAGE, items, visit_all},
    output,
    parameters::ItemLabels,
    show, table,
};

#[derive(clap::Args)]
pub struct LsArgs {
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
    #[arg(short, long, value_name = "STATES", value_delimiter = ',', value_parser = show::by_name::<State>)]
    state: Vec<State>,
}

impl LsArgs {
    pub fn run(self, session: &Session) -> Result {
        let executor = session.executor()?;
        let jobs: Box<dyn Iterator<Item = _>> = match &self.array {
            Some(id) => Box::new(items(&executor.find(id)?).map(Ok)),
            None => Box::new(executor.jobs()),
        };
        let limit = if self.all { usize::MAX } else { self.limit };
        let first_page = if self.state.is_empty() { limit.saturating_add(1) } else { PAGE / 10 };
        let (mut rows, mut matches, mut labels) =
            (Vec::new(), 0, ItemLabels::new(executor.clone()));
        let exit = visit_all(session, jobs, first_page, Handle::info, |_, info| {
            if self.state.is_empty() || self.state.contains(&info.state) {
                matches += 1;
                match (matches <= limit, session.json) {
                    (true, true) => output::json(&info)?,
                    (true, false) => rows.push(row(&info, labels.get(info.id))),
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

/// `label` has an item's parameters.
pub fn row(info: &Info, label: Option<String>) -> [String; 6] {
    // The items of an array share its name, and may differ in their commands.
    let own = info.command.as_ref().filter(|_| info.id.index().is_some());
    let title = label.or(own.map(show::command)).unwrap_or_else(|| show::title(info));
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
