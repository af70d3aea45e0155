//! Jobs whose types are not known, and finding them by what people call them.

use sendoff_job::StoredJob;
use sendoff_store::{Folder, error, job_dir::DESCRIPTION};

use crate::{
    Array, ErrorKind, Event, Info, Job, JobId, Result, State, Value, controls::controls, link::Link,
};

/// A job or an array whose results are read as JSON.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Handle {
    /// A single job, or an item of an array.
    Job(Job<Value>),
    /// A whole array.
    Array(Array<Value>),
}

impl Handle {
    pub(crate) fn new(link: Link, index: Option<u64>) -> Self {
        match (index, link.is_array()) {
            (None, true) => Self::Array(Array::new(link)),
            _ => Self::Job(Job::new(link, index.unwrap_or(0))),
        }
    }

    pub(crate) fn target(&self) -> (&Link, Option<u64>) {
        match self {
            Self::Job(job) => job.target(),
            Self::Array(array) => array.target(),
        }
    }

    controls!("job or array");
}

impl From<&Handle> for JobId {
    fn from(handle: &Handle) -> Self {
        handle.id()
    }
}

pub(crate) fn newest_first(
    folder: Folder,
    prefix: &str,
) -> impl Iterator<Item = Result<Handle>> + use<> {
    let root = folder.clone();
    let parts = folder.ids(prefix).flat_map(move |ids| match ids {
        Ok(ids) => newest_parts(&root, ids).into_iter().map(Ok).collect(),
        Err(error) => vec![Err(error)],
    });
    parts.flat_map(move |ids| {
        ids.map_or_else(|error| vec![Err(error)], |ids| open_newest_first(&folder, ids))
    })
}

/// Splits jobs that their ids do not order, by when their descriptions were written, so that the
/// latest few of a burst are found without opening them all.
fn newest_parts(folder: &Folder, ids: Vec<JobId>) -> Vec<Vec<JobId>> {
    const PART: usize = 24;
    if ids.len() <= PART {
        return vec![ids];
    }
    let written = |id| folder.job_dir(id).join(DESCRIPTION).metadata().ok()?.modified().ok();
    let mut dated: Vec<_> = ids.into_iter().map(|id| (written(id), id)).collect();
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

/// Opens the jobs among `ids` that have been written whole.
pub(crate) fn open_newest_first(folder: &Folder, ids: Vec<JobId>) -> Vec<Result<Handle>> {
    let is_whole = |opened: &Result<Handle>| !matches!(opened, Err(error) if error.kind() == ErrorKind::NotFound);
    let mut handles: Vec<_> = ids.into_iter().map(|id| open(folder, id)).filter(is_whole).collect();
    handles.sort_by_key(|handle| {
        std::cmp::Reverse(handle.as_ref().ok().map(|handle| handle.target().0.spec().submitted))
    });
    handles
}

fn open(folder: &Folder, id: JobId) -> Result<Handle> {
    Ok(Handle::new(Link::Here(StoredJob::open(folder, id).map(std::sync::Arc::new)?), id.index()))
}

pub(crate) fn find(folder: &Folder, text: &str) -> Result<Handle> {
    if let Ok(id) = text.parse::<JobId>()
        && folder.has_job(id)?
    {
        return open(folder, id);
    }
    if let Some(found) = find_whole(folder, text)? {
        return Ok(found);
    }
    if let Some((whole, Ok(index))) =
        text.rsplit_once('_').map(|(whole, index)| (whole, index.parse()))
        && !whole.is_empty()
        && let Some(found) = find_whole(folder, whole)?
    {
        return open(folder, found.id().item(index));
    }
    let root = folder.root().display();
    let message = format!(
        "no job in {root} has the id, key, name or scheduler id {text:?}; is it the right folder?"
    );
    Err(error::new(ErrorKind::NotFound, message))
}

fn find_whole(folder: &Folder, text: &str) -> Result<Option<Handle>> {
    if let Some(id) = folder.keyed(text)? {
        return open(folder, id).map(Some);
    }
    let starting: Vec<Handle> = newest_first(folder.clone(), text).flatten().take(2).collect();
    if let [only] = starting.as_slice() {
        return Ok(Some(only.clone()));
    }
    let may_be_a_schedulers = text.contains(|character: char| character.is_ascii_digit());
    for handle in newest_first(folder.clone(), "").flatten() {
        let (link @ Link::Here(core), _) = handle.target() else { continue };
        if core.spec.options.name.as_deref() == Some(text) {
            return Ok(Some(handle));
        }
        if may_be_a_schedulers && let Ok(Some(index)) = core.known_to_scheduler_as(text) {
            return Ok(Some(Handle::new(link.clone(), index)));
        }
    }
    match starting.as_slice() {
        [one, another] => Err(error::invalid(format!(
            "several ids start with {text:?}, such as {} and {}; give more of it",
            one.id(),
            another.id()
        ))),
        _ => Ok(None),
    }
}
