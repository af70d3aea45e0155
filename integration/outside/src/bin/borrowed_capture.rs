fn main() {
    let owned = String::from("a");
    let name = owned.as_str();
    let _ = sendoff::task!([name], |_| Ok(name.len()));
}
