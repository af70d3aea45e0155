//! Acting on a back end's column of the table: what it refuses, ignores, and lets an update change.

use std::{collections::BTreeSet, sync::Mutex};

use sendoff_store::{Result, err, lock};

use crate::{BackendColumn, NO_REQUEUE, OPTIONS, Settings, Support, table::TITLES};

impl BackendColumn {
    /// What messages call the back end.
    pub fn title(self) -> &'static str {
        TITLES[self as usize]
    }

    /// Those of `names` whose entry in this column is one of `wanted`.
    fn select(self, names: &[&str], wanted: &[Support]) -> Vec<&'static str> {
        let rows = OPTIONS.iter().filter(|row| wanted.contains(&row.support[self as usize]));
        rows.map(|row| row.name).filter(|name| names.contains(name)).collect()
    }

    /// The options that the back end would ignore with a notice. An error names those it refuses.
    pub fn ignored(self, settings: &Settings) -> Result<Vec<&'static str>> {
        let asked = requests(settings);
        let refuse = |support, remedy| {
            let names = self.select(&asked, &[support]);
            let (options, them) = match names.len() {
                0 => return Ok(()),
                1 => ("option", "it"),
                _ => ("options", "them"),
            };
            let (title, names) = (self.title(), names.join(", "));
            Err(err!("{title} cannot honour the {options} {names}; unset {them}, or {remedy}"))
        };
        refuse(Support::Forbid, "choose another executor")?;
        if settings.ignore_unsupported != Some(true) {
            refuse(Support::Refuse, "set ignore_unsupported")?;
        }
        Ok(self.select(&asked, &[Support::Ignore, Support::Refuse]))
    }

    /// Refuses what the back end refuses. Of each option that it ignores, a process hears once.
    pub fn accept(self, settings: &Settings) -> Result<()> {
        static TOLD: Mutex<BTreeSet<(BackendColumn, String)>> = Mutex::new(BTreeSet::new());
        let in_full = |name: &str| match name {
            "sbatch" => {
                let named = settings.sbatch.iter().flatten().map(|(name, _)| name);
                let named = named.filter(|name| *name != NO_REQUEUE);
                named.fold(name.to_owned(), |all, name| format!("{all} --{name}"))
            }
            _ => name.to_owned(),
        };
        let mut names: Vec<String> = self.ignored(settings)?.into_iter().map(in_full).collect();
        names.retain(|name| lock(&TOLD).insert((self, name.clone())));
        if !names.is_empty() {
            let (title, names) = (self.title(), names.join(", "));
            sendoff_store::warn!("{title} cannot honour, and so ignores: {names}");
        }
        Ok(())
    }

    /// The options in `changes` that the back end cannot change in a job that waits.
    pub fn not_updatable(self, changes: &Settings) -> Vec<&'static str> {
        use Support::*;
        self.select(&changes.names(), &[Honour, Unused, Refuse, Forbid])
    }
}

/// The options with which a job or one of its components asks for something.
fn requests(settings: &Settings) -> Vec<&'static str> {
    let mut asked = settings.clone();
    // An empty list only takes back an earlier request.
    asked.licenses.take_if(|list| list.is_empty());
    asked.srun_args.take_if(|list| list.is_empty());
    asked.qsub_args.take_if(|list| list.is_empty());
    asked.components.take_if(|list| list.is_empty());
    // Every back end either obeys this one or never requeues.
    asked.sbatch.take_if(|named| named.keys().all(|name| name == NO_REQUEUE));
    let of_components = settings.components.iter().flatten().flat_map(requests);
    asked.names().into_iter().chain(of_components).collect()
}

#[cfg(test)]
mod tests {
    use super::{BackendColumn::*, *};
    use crate::{Memory, Options};

    #[test]
    fn each_column_refuses_or_ignores_by_name() {
        let new = Options::new;
        let memory = || new().memory(Memory::gib(1)).qos("high");
        for (column, options, answer) in [
            (Slurm, memory(), Ok("")),
            (Local, memory(), Ok("qos")),
            (Local, new().component(new().gpus(1)).sbatch(NO_REQUEUE, ""), Ok("gpus")),
            (Inline, memory(), Ok("")),
            (Inline, new().node_prolog("x").ignore_unsupported(true), Err("option node_prolog;")),
            (Flux, memory(), Err("the options memory, qos; unset them, or set ignore_unsupported")),
            (Flux, memory().ignore_unsupported(true), Ok("memory, qos")),
            (Flux, new().licenses([]).srun_args([""; 0]), Ok("")),
        ] {
            match (column.ignored(&options.into()), answer) {
                (Ok(names), Ok(expected)) => assert_eq!(names.join(", "), expected),
                (Err(why), Err(words)) => assert!(why.to_string().contains(words), "{why}"),
                (found, _) => panic!("{column:?}: {found:?}"),
            }
        }
    }

    #[test]
    fn an_update_may_change_what_is_updatable_or_ignored() {
        let changes: Settings = Options::new().partition("a").cpus(2).retries(1).into();
        assert_eq!(Slurm.not_updatable(&changes), ["cpus", "retries"]);
        assert_eq!(Local.not_updatable(&changes), ["retries"]);
    }
}
