fn main() -> anyhow::Result<()> {
    let params = vec![1_u32, 2];
    sendoff::Executor::local("logs")?.map(&params, sendoff::task!(|_, n: u32| Ok(n)))?;
    Ok(())
}
