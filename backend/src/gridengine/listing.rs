//! Reading `qstat -xml`.

use sendoff_store::{Result, err};

use super::client::{CLIENT, value};
use crate::{
    End, HELD_BY_USER, Phase, Status,
    qsub::{Listing, Row},
};

/// No array has more elements, whatever a listing says.
const MAX_ELEMENTS: usize = 1 << 22;

/// All live jobs of a user. A second call tells holds from dependencies, and a third explains errors.
pub(super) fn list(owner: u32) -> Result<Listing> {
    let user = CLIENT.user(owner)?;
    let ask = |states: &[&str]| {
        parse(&CLIENT.call("qstat", &[&["-xml", "-u", &user], states].concat(), "list its jobs")?)
    };
    let mut rows = ask(&[])?;
    if rows.values().any(|row| row.status.phase == Phase::Held) {
        let held = ask(&["-s", "huho"])?;
        for (id, row) in rows.iter_mut().filter(|(_, row)| row.status.phase == Phase::Held) {
            let (phase, reason) = if held.contains_key(id) {
                (Phase::Held, HELD_BY_USER)
            } else {
                (Phase::Pending, "Dependency")
            };
            (row.status.phase, row.status.reason) = (phase, Some(reason.into()));
        }
    }
    let is_in_error = |row: &Row| row.status.phase == Phase::Ended(End::NeverStarted);
    let job_of = |id: &str| id.split('.').next().unwrap_or(id).to_owned();
    let in_error = std::collections::BTreeSet::from_iter(
        rows.iter().filter(|it| is_in_error(it.1)).map(|it| job_of(it.0)),
    );
    if !in_error.is_empty() {
        let shown = CLIENT
            .call("qstat", &["-j", &Vec::from_iter(in_error).join(",")], "show the jobs")
            .unwrap_or_default();
        for (id, row) in rows.iter_mut().filter(|(_, row)| is_in_error(row)) {
            let own =
                shown.split("\n=====").find(|job| value(job, "job_number:") == Some(&job_of(id)));
            let said = own
                .and_then(|job| value(job, "error reason")?.split_once(": "))
                .map_or("", |(_, why)| why.trim());
            row.status.reason = Some(format!(
                "it is in the error state, as when its node lacks the job's folder. {said}"
            ));
        }
    }
    Ok(rows)
}

/// Another job's name may make the whole invalid as XML, so each field is cut out by its tags.
fn parse(text: &str) -> Result<Listing> {
    if !text.trim_end().ends_with("</job_info>") {
        return Err(err!(Unreachable, "cannot read Grid Engine's list of jobs"));
    }
    let mut rows = Listing::new();
    for job in text.split("<job_list").skip(1) {
        let field = |tag: &str| Some(job.split_once(&format!("<{tag}>"))?.1.split_once('<')?.0);
        let Some(((number, name), state)) =
            field("JB_job_number").zip(field("JB_name")).zip(field("state"))
        else {
            continue;
        };
        let row = Row {
            name: name.into(),
            status: Status {
                phase: phase(state),
                state: state.into(),
                reason: None,
                restarts: None,
            },
        };
        match field("tasks") {
            Some(tasks) => rows.extend(
                numbers(tasks)
                    .take(MAX_ELEMENTS)
                    .map(|task| (format!("{number}.{task}"), row.clone())),
            ),
            None => _ = rows.insert(number.into(), row),
        }
    }
    Ok(rows)
}

/// The numbers in a list such as `1,3-9:2`.
fn numbers(list: &str) -> impl Iterator<Item = u64> {
    let of_range = |range: &str| {
        let (span, step) = range.split_once(':').unwrap_or((range, "1"));
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        Some(
            (first.parse().ok()?..=last.parse().ok()?)
                .step_by(step.parse().ok().filter(|step| *step > 0)?),
        )
    };
    list.split(',').filter_map(of_range).flatten()
}

/// The letters of a state combine. A `d` marks a job that is being deleted, which still runs.
fn phase(state: &str) -> Phase {
    match state.contains('q') {
        true if state.contains('E') => Phase::Ended(End::NeverStarted),
        true if state.contains('h') => Phase::Held,
        true => Phase::Pending,
        false if state.contains(['s', 'S', 'T']) && !state.contains('d') => Phase::Suspended,
        false => Phase::Active,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recorded_listing_gives_each_element() {
        let text = include_str!("recorded/qstat.xml");
        let mut rows = Vec::from_iter(
            parse(text)
                .unwrap()
                .into_iter()
                .map(|(id, row)| format!("{id} {} {:?}", row.name, row.status.phase)),
        );
        rows.sort();
        assert_eq!(rows, include_str!("recorded/qstat.txt").lines().collect::<Vec<_>>());
        assert!(parse(&text[..text.len() / 2]).is_err());
    }

    #[test]
    fn states_and_ranges_are_read() {
        use Phase::*;
        assert_eq!(
            ["Rq", "hRq", "Rr", "hr", "dS", "RS", "t"].map(phase),
            [Pending, Held, Active, Active, Active, Suspended, Active]
        );
        assert_eq!(Vec::from_iter(numbers("1,3-9:3,x,5-6:0")), [1, 3, 6, 9]);
    }
}
