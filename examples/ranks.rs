//! Starts three ranks, which meet at the job's rendezvous address.

use std::{
    io::{Write, read_to_string},
    net::{TcpListener, TcpStream},
    thread::sleep,
    time::Duration,
};

use sendoff::{Executor, Options, task};

fn main() -> anyhow::Result<()> {
    sendoff::init();
    let executor = Executor::auto("logs")?.with(Options::new().tasks_per_node(3));

    let job = executor.submit(task!(|ctx| {
        if ctx.rank() == 0 {
            let listener = TcpListener::bind(ctx.rendezvous())?;
            let peers = listener.incoming().take(ctx.world_size() as usize - 1);
            let heard: Result<Vec<_>, _> = peers.map(|peer| read_to_string(peer?)).collect();
            return Ok(format!("heard {:?}", heard?));
        }
        // Rank 0 may not listen yet. If it fails, sendoff ends this rank too.
        let mut leader = loop {
            match TcpStream::connect(ctx.rendezvous()) {
                Ok(leader) => break leader,
                Err(_) => sleep(Duration::from_millis(50)),
            }
        };
        write!(leader, "hello from rank {}", ctx.rank())?;
        Ok(format!("spoke from {}", ctx.hosts()[ctx.node_rank() as usize]))
    }))?;

    for (rank, result) in job.results()?.iter().enumerate() {
        println!("rank {rank} {result}");
    }
    Ok(())
}
