struct Socket(i32);

fn main() {
    let socket = Socket(3);
    let _ = sendoff::task!([socket], |_| Ok(socket.0));
}
