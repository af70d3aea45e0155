fn main() {
    let seen = Vec::<u32>::new();
    let _ = sendoff::task!([seen], |_, n: u32| {
        seen.push(n);
        Ok(n)
    });
}
