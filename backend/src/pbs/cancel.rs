//! Deleting jobs, and no others.
//!
//! When a job is deleted while it waits for another, PBS deletes all that wait for it in turn. So such a job
//! is only renamed. The folder keeps it from running its task, and it is deleted once nothing waits for it.

use std::collections::{BTreeMap, BTreeSet};

use sendoff_store::Result;

use super::{
    client::{CLIENT, objects},
    listing::{self, PLACEHOLDER},
};

/// `placeholders` are those that earlier calls have left.
pub(super) fn cancel(ids: &[String], placeholders: &[String]) -> Result<()> {
    let delete = |ids: &[&str]| CLIENT.call_on("qdel", &[], ids, "delete the job").map(drop);
    let all = || ids.iter().chain(placeholders).map(String::as_str);
    let shown = listing::show(&Vec::from_iter(all().filter(|id| listing::array_of(id).is_none())))?;
    let jobs = objects(&shown);
    let mut links = BTreeMap::from_iter(
        jobs.iter().map(|(id, job)| (*id, Vec::from_iter(listing::linked(job, "beforeany:")))),
    );
    links.retain(|_, children| !children.is_empty());
    delete(&Vec::from_iter(all().filter(|id| !links.contains_key(id))))?;

    let children = listing::show(&Vec::from_iter(links.values().flatten()))?;
    let live = objects(&children).into_iter().filter(|(_, job)| job.get("job_state") != Some(&"F"));
    let kept = needed(&links, &live.map(|(id, _)| id).collect());
    let new = Vec::from_iter(kept.iter().filter(|id| !placeholders.iter().any(|old| old == *id)));
    CLIENT.call_on("qalter", &["-N", PLACEHOLDER], &new, "rename the job")?;
    CLIENT.call_on("qrls", &[], &new, "release the job")?;
    delete(&Vec::from_iter(links.into_keys().filter(|id| !kept.contains(id))))
}

/// Those of the jobs to be deleted that some other live job waits for, directly or not.
fn needed<'a>(links: &BTreeMap<&'a str, Vec<&str>>, live: &BTreeSet<&str>) -> BTreeSet<&'a str> {
    let mut kept = BTreeSet::new();
    loop {
        let stays = |id: &&str| kept.contains(id) || live.contains(id) && !links.contains_key(id);
        let parents = links.iter().filter(|(_, children)| children.iter().any(stays));
        let more = BTreeSet::from_iter(parents.map(|(id, _)| *id));
        if more == kept {
            return kept;
        }
        kept = more;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_stays_only_for_a_live_job_at_its_end() {
        let links = [("1", vec!["2"]), ("2", vec!["3"]), ("4", vec!["5"]), ("5", vec!["6"])].into();
        assert_eq!(needed(&links, &["2", "3", "5"].into()), ["1", "2"].into());
    }
}
