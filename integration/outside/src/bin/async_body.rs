fn main() {
    let _ = sendoff::task!(|_| async { Ok(1) });
}
