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

/// Where a scheduler confines a task, its libraries count the CPUs themselves. That can differ
/// from job to job, so the job says which of the two lines is right.
fn assert_prints(bed: &Bed, options: Options, [free, confined]: [&str; 2]) -> Result<()> {
    let line = format!(
        "{COUNTS}; own=$(env -u OMP_NUM_THREADS nproc); echo $((own <= SENDOFF_CPUS && own < $(nproc --all)))"
    );
    let job = bed.with(options).command(bash(&line))?;
    job.result()?;
    let printed = job.stdout()?;
    let (counts, is_confined) = printed.trim().split_once('\n').unwrap();
    assert_eq!(counts, if is_confined == "1" { confined } else { free });
    Ok(())
}

fn a_task_knows_its_cpus(bed: &Bed) -> Result<()> {
    assert_eq!(bed.with(Options::new().cpus(3)).submit(task!(|ctx| Ok(ctx.cpus())))?.result()?, 3);
    assert_prints(bed, Options::new().cpus(3), ["0 3 3 3 3 3 :1", "0 3 no no :1"])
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
    assert_prints(bed, own.cpus(1), ["0 1 7 no no 1 :", "0 1 7 no no :"])?;
    let handed = Options::new().rank_prolog("echo MKL_NUM_THREADS=5 >>$SENDOFF_ENV");
    assert_prints(bed, handed.cpus(1), ["0 1 1 5 1 1 :1", "0 1 5 no :1"])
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
