//! Progress bars on standard error: one for each job, for a few of an array's running items, and
//! those that the jobs draw in their logs.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use console::{Alignment, Term, pad_str};
use indicatif::{ProgressBar, ProgressStyle};
use sendoff::{Array, Handle, Info, JobId, State, Value};

use crate::{output::BARS, show};

/// This many of an array's running items get a bar.
const ITEMS_SHOWN: usize = 4;

/// The rate is that of this many of the latest changes.
const CHANGES_KEPT: usize = 60;

struct BarLine {
    /// `None` for the sum of all jobs.
    id: Option<JobId>,
    label: String,
    steps: Option<(u64, u64)>,
    words: String,
}

/// When the count of finished steps was seen to change, and to what.
#[derive(Default)]
struct RateMeter(VecDeque<(Instant, u64)>);

impl RateMeter {
    /// The rate and the time left, once the count has been seen to change twice: the first
    /// change may have come after hours in the queue.
    fn forecast(&mut self, now: Instant, done: u64, total: u64) -> Option<String> {
        match self.0.back() {
            Some((_, last)) if *last == done => {}
            Some((_, last)) if *last > done => self.0 = [(now, done)].into(),
            _ => self.0.push_back((now, done)),
        }
        self.0.drain(..self.0.len().saturating_sub(CHANGES_KEPT));
        let &(then, before) = self.0.get(1).filter(|(_, before)| *before < done)?;
        let per_second = (done - before) as f64 / (now - then).as_secs_f64();
        let left =
            Duration::try_from_secs_f64(total.saturating_sub(done) as f64 / per_second).ok()?;
        let rate = match per_second {
            1.0.. => format!("{per_second:.1}/s"),
            0.02.. => format!("{:.1}/min", per_second * 60.0),
            _ => format!("{:.1}/h", per_second * 3600.0),
        };
        Some(format!("{rate}, {} left", show::span(left)))
    }
}

#[derive(Default)]
pub struct Bars {
    lines: Vec<ProgressBar>,
    /// The lines below those, for the bars from logs.
    log_lines: Vec<ProgressBar>,
    rates: HashMap<Option<JobId>, RateMeter>,
}

impl Bars {
    /// `None` unless standard error is a terminal.
    pub fn new() -> Option<Self> {
        (!BARS.is_hidden()).then(Self::default)
    }

    /// Draws the jobs that have not finished, as far as they fit, under a sum of `all` jobs.
    pub fn draw(&mut self, unfinished: &[Handle], all: usize) {
        let (height, width) = Term::stderr().size();
        let room = usize::from(height).saturating_sub(2).max(1);
        let mut bars = Vec::new();
        if all > 1 {
            let steps = Some(((all - unfinished.len()) as u64, all as u64));
            bars.push(BarLine { id: None, label: "jobs".into(), steps, words: String::new() });
        }
        for job in unfinished.iter().take(room) {
            let Ok(info) = job.info() else { continue };
            bars.push(bar_line(&info, format!("{} {}", info.id, show::title(&info))));
            if let (Handle::Array(array), State::Running) = (job, info.state) {
                let items = running_items(array)
                    .into_iter()
                    .filter(|item| item.progress.is_some() || item.metrics.is_some());
                bars.extend(items.map(|item| bar_line(&item, format!("  {}", item.id))));
            }
        }
        bars.truncate(room);
        self.rates.retain(|id, _| bars.iter().any(|bar| bar.id == *id));
        self.show(bars, width.into());
    }

    fn show(&mut self, bars: Vec<BarLine>, width: usize) {
        shrink(&mut self.lines, bars.len());
        for at in self.lines.len()..bars.len() {
            self.lines.push(BARS.insert(at, ProgressBar::no_length()));
        }
        let longest = bars.iter().map(|bar| console::measure_text_width(&bar.label)).max();
        let label_width = longest.unwrap_or(0).min(width / 4).max(16);
        for (line, BarLine { id, label, steps, words }) in self.lines.iter().zip(bars) {
            let mut parts = vec![words];
            let mut template = "{prefix} {wide_msg}".to_owned();
            if let Some((done, total)) = steps {
                let forecast =
                    self.rates.entry(id).or_default().forecast(Instant::now(), done, total);
                parts.splice(..0, std::iter::once(format!("{done}/{total}")).chain(forecast));
                template = format!("{{prefix}} {{bar:{}.cyan}} {{wide_msg}}", (width / 8).min(30));
                line.update(|state| {
                    state.set_len(total);
                    state.set_pos(done);
                });
            }
            parts.retain(|part| !part.is_empty());
            if let Ok(style) = ProgressStyle::with_template(&template) {
                line.set_style(style);
            }
            let cut = (console::measure_text_width(&label) > label_width).then_some("…");
            line.set_prefix(pad_str(&label, label_width, Alignment::Left, cut).into_owned());
            line.set_message(parts.join(", "));
        }
        // Drawing is rate limited, so without this the last lines could lag by one redraw.
        self.lines.last().into_iter().for_each(ProgressBar::force_draw);
    }

    /// Draws bars from logs below the jobs' own. Half of the terminal is left for the logs' lines.
    pub fn draw_from_logs(&mut self, mut bars: Vec<String>) {
        let half = usize::from(Term::stderr().size().0) / 2;
        let room = half.saturating_sub(self.lines.len()).max(2);
        if bars.len() > room {
            let hidden = bars.drain(room - 1..).count();
            bars.push(format!("and {hidden} more"));
        }
        shrink(&mut self.log_lines, bars.len());
        self.log_lines.resize_with(bars.len(), || {
            let style = ProgressStyle::with_template("{wide_msg}");
            BARS.add(style.into_iter().fold(ProgressBar::no_length(), ProgressBar::with_style))
        });
        self.log_lines.iter().zip(bars).for_each(|(line, bar)| line.set_message(bar));
        self.log_lines.last().into_iter().for_each(ProgressBar::force_draw);
    }
}

impl Drop for Bars {
    fn drop(&mut self) {
        shrink(&mut self.log_lines, 0);
        shrink(&mut self.lines, 0);
    }
}

fn shrink(lines: &mut Vec<ProgressBar>, most: usize) {
    for line in lines.drain(most.min(lines.len())..) {
        line.finish_and_clear();
        BARS.remove(&line);
    }
}

/// The first few, so that an item keeps its bar until it ends.
pub fn running_items(array: &Array<Value>) -> Vec<Info> {
    let states = array.states().unwrap_or_default().into_iter().enumerate();
    let running = states.filter(|(_, state)| *state == State::Running).take(ITEMS_SHOWN);
    running.filter_map(|(index, _)| array.get(index)?.info().ok()).collect()
}

fn bar_line(info: &Info, label: String) -> BarLine {
    let is_running = info.state == State::Running;
    let of_items = info.counts.map(|counts| (counts.finished() as u64, counts.total() as u64));
    let steps = of_items.or(info.progress.filter(|_| is_running).map(|it| (it.done, it.total)));
    let words = match info.counts {
        Some(mut rest) if rest.running > 0 => {
            // The bar says how many have finished, and a narrow terminal cuts the end off.
            (rest.completed, rest.pending) = (0, 0);
            show::counts(&rest)
        }
        None if is_running && (steps.is_some() || info.metrics.is_some()) => {
            info.metrics.as_ref().map(show::metrics).unwrap_or_default()
        }
        None if is_running => {
            format!("running for {}", show::span(show::elapsed(info).unwrap_or_default()))
        }
        _ => show::note(info),
    };
    BarLine { id: Some(info.id), label, steps, words }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_forecast_leaves_out_the_queue_and_starts_over_with_the_task() {
        let (mut rate, began) = (RateMeter::default(), Instant::now());
        let mut at = |seconds, done| rate.forecast(began + Duration::from_secs(seconds), done, 100);
        assert_eq!([at(0, 40), at(3600, 40), at(3601, 42)], [None, None, None]);
        assert_eq!(at(3605, 50).unwrap(), "2.0/s, 25s left");
        assert_eq!(at(3617, 50).unwrap(), "30.0/min, 1m40s left");
        assert_eq!(at(3618, 0), None);
    }
}
