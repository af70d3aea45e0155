//! Trains a small neural network for each point of a grid, and has a last job pick the best.
//!
//! `cargo run --release --example sweep -- 100000` trains for that many epochs. Each trial resumes
//! from its checkpoint if it is preempted, and has a key: stop this program at any time, start it
//! again, and it picks up the same jobs. `sendoff watch` shows their progress.

use std::f64::consts::TAU;

use anyhow::{Context as _, ensure};
use fastrand::Rng;
use sendoff::{Context, Executor, JobId, Options, task};
use serde::{Deserialize, Serialize};

const DEFAULT_EPOCHS: u64 = 1500;

fn main() -> anyhow::Result<()> {
    sendoff::init();
    let epochs = std::env::args().nth(1).map_or(Ok(DEFAULT_EPOCHS), |text| text.parse());
    let epochs = epochs.context("give the number of epochs, as in `sweep 5000`")?;
    let executor = Executor::auto("logs")?.with(Options::new().cpus(1));

    let mut jobs = Vec::new();
    for width in [2, 16] {
        for rate in [0.001, 0.02, 0.5] {
            let trial = Trial { width, rate, epochs };
            // Only the key is compared, so it has all that matters. A wider grid runs only what is new.
            let key = format!("spirals-{}-w{width}-r{rate}-e{epochs}", executor.name());
            jobs.push(executor.submit(task!([trial], |ctx| train(ctx, trial)).key(key))?);
        }
    }

    // `after_any`, so that a trial that fails does not hold back the verdict on the others.
    let behind_all = jobs.iter().fold(Options::new(), Options::after_any);
    let ids: Vec<JobId> = jobs.iter().map(JobId::from).collect();
    let pick = task!([folder = executor.folder().to_owned(), ids], |_| {
        best_of(&Executor::local(folder)?, &ids)
    });
    let pick = executor.with(behind_all).submit(pick)?;

    for (position, trained) in sendoff::as_completed(&jobs) {
        match trained {
            Ok(trained) => println!("{}  {}", jobs[position].id(), trained.summary()),
            Err(error) => eprintln!("{error}"),
        }
    }
    let best = pick.result()?;
    println!("the best:   {}", best.summary());
    let accuracy = best.network.accuracy(&spirals(3, 1000));
    println!("it gets {:.1}% of 1,000 new points right", 100.0 * accuracy);
    Ok(())
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Trial {
    width: usize,
    rate: f64,
    epochs: u64,
}

#[derive(Serialize, Deserialize)]
struct Trained {
    trial: Trial,
    /// On points that it was not trained on.
    loss: f64,
    network: Network,
}

impl Trained {
    fn summary(&self) -> String {
        let Trial { width, rate, .. } = self.trial;
        format!("width {width:<2}  rate {rate:<5}  loss {:.4}", self.loss)
    }
}

fn train(ctx: &Context, trial: Trial) -> anyhow::Result<Trained> {
    let (training, validation) = (spirals(1, 400), spirals(2, 400));
    let (mut epoch, mut network) = ctx.restore()?.unwrap_or_else(|| (0, Network::new(trial.width)));
    while epoch < trial.epochs {
        // Seeded by the epoch, so that a run that resumes ends exactly as one that never stopped.
        let mut points = training.clone();
        Rng::with_seed(epoch).shuffle(&mut points);
        points.iter().for_each(|point| network.learn(point, trial.rate));
        epoch += 1;
        ctx.progress(epoch, trial.epochs);
        ctx.checkpoint(&(epoch, &network))?;
    }
    let loss = network.loss(&validation);
    ensure!(loss.is_finite(), "the training diverged; lower the rate");
    Ok(Trained { trial, loss, network })
}

fn best_of(executor: &Executor, trials: &[JobId]) -> anyhow::Result<Trained> {
    let mut all: Vec<Trained> = Vec::new();
    for id in trials {
        match executor.attach(id)?.result() {
            Ok(trained) => all.push(trained),
            Err(error) if error.failure().is_some() => eprintln!("leaving out {error}"),
            Err(error) => return Err(error.into()),
        }
    }
    all.into_iter().min_by(|a, b| a.loss.total_cmp(&b.loss)).context("every trial failed")
}

/// A point of the plane, and which of two spirals it is on: 1 or -1.
#[derive(Clone)]
struct Point {
    x: f64,
    y: f64,
    side: f64,
}

fn spirals(seed: u64, count: usize) -> Vec<Point> {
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
struct Network(Vec<Neuron>);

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
    fn new(width: usize) -> Self {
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
    fn learn(&mut self, point: &Point, rate: f64) {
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

    fn loss(&self, points: &[Point]) -> f64 {
        let each = points.iter().map(|point| (-self.margin(point)).exp().ln_1p());
        each.sum::<f64>() / points.len() as f64
    }

    fn accuracy(&self, points: &[Point]) -> f64 {
        points.iter().filter(|point| self.margin(point) > 0.0).count() as f64 / points.len() as f64
    }
}
