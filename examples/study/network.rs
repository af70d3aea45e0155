//! A small neural network that tells two spirals apart. Nothing here knows of sendoff.

use std::f64::consts::TAU;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

/// A point of the plane, and which of two spirals it is on: 1 or -1.
#[derive(Clone, Serialize, Deserialize)]
pub struct Point {
    x: f64,
    y: f64,
    side: f64,
}

pub fn spirals(seed: u64, count: usize) -> Vec<Point> {
    let mut random = Rng::with_seed(seed);
    let point = |_| {
        let (along, side) = (random.f64(), if random.bool() { 1.0 } else { -1.0 });
        let radius = side * (0.3 + 2.5 * along + 0.4 * random.f64());
        let (sin, cos) = (1.25 * TAU * along).sin_cos();
        Point { x: radius * cos, y: radius * sin, side }
    };
    (0..count).map(point).collect()
}

/// One hidden layer of tanh units. Its score is the log odds that a point's side is 1.
#[derive(Serialize, Deserialize)]
pub struct Network(Vec<Neuron>);

#[derive(Serialize, Deserialize)]
struct Neuron {
    x: f64,
    y: f64,
    bias: f64,
    out: f64,
}

impl Neuron {
    fn fire(&self, point: &Point) -> f64 {
        (self.x * point.x + self.y * point.y + self.bias).tanh()
    }
}

impl Network {
    pub fn new(width: usize) -> Self {
        let mut random = Rng::with_seed(0);
        let mut weight = || 2.0 * random.f64() - 1.0;
        let neuron = |_| Neuron { x: weight(), y: weight(), bias: weight(), out: weight() };
        Self((0..width).map(neuron).collect())
    }

    /// Positive where the network is right, and the larger the surer it is.
    fn margin(&self, point: &Point) -> f64 {
        point.side * self.0.iter().map(|neuron| neuron.out * neuron.fire(point)).sum::<f64>()
    }

    /// One step of gradient descent on the logistic loss.
    pub fn learn(&mut self, point: &Point, rate: f64) {
        let step = rate * point.side / (1.0 + self.margin(point).exp());
        for neuron in &mut self.0 {
            let fired = neuron.fire(point);
            let inner = step * neuron.out * (1.0 - fired * fired);
            neuron.out += step * fired;
            neuron.x += inner * point.x;
            neuron.y += inner * point.y;
            neuron.bias += inner;
        }
    }

    /// Keeps the `most` strongest neurons. With the bug, it panics if there are fewer.
    pub fn cut_down(&mut self, most: usize, has_bug: bool) {
        self.0.sort_by(|a, b| b.out.abs().total_cmp(&a.out.abs()));
        if has_bug {
            self.0.drain(most..);
        }
        self.0.truncate(most);
    }

    pub fn loss(&self, points: &[Point]) -> f64 {
        let each = points.iter().map(|point| (-self.margin(point)).exp().ln_1p());
        each.sum::<f64>() / points.len() as f64
    }

    pub fn accuracy(&self, points: &[Point]) -> f64 {
        points.iter().filter(|point| self.margin(point) > 0.0).count() as f64 / points.len() as f64
    }
}
