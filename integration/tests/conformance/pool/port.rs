//! Who gets in at the hub's port, and what happens when it is gone.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use sendoff::{Executor, Failure, Needs, Options, PoolEventKind, State, task};
use sendoff_integration::{
    Bed, PATIENCE, on_every_back_end,
    pool::{await_event, await_request, events, open, single, worker_for},
    until,
};

on_every_back_end!(
    a_worker_with_the_wrong_secret_gets_no_call,
    idle_and_garbage_connections_keep_no_worker_out,
    a_worker_leaves_when_its_hub_is_gone,
);

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

fn a_worker_with_the_wrong_secret_gets_no_call(bed: &Bed) -> Result<()> {
    let secrets = || files_under(&bed.folder().join("pools"));
    let pool = open(bed, [single(1).options(Options::new().hold(true))])?;
    let [ours] = &secrets()[..] else { panic!("{:?}", secrets()) };
    assert_eq!(fs::metadata(ours)?.permissions().mode() & 0o777, 0o600);
    let _other_pool = open(bed, [])?;
    let theirs = secrets().into_iter().find(|path| path != ours).unwrap();
    let secret = fs::read(ours)?;

    fs::copy(theirs, ours)?;
    let call = pool.submit(task!(|ctx| Ok(ctx.job_id())), Needs::new())?;
    bed.attach::<()>(await_request(&pool))?.release()?;
    let why = await_event(&pool, PoolEventKind::Fail).reason.unwrap();
    assert!(why.contains("does not share this worker's secret"), "{why}");
    until("the hub has dropped it", || pool.status().unwrap().rejected == 1);
    assert!(!call.is_finished() && events(&pool, PoolEventKind::Attach).is_empty());

    fs::write(ours, &secret)?;
    let second = await_request(&pool);
    bed.attach::<()>(second)?.release()?;
    assert_eq!(call.result()?, second);

    // These bytes of a PKCS #8 document are the private key.
    let key = &secret[16..48];
    for path in files_under(&bed.folder().join("jobs")) {
        let bytes = fs::read(&path).unwrap_or_default();
        assert!(!bytes.windows(key.len()).any(|window| window == key), "{}", path.display());
    }
    Ok(())
}

fn idle_and_garbage_connections_keep_no_worker_out(bed: &Bed) -> Result<()> {
    let pool = open(bed, [single(1)])?;
    let address = pool.status()?.address;
    let greet = |bytes: &[u8]| -> Result<TcpStream> {
        let mut stranger = TcpStream::connect(address)?;
        stranger.set_read_timeout(Some(PATIENCE))?;
        stranger.write_all(bytes)?;
        Ok(stranger)
    };
    let is_dropped = |mut stranger: TcpStream| match stranger.read_to_end(&mut Vec::new()) {
        Ok(_) => true,
        Err(cause) => cause.kind() == std::io::ErrorKind::ConnectionReset,
    };
    for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 4096], &[0x16, 3, 1, 0xff, 0xff]] {
        assert!(is_dropped(greet(garbage)?));
    }
    // More than the hub keeps: half say nothing, and half begin a handshake and stall.
    let idle = (0..140).map(|n| greet(&[0x16, 3, 1][..n % 2 * 3])).collect::<Result<Vec<_>>>()?;
    let worker = worker_for(&pool, Needs::new())?;
    assert!(pool.status()?.rejected >= 3 + 140 - 128);

    assert!(idle.into_iter().all(is_dropped));
    assert_eq!(worker_for(&pool, Needs::new())?, worker);
    Ok(())
}

fn a_worker_leaves_when_its_hub_is_gone(bed: &Bed) -> Result<()> {
    let folder = bed.folder().to_owned();
    let dies = task!([name = bed.name().to_owned(), folder, options = bed.options()], |_| {
        let pool = open(&Executor::named(&name, folder)?.with(options), [single(1)])?;
        worker_for(&pool, Needs::new())?;
        std::process::exit(9);
        #[expect(unreachable_code)]
        Ok(())
    });
    let owner = Executor::local(bed.path("owner"))?.submit(dies)?;
    let error = owner.result().unwrap_err();
    assert!(matches!(error.failure(), Some(Failure::Exit { code: 9, .. })), "{error}");
    let worker = bed.jobs().next().unwrap()?;
    assert_eq!(worker.wait()?, State::Completed);
    assert!(bed.attach::<()>(worker.id())?.stderr()?.contains("its hub is gone"));
    Ok(())
}

#[test]
fn a_local_hub_listens_on_loopback() -> Result<()> {
    let bed = Bed::new("local");
    let pool = sendoff::Pool::new(&bed, sendoff::PoolConfig::new())?;
    assert!(pool.status()?.address.ip().is_loopback());

    let taken = sendoff::PoolConfig::new().listen(pool.status()?.address);
    let error = sendoff::Pool::new(&bed, taken).unwrap_err();
    assert!(error.to_string().contains("cannot listen on 127.0.0.1"), "{error}");
    Ok(())
}
