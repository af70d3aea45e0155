fn main() {
    let (listed, forgotten) = (5, 7);
    let _ = sendoff::task!([listed], |_| Ok(listed + forgotten));
}
