//! `sendoff gc`.

use std::time::Duration;

use crate::{
    Exit, Result, Session,
    output::{self, one_line},
    show,
};

#[derive(clap::Args)]
pub struct GcArgs {
    /// Remove what finished longer ago than this, with its unit, such as 7d or 12h
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = age)]
    older_than: Duration,
    /// List what would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
}

/// Refuses a bare number. It would be minutes, and a user who meant days would lose results.
fn age(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<u64>() {
        Ok(number @ 1..) => Err(format!("give it a unit, as in {number}d or {number}m")),
        _ => sendoff::parse_duration(text).map_err(|why| why.to_string()),
    }
}

impl GcArgs {
    pub fn run(self, session: &Session) -> Result {
        let (executor, age) = (session.executor()?, self.older_than);
        let garbage = if self.dry_run { executor.garbage(age)? } else { executor.gc(age)? };
        if session.json {
            return output::json(&garbage).map(|()| Exit::SUCCESS);
        }
        let kinds: [(&str, Vec<String>); 4] = [
            ("job", garbage.jobs.iter().map(ToString::to_string).collect()),
            ("abandoned job", garbage.abandoned.iter().map(ToString::to_string).collect()),
            ("key", garbage.keys),
            ("snapshot", garbage.snapshots.iter().map(|path| path.display().to_string()).collect()),
        ];
        let mut counts = Vec::new();
        for (kind, names) in kinds.iter().filter(|(_, names)| !names.is_empty()) {
            counts.push(show::counted(names.len(), kind));
            for name in names.iter().filter(|_| self.dry_run) {
                output::line(format_args!("{kind} {}", one_line(name)))?;
            }
        }
        let what = match counts.is_empty() {
            true => "nothing".into(),
            false => format!("{} ({})", counts.join(", "), show::size(garbage.bytes)),
        };
        let (remove, keep) =
            if self.dry_run { ("would remove", "keep") } else { ("removed", "kept") };
        let kept = show::counted(garbage.kept as usize, "job");
        output::line(format_args!("{remove} {what}, and {keep} {kept}")).map(|()| Exit::SUCCESS)
    }
}
