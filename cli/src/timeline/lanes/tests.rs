use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;

use super::*;
use crate::timeline::svg::draw;

fn id() -> JobId {
    "dcq3xk7m2a".parse().unwrap()
}

fn at(seconds: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000 + seconds)
}

fn event(job: JobId, (seconds, kind, state): (u64, &str, &str)) -> Event {
    let time = jiff::Timestamp::try_from(at(seconds)).unwrap();
    let fields =
        json!({"event": kind, "job": job, "time": time, "run": 1, "attempt": 1, "state": state});
    serde_json::from_value(fields).unwrap()
}

fn outline(lane: &Lane) -> Vec<(Activity, u64, u64)> {
    let seconds = |time: SystemTime| time.duration_since(at(0)).unwrap().as_secs();
    lane.spans.iter().map(|span| (span.phase, seconds(span.from), seconds(span.to))).collect()
}

#[test]
fn events_become_spans_even_if_a_clock_is_behind() {
    let story = [
        (0, "queue", "held"),
        (5, "release", "pending"),
        (3, "start", "running"),
        (20, "interrupt", "running"),
        (21, "checkpoint", "running"),
        (22, "finish", "pending"),
        (22, "requeue", "pending"),
        (30, "start", "running"),
        (40, "finish", "failed"),
        (50, "requeue", "pending"),
        (60, "start", "running"),
    ];
    let lanes = lanes(id(), "", LaneKind::Single, &story.map(|it| event(id(), it)), at(70));
    use Activity::*;
    let expected = [
        (Held, 0, 5),
        (Queued, 5, 5),
        (Interrupted, 5, 22),
        (Queued, 22, 30),
        (Failed, 30, 40),
        (Queued, 50, 60),
        (Running, 60, 70),
    ];
    assert_eq!(outline(&lanes[0]), expected);
    let marks = [(Mark::Interruption, at(20)), (Mark::Checkpoint, at(21)), (Mark::Failure, at(40))];
    assert_eq!(lanes[0].marks, marks);
    let svg = draw("", &lanes);
    for words in [">held<", ">interruption<", "<title>failed, 10s<", ">70 s<"] {
        assert!(svg.contains(words), "{words}: {svg}");
    }
}

#[test]
fn a_worker_that_has_not_started_has_a_lane() {
    let mut start = event(id(), (4, "start", "running"));
    start.worker = Some(1);
    let events = [event(id(), (0, "queue", "pending")), start];
    let lanes = lanes(id(), "", LaneKind::Workers(2), &events, at(9));
    assert_eq!(outline(&lanes[0]), [(Activity::Queued, 0, 9)]);
    assert_eq!(outline(&lanes[1]), [(Activity::Queued, 0, 4), (Activity::Running, 4, 9)]);
    assert_eq!(lanes[1].label, "dcq3xk7m2a worker 1");
}

#[test]
fn a_name_stays_text_and_nothing_is_still_a_picture() {
    let name = "</text>&\x1b\u{ffff}";
    let svg = draw(
        name,
        &lanes(id(), name, LaneKind::Single, &[event(id(), (0, "queue", "pending"))], at(0)),
    );
    assert!(svg.contains(">&lt;/text&gt;&amp;\\u{1b}\u{fffd}<") && !svg.contains("NaN"), "{svg}");
    assert!(draw("", &[]).ends_with("</svg>\n"));
}

#[test]
fn ten_thousand_items_make_a_small_picture_that_shows_one_failure() {
    let mut events = vec![event(id(), (0, "queue", "pending"))];
    for item in 0..10_000 {
        let (start, length) = (60 + item * 2, 200 + item * 7919 % 600);
        let mut story = vec![(start, "start", "running")];
        let mut end = start + length;
        if (4000..4300).contains(&item) || item % 211 == 0 {
            story.extend([(end, "finish", "pending"), (end, "requeue", "pending")]);
            story.push((end + 3000, "start", "running"));
            end += 3000 + length;
        }
        story.push((end, "finish", if item == 7777 { "failed" } else { "completed" }));
        events.extend(story.into_iter().map(|it| event(id().item(item), it)));
    }
    let svg = draw("sweep", &lanes(id(), "", LaneKind::Items(10_000), &events, at(99_999)));
    assert!(svg.len() < 50_000, "{}", svg.len());
    // One is the legend's.
    assert_eq!(svg.matches("l6 6m0-6l-6 6").count(), 2);
    assert!(svg.contains(">dcq3xk7m2a_9999<") && svg.contains("running at once"));
}
