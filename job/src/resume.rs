//! Which saved states of other jobs an item starts from: by `resume_from`, or under a cache.

use std::collections::{HashMap, VecDeque};

use sendoff_store::{
    Codec, Fingerprint, Folder, Inputs, ItemMap, JobId, Result, Sealed, Unit, bail, files, json,
    notice, sealed,
};
use serde_json::Value;

use crate::{CommandLine, Shape, StoredJob, value};

/// A closure begins with its build's identity, and then its place in the build.
const IDENTITY_BYTES: usize = 32;
const CODE_BYTES: usize = IDENTITY_BYTES + 16;

/// Refuses a `resume_from` that has nothing to give.
pub(crate) fn check_source(folder: &Folder, id: JobId) -> Result<()> {
    let source = StoredJob::open(folder, id)?;
    if (id.index().is_some() || !source.is_array()) && source.has_finished(id.index())? {
        let (origin, item) = source.origin(id.index().unwrap_or(0))?;
        let (unit, generation) = origin.latest_checkpoints(item)?;
        if unit.checkpoints(generation).newest()?.is_none()
            && !files::exists(&unit.work_dir(generation))?
        {
            bail!("job {id} ended without a checkpoint, so there is none to resume from");
        }
    }
    Ok(())
}

/// For each new item, the old one that has its input. The lists hold one way to tell inputs apart.
/// An item that is in `found` already keeps what it has.
fn match_inputs(old: &[Fingerprint], new: &[Fingerprint], found: &mut [Option<usize>]) {
    let mut is_taken = vec![false; old.len()];
    found.iter().flatten().for_each(|theirs| is_taken[*theirs] = true);
    for (at, (ours, theirs)) in new.iter().zip(old).enumerate() {
        if ours == theirs && found[at].is_none() && !is_taken[at] {
            (found[at], is_taken[at]) = (Some(at), true);
        }
    }
    if found.iter().all(Option::is_some) {
        return;
    }
    let mut places = HashMap::<_, VecDeque<_>>::new();
    for (at, theirs) in old.iter().enumerate().filter(|(at, _)| !is_taken[*at]) {
        places.entry(theirs).or_default().push_back(at);
    }
    for (ours, found) in new.iter().zip(found).filter(|(_, found)| found.is_none()) {
        *found = places.get_mut(ours).and_then(VecDeque::pop_front);
    }
}

impl StoredJob {
    /// One of its own items' folder, and the generation of the checkpoints that it uses now.
    pub fn latest_checkpoints(&self, item: u64) -> Result<(Unit, u32)> {
        Ok((self.item(item), self.storage.checkpoint_generation(item)?))
    }

    /// Whether any item may start from another job's state.
    pub fn may_resume(&self) -> bool {
        self.spec.options.resume_from.is_some() || !self.spec.resumes.is_empty()
    }

    /// The other jobs' items whose checkpoints and files this one starts from, the best first.
    pub fn resume_sources(&self, item: u64) -> Result<Vec<(Unit, u32)>> {
        let mut sources = Vec::new();
        if !self.spec.resumes.is_empty() && self.resumed.get().is_none() {
            let with_jobs = |map: ItemMap| {
                let jobs = map.jobs.iter().map(|id| Self::open(&self.folder, *id));
                jobs.collect::<Result<_>>().map(|jobs| (map, jobs))
            };
            let maps: Vec<ItemMap> = Sealed::open(&self.paths.resumed())?.decode()?;
            let _ = self.resumed.set(maps.into_iter().map(with_jobs).collect::<Result<_>>()?);
        }
        for (map, jobs) in self.resumed.get().into_iter().flatten() {
            let found = map.within(item..item + 1).next();
            if let Some((job, span)) =
                found.and_then(|span| Some((jobs.get(span.job as usize)?, span)))
            {
                sources.push(job.latest_checkpoints(span.their_first)?);
            }
        }
        if let Some(id) = self.spec.options.resume_from.filter(|id| !self.spec.resumes.contains(id))
        {
            let source = StoredJob::open(&self.folder, id)?;
            let theirs = id.index().unwrap_or(if source.is_array() { item } else { 0 });
            if theirs < source.spec.len {
                let (origin, theirs) = source.origin(theirs)?;
                sources.push(origin.latest_checkpoints(theirs)?);
            }
        }
        Ok(sources)
    }

    /// Writes the file `resumed` of a new job, and gives the jobs that it names.
    pub(crate) fn write_resumed(&self, maps: &[&ItemMap]) -> Result<Vec<JobId>> {
        let mut jobs = Vec::from_iter(maps.iter().flat_map(|map| &map.jobs).copied());
        jobs.sort_unstable();
        jobs.dedup();
        if !jobs.is_empty() {
            sealed::write(&self.paths.resumed(), Codec::MessagePack, maps)?;
        }
        Ok(jobs)
    }

    /// For a new job whose `resume_from` is a whole array, the item there that each starts from.
    ///
    /// An input that is not there takes the item with its index, but only while no input has moved.
    pub(crate) fn match_resume_source(&self) -> Result<ItemMap> {
        let mut map = ItemMap::default();
        let Some(id) = self.spec.options.resume_from.filter(|id| id.index().is_none()) else {
            return Ok(map);
        };
        let source = StoredJob::open(&self.folder, id)?;
        if !source.is_array() {
            return Ok(map);
        }
        let mut found = vec![None; self.spec.len as usize];
        for by_words in [false, true] {
            if found.iter().any(Option::is_none) && (!by_words || self.spec.shape.is_command()) {
                match_inputs(
                    &source.input_prints(by_words)?,
                    &self.input_prints(by_words)?,
                    &mut found,
                );
            }
        }
        let has_moved = found.iter().enumerate().any(|(at, it)| it.is_some_and(|it| it != at));
        // This keeps an empty map from being taken for one of an older build, which goes by index.
        map.jobs.push(id);
        let mut guessed = 0;
        for (item, found) in (0..).zip(found) {
            let by_index = Some(item).filter(|item| !has_moved && *item < source.spec.len);
            guessed += u64::from(found.is_none() && by_index.is_some());
            if let Some(theirs) = found.map(|theirs| theirs as u64).or(by_index) {
                let (origin, theirs) = source.origin(theirs)?;
                map.push(item, origin.spec.id, theirs);
            }
        }
        if guessed > 0 {
            notice::alert(format!(
                "job {id} lacks the inputs of {guessed} of these items, so each of those resumes from \
                 the item with its index; if that is another's state, name the item, as in {id}_0, or use `cache`"
            ));
        }
        Ok(map)
    }

    /// A fingerprint of each input as it is stored. A command's is of its row, or with `by_words` of its words.
    fn input_prints(&self, by_words: bool) -> Result<Vec<Fingerprint>> {
        if let Some(array) = self.input_array()? {
            return array.input_prints(by_words);
        }
        let (label, what) = (&self.spec.input, "an input");
        let of_line = |line: CommandLine| match line.input.as_ref().filter(|_| !by_words) {
            Some(row) => Fingerprint::of(&json::parse(row.as_bytes()).unwrap_or_default()),
            None => Fingerprint::of(&(Vec::from_iter(line.argv()), Vec::from_iter(line.env()))),
        };
        let of_value = |bytes: &[u8]| match value::decode::<Value>(label, bytes, &what) {
            Ok(value) if !value::may_hold_a_pickle(bytes) => Fingerprint::of(&value),
            _ => Ok(Fingerprint::of_bytes(bytes)),
        };
        let of_closure = |mut bytes: &[u8]| {
            let identity = bytes.get(..IDENTITY_BYTES).unwrap_or_default();
            while bytes.len() >= CODE_BYTES && bytes.starts_with(identity) {
                bytes = &bytes[CODE_BYTES..];
            }
            of_value(bytes)
        };
        let mut inputs = match self.spec.shape {
            Shape::Closure => return Ok(vec![Fingerprint::default()]),
            Shape::Command => {
                return Ok(vec![of_line(Sealed::open(&self.paths.task())?.decode()?)?]);
            }
            _ => Inputs::open(&self.paths.inputs())?,
        };
        let of_item = |item| match (self.spec.shape, inputs.get(item)?) {
            (Shape::Commands, bytes) => of_line(label.decode(bytes, &what)?),
            (Shape::Closures, bytes) => of_closure(bytes),
            (_, bytes) => of_value(bytes),
        };
        (0..self.spec.len).map(of_item).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_input_is_found_in_its_own_place_first_and_each_is_taken_once() {
        let prints =
            |text: &str| Vec::from_iter(text.bytes().map(|it| Fingerprint::of_bytes(&[it])));
        for (old, new, expected) in [
            ("abc", "c", "2"),
            ("abc", "xabc", "-012"),
            ("aab", "baa", "210"),
            ("ab", "bb", "-1"),
            ("ab", "xy", "--"),
        ] {
            let mut found = vec![None; new.len()];
            match_inputs(&prints(old), &prints(new), &mut found);
            let shown = found.iter().map(|at| at.map_or("-".into(), |at| at.to_string()));
            assert_eq!(String::from_iter(shown), expected, "{old} {new}");
        }
    }
}
