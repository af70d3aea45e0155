fn fit(rate: f64) -> f64 {
    rate
}

fn main() {
    let _ = sendoff::task!(fit);
}
