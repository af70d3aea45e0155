//! A user's program, which `project.rs` links to C libraries. Each of those sets a variable as it is
//! loaded, so the program tells which it has without calling any.

use std::{env, error::Error, io, path::Path, time::Duration};

use sendoff::{Executor, Options, task};

/// The words of the libraries that this process has loaded.
fn words() -> String {
    let ours = env::vars().filter(|(name, _)| name.starts_with("LIBRARY_WORD_"));
    let mut words: Vec<String> = ours.map(|(_, word)| word).collect();
    words.sort();
    words.join(" ")
}

/// A job inherits its submitter's variables, and must not pass for having loaded a library by that.
fn executor(folder: &Path) -> sendoff::Result<Executor> {
    let mut options = Options::new().env("SENDOFF_LOCAL_CPUS", "4");
    for (name, _) in env::vars().filter(|(name, _)| name.starts_with("LIBRARY_WORD_")) {
        options = options.env(name, "unloaded");
    }
    Ok(Executor::local(folder)?.with(options))
}

pub fn main() -> Result<(), Box<dyn Error>> {
    sendoff::init();
    let args: Vec<String> = env::args().skip(1).collect();
    let (action, folder) = (args[0].as_str(), Path::new(&args[1]).to_owned());
    let (plain, held) = (executor(&folder)?, executor(&folder)?.with(Options::new().hold(true)));
    if action == "pause" {
        println!("started");
        io::stdin().read_line(&mut String::new())?;
    }
    let said = match action {
        "submit" | "pause" => held.submit(task!(|_| Ok(words())))?.id().to_string(),
        "nest" => {
            let outer = task!([folder], |_| {
                let inner = task!(|_| Ok(words()));
                let here = executor(&folder)?.submit(inner)?.result()?;
                let inner = task!(|_| Ok(words()));
                let there = executor(&folder.join("other"))?.submit(inner)?.result()?;
                Ok(format!("{here}, {there}"))
            });
            held.submit(outer)?.id().to_string()
        }
        "ssh" => {
            let remote = held.with(Options::new().login("stand-in"));
            remote.submit(task!(|_| Ok(words())))?.id().to_string()
        }
        "variable" => plain.submit(task!(|_| Ok(env::var("odd.name")?)))?.result()?,
        "doctor" => format!("{:?}", plain.doctor(Some(Duration::from_secs(120)))),
        _ => return Err("no such action".into()),
    };
    println!("{said}");
    Ok(())
}
