//! Listing a folder's jobs, and finding one by what people call it.

use std::cmp::Reverse;

use sendoff_store::{Attempt, ErrorKind, Folder, JobDir, JobId, Result, err};

use crate::StoredJob;

/// About this many jobs are opened at a time, to sort them by when they were submitted.
const PART: usize = 24;

/// A listed job, or why it cannot be read.
type Opened = Result<StoredJob>;

/// The jobs whose ids start with `prefix`, newest first. They are opened as the iterator advances.
pub fn newest_first(folder: Folder, prefix: &str) -> impl Iterator<Item = Opened> + use<> {
    let root = folder.clone();
    let parts = folder.ids(prefix).flat_map(move |ids| match ids {
        Ok(ids) => newest_parts(&root, ids).into_iter().map(Ok).collect(),
        Err(error) => vec![Err(error)],
    });
    parts.flat_map(move |ids| {
        ids.map_or_else(|error| vec![Err(error)], |ids| open_all(&folder, ids))
    })
}

/// At least `size` jobs that are older than `before`, newest first, if there are as many.
/// Unless they are the last, it also gives the `before` of the next page.
pub fn page(
    folder: &Folder,
    before: Option<JobId>,
    size: usize,
) -> Result<(Vec<Opened>, Option<JobId>)> {
    let mut jobs = Vec::new();
    for ids in folder.ids("") {
        let ids = ids?;
        let oldest = ids.last().copied();
        if oldest.is_some_and(|oldest| before.is_none_or(|before| oldest < before)) {
            jobs.extend(open_all(folder, ids));
            if jobs.len() >= size {
                return Ok((jobs, oldest));
            }
        }
    }
    Ok((jobs, None))
}

/// Splits a group of ids by when the jobs' descriptions were written, newest first. Ids do not
/// order the jobs within a group, and this finds the latest few without opening them all.
fn newest_parts(folder: &Folder, ids: Vec<JobId>) -> Vec<Vec<JobId>> {
    if ids.len() <= PART {
        return vec![ids];
    }
    let mut dated: Vec<_> =
        ids.into_iter().map(|id| (JobDir::at(&folder.job_dir(id)).described_at(), id)).collect();
    dated.sort_unstable_by(|one, other| other.cmp(one));
    let mut parts = vec![Vec::new()];
    // A file system's clock is coarse, so what it cannot tell apart stays together.
    for together in dated.chunk_by(|one, other| one.0 == other.0) {
        let ids = together.iter().map(|(_, id)| *id);
        match parts.last_mut() {
            Some(part) if part.len() < PART => part.extend(ids),
            _ => parts.push(ids.collect()),
        }
    }
    parts
}

/// Opens the jobs, newest first, and leaves out those that are still being written.
fn open_all(folder: &Folder, ids: Vec<JobId>) -> Vec<Opened> {
    let mut jobs: Vec<_> = ids.into_iter().map(|id| StoredJob::open(folder, id)).collect();
    jobs.retain(|job| !matches!(job, Err(error) if error.kind() == ErrorKind::NotFound));
    jobs.sort_by_key(|job| Reverse(job.as_ref().ok().map(|job| job.spec.submitted)));
    jobs
}

/// The job that an id, a key, the start of an id, a name or a scheduler's id stands for, and the
/// index if it stands for one item.
pub fn find(folder: &Folder, text: &str) -> Result<(StoredJob, Option<u64>)> {
    if let Ok(id) = text.parse::<JobId>()
        && folder.has_job(id)?
    {
        return Ok((StoredJob::open(folder, id)?, id.index()));
    }
    if let Some(found) = find_without_suffix(folder, text)? {
        return Ok(found);
    }
    if let Some((whole, index)) = text.rsplit_once('_').filter(|(whole, _)| !whole.is_empty())
        && let Ok(index) = index.parse()
        && let Some((job, _)) = find_without_suffix(folder, whole)?
    {
        return Ok((StoredJob::open(folder, job.spec.id.item(index))?, Some(index)));
    }
    let root = folder.root().display();
    let names = "id, key, name or scheduler id";
    Err(err!(NotFound, "no job in {root} has the {names} {text:?}; is it the right folder?"))
}

fn find_without_suffix(folder: &Folder, text: &str) -> Result<Option<(StoredJob, Option<u64>)>> {
    if let Some(id) = folder.keyed(text)? {
        return Ok(Some((StoredJob::open(folder, id)?, None)));
    }
    let mut by_prefix: Vec<_> = newest_first(folder.clone(), text).flatten().take(2).collect();
    if by_prefix.len() == 1 {
        return Ok(by_prefix.pop().map(|job| (job, None)));
    }
    let may_be_scheduler_id = text.contains(|character: char| character.is_ascii_digit());
    for job in newest_first(folder.clone(), "").flatten() {
        if [&job.spec.options.name, &job.spec.cache]
            .iter()
            .any(|name| name.as_deref() == Some(text))
        {
            return Ok(Some((job, None)));
        }
        if may_be_scheduler_id && let Ok(Some(index)) = job.known_to_scheduler_as(text) {
            return Ok(Some((job, index)));
        }
    }
    let [one, another] = by_prefix.as_slice() else { return Ok(None) };
    let (one, another) = (one.spec.id, another.spec.id);
    Err(err!("several ids start with {text:?}, such as {one} and {another}; give more of it"))
}

impl StoredJob {
    /// `Some` if the scheduler has had this job under that id, with the item if the id was that item's alone.
    fn known_to_scheduler_as(&self, id: &str) -> Result<Option<Option<u64>>> {
        let firsts = self.first_scheduler_ids()?;
        let is_first = firsts.iter().any(|first| first == id);
        if self.is_array() && is_first && firsts.len() as u64 != self.spec.len {
            return Ok(Some(None));
        }
        // The receipts are cheaper to search than the folders of all units.
        let is_on_a_receipt = self.first_parts()?.iter().any(|part| {
            (0..).map_while(|slot| self.id_in_part(part, slot)).any(|element| element.id == id)
        });
        if !self.is_array() || is_on_a_receipt || !self.paths.later_batches()?.is_empty() {
            for unit in self.storage.units()?.iter() {
                let view = self.read_unit(unit)?;
                if self.queued(&view)?.is_some_and(|queued| queued.id.id == id)
                    || view.all::<Attempt>()?.iter().any(|attempt| attempt.scheduler_id == id)
                {
                    return Ok(Some(self.storage.item_of(unit)));
                }
            }
        }
        Ok(is_first.then_some(None))
    }
}
