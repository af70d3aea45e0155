//! Drawing lanes. The picture's size is bounded, however many lanes and events there are.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use super::lanes::{Activity, Lane, Mark, Period};
use crate::{
    show,
    svg::{self, GREY, escape},
};

const WIDTH: f64 = 1000.0;
const LEFT: f64 = 190.0;
const PLOT: f64 = 780.0;
/// This many letters fit to the left of the plot. The picture grows leftwards for longer labels.
const MARGIN_LETTERS: usize = 25;
const LABEL_LETTERS: usize = 70;
const LETTER_WIDTH: f64 = 6.5;
const TITLE_LETTERS: usize = 100;
const TOOLTIP_LETTERS: usize = 200;
/// Up to here each lane has its label, and each span its own bar and tooltip.
const FEW_LANES: usize = 40;
const FEW_SPANS: usize = 500;
/// Past that the picture is a grid of at most so many cells.
const ROWS: usize = 130;
const COLUMNS: usize = 260;
const GRID_HEIGHT: f64 = 390.0;
const LOAD_HEIGHT: f64 = 60.0;

/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const PHASES: [(Activity, &str, &str); 7] = [
    (Activity::Queued, "queued", "#dcdcdc"),
    (Activity::Held, "held", "#f0e442"),
    (Activity::Running, "running", "#56b4e9"),
    (Activity::Completed, "completed", "#009e73"),
    (Activity::Interrupted, "interrupted", "#e69f00"),
    (Activity::Cancelled, "cancelled", "#cc79a7"),
    (Activity::Failed, "failed", "#d55e00"),
];

/// A mark with its name, its outline as drawn from its centre, and its paint.
type MarkStyle = (Mark, &'static str, &'static str, &'static str);
const MARKS: [MarkStyle; 3] = [
    (Mark::Checkpoint, "checkpoint", "m0-4v8", r##"stroke="#003f66""##),
    (Mark::Interruption, "interruption", "m-3.5-3.5h7l-3.5 7z", r##"fill="#222""##),
    (Mark::Failure, "failure", "m-3-3l6 6m0-6l-6 6", r##"stroke="#900" stroke-width="1.8""##),
];

/// Among many lanes, checkpoints would only hide the rest.
fn shown_marks(is_many: bool) -> impl Iterator<Item = MarkStyle> {
    MARKS.into_iter().filter(move |(mark, ..)| !is_many || *mark != Mark::Checkpoint)
}

struct Canvas<'a> {
    lanes: &'a [Lane],
    start: SystemTime,
    seconds: f64,
    /// Where the picture's left edge is, which is 0 or less.
    edge: f64,
    /// Where the first row begins.
    top: f64,
    rows: usize,
    row_height: f64,
    body: String,
}

/// The picture, as a whole SVG document.
pub fn draw(title: &str, lanes: &[Lane]) -> String {
    let spans = || lanes.iter().flat_map(|lane| &lane.spans);
    let start = spans().map(|span| span.from).min().unwrap_or_else(SystemTime::now);
    let length = spans().filter_map(|span| span.to.duration_since(start).ok()).max();
    let (is_many, rows) = (lanes.len() > FEW_LANES, lanes.len().clamp(1, ROWS));
    let longest = lanes.iter().map(|lane| console::measure_text_width(&lane.label)).max();
    let letters = longest.unwrap_or(0).clamp(MARGIN_LETTERS, LABEL_LETTERS);
    let edge = (LETTER_WIDTH * (MARGIN_LETTERS as f64 - letters as f64)).floor();
    let mut canvas = Canvas {
        lanes,
        edge,
        start,
        seconds: length.unwrap_or_default().as_secs_f64().max(0.01),
        top: if is_many { 82.0 + LOAD_HEIGHT } else { 62.0 },
        rows,
        row_height: match is_many {
            true => (GRID_HEIGHT / rows as f64).floor(),
            false => (480.0 / rows as f64).clamp(14.0, 28.0).floor(),
        },
        body: String::new(),
    };
    canvas.text(
        edge + 12.0,
        22.0,
        r#"font-size="15" font-weight="bold""#,
        &escape(title, TITLE_LETTERS),
    );
    canvas.legend(is_many);
    canvas.axis();
    canvas.labels(is_many);
    if is_many {
        canvas.load();
    }
    match is_many || spans().count() > FEW_SPANS {
        true => canvas.grid(if is_many { 0.0 } else { 2.0 }),
        false => canvas.bars(),
    }
    canvas.marks(is_many);
    svg::document(edge, WIDTH - edge, canvas.bottom() + 46.0, &canvas.body)
}

impl Canvas<'_> {
    fn bottom(&self) -> f64 {
        self.top + self.rows as f64 * self.row_height
    }

    /// How far along the axis a time is, from 0 to 1.
    fn along(&self, time: SystemTime) -> f64 {
        (time.duration_since(self.start).unwrap_or_default().as_secs_f64() / self.seconds).min(1.0)
    }

    fn row_of(&self, lane: usize) -> usize {
        lane * self.rows / self.lanes.len()
    }

    fn middle(&self, row: usize) -> f64 {
        self.top + (row as f64 + 0.5) * self.row_height
    }

    fn text(&mut self, x: f64, y: f64, attributes: &str, escaped: &str) {
        self.body += &svg::text(x, y, attributes, escaped);
    }

    fn label(&mut self, middle: f64, text: &str) {
        self.text(LEFT - 8.0, middle + 4.0, r#"text-anchor="end""#, &escape(text, LABEL_LETTERS));
    }

    fn path(&mut self, paint: &str, outline: &str) {
        if !outline.is_empty() {
            self.body += &format!("<path {paint} d=\"{outline}\"/>\n");
        }
    }

    /// Names what the picture has.
    fn legend(&mut self, is_many: bool) {
        let lanes = self.lanes;
        let phases: BTreeSet<_> = lanes.iter().flat_map(|l| &l.spans).map(|it| it.phase).collect();
        let marks: BTreeSet<_> = lanes.iter().flat_map(|l| &l.marks).map(|it| it.0).collect();
        let phases = PHASES.into_iter().filter(|(phase, ..)| phases.contains(phase));
        let phases =
            phases.map(|(_, name, fill)| (name, "m-6-6h12v12h-12z", format!("fill=\"{fill}\"")));
        let marks = shown_marks(is_many).filter(|(mark, ..)| marks.contains(mark));
        let mut x = self.edge + 18.0;
        for (name, outline, paint) in phases.chain(marks.map(|(_, a, b, c)| (a, b, c.to_owned()))) {
            self.path(&paint, &format!("M{x:.0} 42{outline}"));
            self.text(x + 10.0, 46.0, r##"fill="#222""##, name);
            x += 32.0 + 6.2 * name.len() as f64;
        }
    }

    fn axis(&mut self) {
        let (step, unit, seconds) = ticks(self.seconds);
        let (bottom, mut lines) = (self.bottom(), String::new());
        let centred = format!("text-anchor=\"middle\" fill=\"{GREY}\"");
        for tick in 0..=(self.seconds / (step as f64 * seconds)) as u64 {
            let x = LEFT + PLOT * (tick * step) as f64 * seconds / self.seconds;
            lines += &format!("M{:.1} 58V{}", x.floor() + 0.5, bottom + 5.0);
            self.text(x, bottom + 18.0, &centred, &format!("{} {unit}", tick * step));
        }
        self.path(r##"stroke="#e8e8e8""##, &lines);
        self.path(&format!("stroke=\"{GREY}\""), &format!("M{LEFT} {}h{PLOT}", bottom + 0.5));
        let mut caption = format!("time since {}", show::time(self.start));
        if self.lanes.len() > self.rows {
            let each = self.lanes.len().div_ceil(self.rows);
            caption +=
                &format!("; a row stands for up to {each} of {} scheduler jobs", self.lanes.len());
        }
        self.text(LEFT + PLOT / 2.0, bottom + 36.0, &centred, &caption);
    }

    fn labels(&mut self, is_many: bool) {
        let lanes = self.lanes;
        let (count, last) = (if is_many { 11 } else { lanes.len() }, lanes.len().saturating_sub(1));
        for at in (0..count).map(|n| (n * last).div_ceil((count - 1).max(1))) {
            self.label(self.middle(self.row_of(at)), &lanes[at].label);
        }
    }

    fn bars(&mut self) {
        for (row, lane) in self.lanes.iter().enumerate() {
            for span in &lane.spans {
                let (_, name, fill) = PHASES[span.phase as usize];
                let share = if span.phase.is_attempt() { 0.75 } else { 0.4 };
                let (x, height) = (LEFT + PLOT * self.along(span.from), self.row_height * share);
                let width = (LEFT + PLOT * self.along(span.to) - x).max(1.5);
                let length = show::span(span.to.duration_since(span.from).unwrap_or_default());
                let reason =
                    span.reason.iter().map(|reason| format!(": {reason}")).collect::<String>();
                self.body += &format!(
                    "<rect x=\"{x:.1}\" y=\"{:.1}\" width=\"{width:.1}\" height=\"{height:.1}\" \
                     fill=\"{fill}\"><title>{}</title></rect>\n",
                    self.middle(row) - height / 2.0,
                    escape(&format!("{name}, {length}{reason}"), TOOLTIP_LETTERS),
                );
            }
        }
    }

    /// The columns that a span touches, and the share of each that it covers.
    fn cells(&self, span: &Period) -> impl Iterator<Item = (usize, f64)> + use<> {
        let [from, to] = [span.from, span.to].map(|time| self.along(time) * COLUMNS as f64);
        let [first, last] = [from, to].map(|place| (place as usize).min(COLUMNS - 1));
        (first..=last).map(move |at| (at, to.min(at as f64 + 1.0) - from.max(at as f64)))
    }

    /// A cell shows an attempt if any of its lanes had one, since most of them mostly wait.
    fn grid(&mut self, gap: f64) {
        let mut cover = vec![[None::<f64>; PHASES.len()]; self.rows * COLUMNS];
        for (at, lane) in self.lanes.iter().enumerate() {
            for span in &lane.spans {
                for (column, share) in self.cells(span) {
                    let cell = &mut cover[self.row_of(at) * COLUMNS + column];
                    *cell[span.phase as usize].get_or_insert(0.0) += share;
                }
            }
        }
        let winner = |cell: &[Option<f64>; PHASES.len()]| {
            let present = PHASES.iter().zip(cell).filter_map(|(it, share)| Some((it.0, (*share)?)));
            let by_kind = |a: Activity, b: Activity| a.is_attempt().cmp(&b.is_attempt());
            Some(present.max_by(|a, b| by_kind(a.0, b.0).then(a.1.total_cmp(&b.1)))?.0)
        };
        let (mut outlines, width) = (BTreeMap::<Activity, String>::new(), PLOT / COLUMNS as f64);
        for (row, cells) in cover.chunks(COLUMNS).enumerate() {
            let (winners, mut x): (Vec<_>, _) = (cells.iter().map(winner).collect(), LEFT);
            for run in winners.chunk_by(|a, b| a == b) {
                let length = run.len() as f64 * width;
                if let Some(phase) = run[0] {
                    *outlines.entry(phase).or_default() +=
                        &format!("M{x} {}h{length}", self.middle(row));
                }
                x += length;
            }
        }
        for (phase, outline) in outlines {
            let (stroke, height) = (PHASES[phase as usize].2, self.row_height - 2.0 * gap);
            self.path(&format!("stroke=\"{stroke}\" stroke-width=\"{height}\""), &outline);
        }
    }

    /// How many attempts ran at once, which the rows no longer show.
    fn load(&mut self) {
        let mut running = [0.0; COLUMNS];
        let spans = self.lanes.iter().flat_map(|lane| &lane.spans);
        for span in spans.filter(|span| span.phase.is_attempt()) {
            self.cells(span).for_each(|(column, share)| running[column] += share);
        }
        // Shares that add up to a whole number may come out a hair above it.
        let most = (running.iter().copied().fold(1.0, f64::max) - 1e-6).ceil();
        let (base, width) = (self.top - 16.0, PLOT / COLUMNS as f64);
        let step = |count: &f64| format!("V{:.1}h{width}", base - LOAD_HEIGHT * count / most);
        let outline: String = running.iter().map(step).collect();
        self.path(r##"fill="#0072b2""##, &format!("M{LEFT} {base}{outline}V{base}z"));
        self.label(base - LOAD_HEIGHT, &most.to_string());
        self.label(base - LOAD_HEIGHT / 2.0, "running at once");
        self.label(base - 2.0, "0");
    }

    /// Marks that would overlap are drawn once.
    fn marks(&mut self, is_many: bool) {
        let apart = if is_many { 9.0 } else { 3.0 };
        for (mark, _, shape, paint) in shown_marks(is_many) {
            let (mut places, mut outline) = (BTreeSet::new(), String::new());
            for (at, lane) in self.lanes.iter().enumerate() {
                for (_, time) in lane.marks.iter().filter(|(kind, _)| *kind == mark) {
                    let (x, y) = (LEFT + PLOT * self.along(*time), self.middle(self.row_of(at)));
                    if places.insert([x, y].map(|place| (place / apart) as u32)) {
                        outline += &format!("M{x:.0} {y:.0}{shape}");
                    }
                }
            }
            self.path(paint, &outline);
        }
    }
}

/// The distance between at most ten ticks: so many of a unit, its name, and its length in seconds.
fn ticks(seconds: f64) -> (u64, &'static str, f64) {
    const UNITS: [(&str, Duration, &[u64]); 4] = [
        ("ms", Duration::from_millis(1), &[1, 2, 5, 10, 20, 50, 100, 200, 500]),
        ("s", Duration::from_secs(1), &[1, 2, 5, 10, 15, 30]),
        ("min", Duration::from_secs(60), &[1, 2, 5, 10, 15, 30]),
        ("h", Duration::from_secs(3600), &[1, 2, 3, 6, 12]),
    ];
    let mut steps = UNITS.into_iter().flat_map(|(name, unit, steps)| {
        steps.iter().map(move |step| (*step, name, unit.as_secs_f64()))
    });
    let in_days = ((seconds / 864_000.0).ceil() as u64, "d", 86_400.0);
    steps.find(|(step, _, unit)| *step as f64 * unit * 10.0 >= seconds).unwrap_or(in_days)
}
