//! Drawing one metric, with a curve for each job or item.

use sendoff::State;

use crate::svg::{self, GREY, escape};

const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 520.0;
const LEFT: f64 = 76.0;
const TOP: f64 = 44.0;
const BOTTOM: f64 = HEIGHT - 50.0;
const LEGEND_WIDTH: f64 = 290.0;
/// The picture has about this many points in all, however many records there are.
const POINTS: usize = 100_000;
/// Okabe and Ito's palette without its yellow, which is faint on white. It is used again with dashes.
const COLOURS: [&str; 7] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000"];
const DASHES: [&str; 3] = ["none", "7 3", "2 3"];
const CROSS: &str = "m-4-4l8 8m0-8l-8 8";

pub struct Curve {
    label: String,
    state: State,
    /// A value that is not finite breaks the line.
    points: Vec<(f64, f64)>,
}

impl Curve {
    /// One of `count` curves. Of each stretch of a long one it keeps the ends and the extremes.
    pub fn new(label: String, state: State, points: &[(f64, f64)], count: usize) -> Self {
        let stretches = (POINTS / 5 / count.max(1)).clamp(4, 400);
        let kept = |stretch: &[(f64, f64)]| {
            let finite = || (0..stretch.len()).filter(|at| stretch[*at].1.is_finite());
            let by_value =
                |one: &usize, other: &usize| stretch[*one].1.total_cmp(&stretch[*other].1);
            let broken = stretch.iter().position(|(_, value)| !value.is_finite());
            let extremes = [finite().min_by(by_value), finite().max_by(by_value), broken];
            let mut kept =
                Vec::from_iter(extremes.into_iter().flatten().chain([0, stretch.len() - 1]));
            kept.sort_unstable();
            kept.dedup();
            Vec::from_iter(kept.into_iter().map(|at| stretch[at]))
        };
        let points =
            points.chunks(points.len().div_ceil(stretches).max(1)).flat_map(kept).collect();
        Self { label, state, points }
    }
}

/// Maps numbers to places between two edges.
struct Axis {
    /// A quarter of each, so that the span between any two numbers is finite.
    low: f64,
    high: f64,
    is_logarithmic: bool,
    edges: (f64, f64),
}

impl Axis {
    fn new(values: impl Iterator<Item = f64>, is_logarithmic: bool, edges: (f64, f64)) -> Self {
        let mut axis = Self { low: f64::INFINITY, high: f64::NEG_INFINITY, is_logarithmic, edges };
        for value in values {
            if let Some(value) = axis.scaled(value) {
                (axis.low, axis.high) = (axis.low.min(value), axis.high.max(value));
            }
        }
        if axis.low > axis.high {
            (axis.low, axis.high) = (0.0, 0.25);
        } else if axis.high - axis.low <= (axis.high.abs() * 1e-12).max(1e-300) {
            let margin = (axis.high.abs() / 10.0).max(0.25);
            (axis.low, axis.high) = (axis.low - margin, axis.high + margin);
        }
        axis
    }

    fn scaled(&self, value: f64) -> Option<f64> {
        Some(if self.is_logarithmic { value.log10() } else { value } / 4.0)
            .filter(|it| it.is_finite())
    }

    fn place(&self, value: f64) -> Option<f64> {
        let share = (self.scaled(value)? - self.low) / (self.high - self.low);
        Some(self.edges.0 + share * (self.edges.1 - self.edges.0))
    }

    /// Round numbers within the axis, each with its place and its text.
    fn ticks(&self) -> Vec<(f64, String)> {
        let has_decades = self.is_logarithmic && self.high - self.low >= 0.5;
        let [low, high] =
            [self.low, self.high].map(|edge| match self.is_logarithmic && !has_decades {
                true => 10_f64.powf(edge * 4.0),
                false => edge * 4.0,
            });
        let rough = (high / 8.0 - low / 8.0).max(if has_decades { 1.0 } else { 0.0 });
        let unit = 10_f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|it| it * unit)
            .into_iter()
            .find(|it| *it >= rough)
            .unwrap_or(unit * 10.0);
        let all = (0..10)
            .map(|tick| ((low / step).ceil() + f64::from(tick)) * step)
            .filter(|it| *it <= high);
        let tick = |value: f64| {
            let value = if has_decades { 10_f64.powf(value) } else { value };
            Some((self.place(value)?, crate::show::number(value, 10)))
        };
        all.filter_map(tick).collect()
    }
}

/// The picture, as a whole SVG document. `names` are those of the horizontal and the vertical axis.
pub fn draw(title: &str, names: [&str; 2], curves: &[Curve], is_logarithmic: bool) -> String {
    let has_legend = curves.len() <= COLOURS.len() * DASHES.len();
    let right = WIDTH - if has_legend { LEGEND_WIDTH } else { 30.0 };
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let across = Axis::new(points().map(|it| it.0), false, (LEFT, right));
    let up = Axis::new(points().map(|it| it.1), is_logarithmic, (BOTTOM - 6.0, TOP + 6.0));
    let mut body =
        svg::text(12.0, 22.0, r#"font-size="15" font-weight="bold""#, &escape(title, 100));
    let anchored = |anchor: &str| format!("text-anchor=\"{anchor}\" fill=\"{GREY}\"");
    let mut grid = String::new();
    for (x, text) in across.ticks() {
        grid += &format!("M{x:.1} {TOP}V{BOTTOM}");
        body += &svg::text(x, BOTTOM + 16.0, &anchored("middle"), &text);
    }
    for (y, text) in up.ticks() {
        grid += &format!("M{LEFT} {y:.1}H{right}");
        body += &svg::text(LEFT - 6.0, y + 4.0, &anchored("end"), &text);
    }
    body += &format!("<path stroke=\"#e8e8e8\" d=\"{grid}\"/>\n");
    body +=
        &format!("<path stroke=\"{GREY}\" fill=\"none\" d=\"M{LEFT} {TOP}V{BOTTOM}H{right}\"/>\n");
    body += &svg::text(LEFT, TOP - 6.0, &anchored("middle"), &escape(names[1], 20));
    let (mut caption, mut is_any_broken) = (escape(names[0], 40), false);
    for (at, curve) in curves.iter().enumerate() {
        let (outline, is_broken) = outline(curve, &across, &up);
        is_any_broken |= is_broken;
        let dashes = if has_legend { DASHES[at / COLOURS.len()] } else { DASHES[0] };
        let opacity = match curve.state {
            State::Pruned => 0.3,
            _ if has_legend => 1.0,
            _ => 0.6,
        };
        let paint = format!(
            "fill=\"none\" stroke=\"{}\" stroke-width=\"1.5\" stroke-linecap=\"round\" stroke-dasharray=\"{dashes}\" opacity=\"{opacity}\"",
            COLOURS[at % COLOURS.len()]
        );
        let state = if curve.state != State::Completed {
            format!(" ({})", curve.state)
        } else {
            Default::default()
        };
        body += &format!(
            "<path {paint} d=\"{outline}\"><title>{}{state}</title></path>\n",
            escape(&curve.label, 200)
        );
        if has_legend {
            let y = TOP + 8.0 + 20.0 * at as f64;
            body += &format!("<path {paint} d=\"M{} {y}h24\"/>\n", right + 14.0);
            body += &svg::text(
                right + 44.0,
                y + 4.0,
                r##"fill="#222""##,
                &(escape(&curve.label, 40 - state.len()) + &state),
            );
        }
    }
    if is_any_broken {
        caption += if is_logarithmic {
            "; a cross marks where values become NaN, infinite or not positive"
        } else {
            "; a cross marks where values become NaN or infinite"
        };
    }
    body += &svg::text((LEFT + right) / 2.0, BOTTOM + 36.0, &anchored("middle"), &caption);
    svg::document(0.0, WIDTH, HEIGHT, &body)
}

/// A curve's path, and whether it has a value that cannot be drawn.
fn outline(curve: &Curve, across: &Axis, up: &Axis) -> (String, bool) {
    let (mut outline, mut last, mut is_broken) = (String::new(), None, false);
    for (at, (x, y)) in curve.points.iter().enumerate() {
        let Some(x) = across.place(*x) else { continue };
        let y = up.place(*y);
        match (last, y) {
            (Some(_), Some(y)) => outline += &format!("L{x:.1} {y:.1}"),
            // This shows a point that has no neighbour.
            (None, Some(y)) => outline += &format!("M{x:.1} {y:.1}m-1 0h2m-1 0"),
            (Some(y), None) => outline += &format!("M{x:.1} {y:.1}{CROSS}"),
            (None, None) if at == 0 => outline += &format!("M{x:.1} {TOP}{CROSS}"),
            (None, None) => {}
        }
        (last, is_broken) = (y, is_broken || y.is_none());
    }
    (outline, is_broken)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_curve_keeps_its_spike_and_its_divergence() {
        let mut points = Vec::from_iter((0..1_000_000).map(|step| (f64::from(step), 1.0)));
        (points[123_457].1, points[777_777].1) = (9.0, f64::NAN);
        let kept = Curve::new(String::new(), State::Failed, &points, 1).points;
        assert!(kept.len() < 2000 && kept.contains(&(123_457.0, 9.0)));
        assert!(kept.iter().any(|(step, value)| *step == 777_777.0 && value.is_nan()));
    }

    #[test]
    fn any_numbers_give_finite_places_and_text_stays_text() {
        let numbers =
            [0.0, -1.0, 1.0, 1.0 + 1e-15, 1e-320, 0.3, f64::MAX, f64::MIN, f64::NAN, f64::INFINITY];
        sendoff_testing::cases(500, |random| {
            let mut number = || sendoff_testing::pick(random, &numbers);
            let points = [(number(), number()), (number(), number())];
            let curve = Curve::new("<b>".into(), State::Pruned, &points, 1);
            let picture = draw("<i>", ["<x>", "<y>"], &[curve], random.bool());
            let drawn = picture.replace("NaN, infinite", "").replace("NaN or infinite", "");
            assert!(
                !["NaN", "inf", "<b>", "<i>", "<x>", "<y>"].iter().any(|it| drawn.contains(it)),
                "{picture}"
            );
        });
    }
}
