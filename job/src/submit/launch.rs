//! Describing a part of a batch to the back end, which makes a script of it.

use std::{ops::Range, path::Path};

use sendoff_backend::Launch;
use sendoff_store::{JobDir, Result, bail, job_dir};

use crate::{Batch, StoredJob, environment};

/// The role that a job's script starts the program in. The arguments that follow it are read by
/// the job's own build, which may be older than this one, so they never change.
pub const SUPERVISOR_ROLE: &str = "supervisor";

/// Stands for a part's first position where the scheduler knows the units by their own numbers.
const BY_NUMBER: &str = "numbered";

impl StoredJob {
    /// The unit that a scheduler job is for, given its script's `first` and its own `slot`.
    pub fn unit_in_slot(&self, batch: &Batch, first: &str, slot: u64) -> Option<u64> {
        match first {
            BY_NUMBER => self.numbers.as_ref()?.item_with(slot),
            _ => batch.units.get(first.parse::<u64>().ok()?.checked_add(slot)?),
        }
    }

    /// The numbers of these units, if the scheduler can give them to its elements.
    fn element_numbers(&self, batch: &Batch, positions: Range<u64>) -> Result<Option<Vec<u64>>> {
        if self.numbers.is_none() || self.is_packed() || !batch.is_array {
            return Ok(None);
        }
        let numbers: Vec<u64> =
            batch.units_at(positions).map(|unit| self.number_of(unit)).collect();
        let end = self.backend.element_numbers_end()?;
        Ok(numbers.iter().all(|number| *number < end).then_some(numbers))
    }

    /// The script for these positions of a batch, relative to the job's folder.
    pub(super) fn script_file(&self, batch: &Batch, positions: &Range<u64>) -> String {
        let positions = batch.is_array.then(|| positions.clone());
        job_dir::script_file(&batch.name, positions, self.backend.script_extension())
    }

    pub(crate) fn launch(&self, batch: &Batch, positions: Range<u64>) -> Result<Launch> {
        if self.is_array() && batch.options.is_heterogeneous() {
            bail!("an array cannot have components; submit each heterogeneous job by itself");
        }
        let (script, first) = (self.script_file(batch, &positions), positions.start);
        if let Some((moved, cure)) = self.explain_move() {
            bail!("job {} cannot be queued, since {moved}; {cure}", self.spec.id);
        }
        let (dir, id) = (self.submitted_dir(), self.spec.id.to_string());
        let folder = self.submitted_root().to_string_lossy();
        let numbers = self.element_numbers(batch, positions.clone())?;
        let start = if numbers.is_some() { BY_NUMBER.into() } else { first.to_string() };
        let role = [SUPERVISOR_ROLE, &folder, &id, &batch.name, &start, &script];
        let env_file = self.dir().join(&batch.environment);
        Ok(Launch {
            settings: batch.options.clone(),
            script: dir.join(&script),
            log_dir: JobDir::at(&dir).log_dir(),
            slots: batch.is_array.then_some(positions.end - first),
            first_unit: self.item_id(batch.units.get(first).unwrap_or(0)),
            program: self.spec.program.clone(),
            role: role.map(String::from).into(),
            locate: self.locate_in_shell(batch, positions, numbers.as_deref()),
            numbers,
            default_name: self.spec.default_name.clone(),
            env: environment::read(&env_file)?,
            env_file,
            cwd: batch.options.cwd.clone().unwrap_or_else(|| self.dir().to_owned()),
            after: batch.behind.clone(),
            follows: batch.follows.clone(),
        })
    }

    /// A shell line that sets `$sendoff_dir` to the folder of the unit in `$sendoff_slot`.
    fn locate_in_shell(
        &self,
        batch: &Batch,
        positions: Range<u64>,
        numbers: Option<&[u64]>,
    ) -> String {
        let quote = |path: &Path| {
            shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
        };
        let units: Vec<u64> = batch.units_at(positions).collect();
        let lowest = units.first().copied().unwrap_or(0);
        if !batch.is_array {
            return format!("sendoff_dir={}", quote(self.unit(lowest).dir()));
        }
        let is_in_order = units.iter().copied().eq((lowest..).take(units.len()));
        let set_unit = if is_in_order && numbers.is_none() {
            format!("sendoff_unit=$(({lowest} + sendoff_slot))")
        } else {
            let entry = |(at, unit): (usize, &u64)| match numbers {
                Some(numbers) => format!("[{}]={unit}", numbers[at]),
                None => unit.to_string(),
            };
            let list = units.iter().enumerate().map(entry).collect::<Vec<_>>().join(" ");
            format!("sendoff_units=({list}); sendoff_unit=${{sendoff_units[sendoff_slot]}}")
        };
        let unit = self.storage.unit_in_shell("sendoff_unit");
        format!("{set_unit}; sendoff_dir={}/{unit}", quote(self.dir()))
    }
}
