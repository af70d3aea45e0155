//! A task's share of its allocation, and the counts of threads that follow from it.

use anyhow::Result;
use sendoff::{Executor, Options, State, task};
use sendoff_integration::{Bed, on_every_back_end, story::bash};

on_every_back_end!(
    a_task_knows_its_cpus,
    slots_divide_a_workers_cpus,
    the_users_own_counts_stand,
    a_job_does_not_hand_its_counts_on,
);

const COUNTS: &str = "echo $SENDOFF_SLOT $SENDOFF_CPUS $OMP_NUM_THREADS ${MKL_NUM_THREADS-no} \
                      ${OPENBLAS_NUM_THREADS-no} $RAYON_NUM_THREADS :$PYTHONUNBUFFERED";

/// Where a scheduler confines a task, its libraries count the CPUs themselves.
fn is_confined(cpus: usize) -> bool {
    let machine = std::fs::read_to_string("/proc/cpuinfo").unwrap().matches("processor\t").count();
    std::thread::available_parallelism().is_ok_and(|own| own.get() <= cpus && own.get() < machine)
}

fn printed(bed: &Bed, options: Options) -> Result<String> {
    let job = bed.with(options).command(bash(COUNTS))?;
    job.result()?;
    Ok(job.stdout()?.trim().into())
}

fn a_task_knows_its_cpus(bed: &Bed) -> Result<()> {
    assert_eq!(bed.with(Options::new().cpus(3)).submit(task!(|ctx| Ok(ctx.cpus())))?.result()?, 3);
    let expected = if is_confined(3) { "0 3 no no :1" } else { "0 3 3 3 3 3 :1" };
    assert_eq!(printed(bed, Options::new().cpus(3))?, expected);
    Ok(())
}

fn slots_divide_a_workers_cpus(bed: &Bed) -> Result<()> {
    let line = "touch at-$SENDOFF_SLOT; until [ -e at-0 -a -e at-1 ]; do sleep 0.1; done
        echo $SENDOFF_SLOT $SENDOFF_CPUS $OMP_NUM_THREADS";
    let packed = bed.with(Options::new().workers(1).slots(2).cpus(3));
    let array = packed.map_commands([bash(line), bash(line)])?;
    assert_eq!(array.wait()?, State::Completed);
    let mut seen = [0, 1].map(|item| array.get(item).unwrap().stdout().unwrap());
    seen.sort();
    assert_eq!(seen, ["0 1 1\n", "1 1 1\n"]);
    Ok(())
}

fn the_users_own_counts_stand(bed: &Bed) -> Result<()> {
    let own = Options::new().env("OMP_NUM_THREADS", "7").env("PYTHONUNBUFFERED", "");
    assert_eq!(printed(bed, own.cpus(1))?, "0 1 7 no no 1 :");
    let handed = Options::new().rank_prolog("echo MKL_NUM_THREADS=5 >>$SENDOFF_ENV");
    assert_eq!(printed(bed, handed.cpus(1))?, "0 1 1 5 1 1 :1");
    Ok(())
}

fn a_job_does_not_hand_its_counts_on(bed: &Bed) -> Result<()> {
    let folder = bed.path("inner");
    let outer = bed.with(Options::new().cpus(1)).submit(task!([folder], |_| {
        let inner = Executor::local(folder)?.with(Options::new().cpus(3));
        let job = inner.command(bash("echo ${OMP_NUM_THREADS-3}"))?;
        job.result()?;
        Ok(job.stdout()?)
    }))?;
    assert_eq!(outer.result()?, "3\n");
    Ok(())
}
