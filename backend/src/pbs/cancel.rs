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

/// `qdel` joins an array's ranges in 255 bytes, and cuts off the rest.
const RANGES_PER_CALL: usize = 15;

/// `placeholders` are those that earlier calls have left.
pub(super) fn cancel(ids: &[String], placeholders: &[String]) -> Result<()> {
    let delete = |ids: &[&str]| {
        let call = |ids: Vec<String>| CLIENT.call_on("qdel", &[], &ids, "delete the job").map(drop);
        in_calls(ids).into_iter().try_for_each(call)
    };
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

/// The arguments of each `qdel`, which name one job or array. OpenPBS's server can crash if a list ends in a
/// job that it has just forgotten.
fn in_calls(ids: &[&str]) -> Vec<Vec<String>> {
    let parts = |id: &&str| {
        let number = id.split(['[', ']']).nth(1).and_then(|number| number.parse::<u64>().ok());
        (listing::array_of(id).unwrap_or((*id).into()), number)
    };
    let all = Vec::from_iter(ids.iter().map(parts));
    let mut calls = Vec::new();
    for own in all.chunk_by(|one, next| one.0 == next.0) {
        let range = |run: &[(String, Option<u64>)]| match (run[0].1, run[run.len() - 1].1) {
            (Some(first), Some(last)) if first < last => format!("[{first}-{last}]"),
            (Some(only), _) => format!("[{only}]"),
            _ => "[]".into(),
        };
        let runs = own.chunk_by(|one, next| one.1.map(|number| number + 1) == next.1);
        let ranges = Vec::from_iter(runs.map(|run| own[0].0.replacen("[]", &range(run), 1)));
        calls.extend(ranges.chunks(RANGES_PER_CALL).map(<[_]>::to_vec));
    }
    calls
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
    fn each_call_has_one_job_and_few_ranges() {
        let calls = in_calls(&["1.a", "2.a", "3[4].a", "3[5].a", "3[7].a", "4[].a"]);
        assert_eq!(calls, [&["1.a"][..], &["2.a"], &["3[4-5].a", "3[7].a"], &["4[].a"]]);
        let scattered = Vec::from_iter((0..16).map(|at| format!("3[{}].a", 2 * at)));
        assert_eq!(in_calls(&Vec::from_iter(scattered.iter().map(String::as_str)))[1], ["3[30].a"]);
    }

    #[test]
    fn a_chain_stays_only_for_a_live_job_at_its_end() {
        let links = [("1", vec!["2"]), ("2", vec!["3"]), ("4", vec!["5"]), ("5", vec!["6"])].into();
        assert_eq!(needed(&links, &["2", "3", "5"].into()), ["1", "2"].into());
    }
}
