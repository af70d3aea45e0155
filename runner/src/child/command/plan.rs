//! Which of a command's processes get its stop signal, and when. No I/O happens here.
//!
//! The signal is for the programs that catch it. Whatever they need in order to save must not get
//! it: their loaders, the `tee` behind them and the wrappers above them.

use nix::sys::signal::Signal;

use super::member::{Kind, Member};

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Plan {
    /// These get the signal now.
    pub told: Vec<u32>,
    /// Shells that would go on to their next command as if the last had finished. Each is paused,
    /// and gets the signal once those that were told below it have ended.
    pub paused: Vec<u32>,
    /// Shells that ignore the signal, so that their next commands run.
    pub awaited: Vec<u32>,
    /// Subprocesses of a program that was told, each after that program. They are planned for if it
    /// turns out to wait for them.
    pub postponed: Vec<(u32, u32)>,
    /// Commands in the foreground of a shell with a trap, which runs only once they have ended.
    pub in_the_way: Vec<u32>,
}

pub(super) struct Planner<'a> {
    pub members: &'a [Member],
    pub signal: Signal,
}

impl Planner<'_> {
    fn children(&self, parent: u32) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(move |member| member.stat.parent == parent)
    }

    /// The plan for these processes and all below them.
    pub fn plan(&self, is_top: impl Fn(&Member) -> bool) -> Plan {
        let mut plan = Plan::default();
        self.members.iter().filter(|top| is_top(top)).for_each(|top| self.add(top, &mut plan));
        plan
    }

    fn add(&self, member: &Member, plan: &mut Plan) {
        let (pid, signal, before) = (member.stat.pid, self.signal, plan.told.len());
        let is_sigterm = signal == Signal::SIGTERM;
        let add_children = |plan: &mut Plan| self.children(pid).for_each(|it| self.add(it, plan));
        match member.kind {
            Kind::Loader => {}
            Kind::Srun | Kind::ShieldedSrun => plan.told.push(pid),
            Kind::Mpi if !is_sigterm => plan.told.push(pid),
            Kind::Program if member.catches(signal) => {
                plan.told.push(pid);
                for child in self.children(pid) {
                    // A fork has its parent's handlers, and any service catches SIGTERM.
                    match is_sigterm || child.stat.is_fork() {
                        true => plan.postponed.push((pid, child.stat.pid)),
                        false => self.add(child, plan),
                    }
                }
            }
            Kind::Program | Kind::Wrapper | Kind::Mpi => add_children(plan),
            Kind::Shell => {
                add_children(plan);
                let has_a_saver = plan.told.len() > before;
                if member.surely_traps(signal) {
                    if !has_a_saver {
                        self.add_foreground(pid, plan);
                    }
                    plan.told.push(pid);
                } else if has_a_saver && member.ignores(signal) {
                    plan.awaited.push(pid);
                } else if has_a_saver {
                    plan.paused.push(pid);
                }
            }
        }
    }

    fn add_foreground(&self, parent: u32, plan: &mut Plan) {
        for child in self.children(parent).filter(|child| !child.is_in_background()) {
            plan.in_the_way.push(child.stat.pid);
            self.add_foreground(child.stat.pid, plan);
        }
    }
}

#[cfg(test)]
mod tests {
    use sendoff_store::Stat;

    use super::{Kind::*, *};

    /// Each process is its parent, its kind and letters: it `c`atches the signal, `i`gnores it, has an
    /// `e`xit trap, is a `f`ork or is in the `b`ackground. They are numbered from 1.
    fn plan(signal: Signal, processes: &[(u32, Kind, &str)]) -> Plan {
        let member = |(pid, &(parent, kind, letters)): (u32, &(u32, Kind, &str))| {
            let bit = |wanted: &[char], signal: Signal| {
                if letters.contains(wanted) { Stat::bit(signal as i32) } else { 0 }
            };
            let stat = Stat {
                pid,
                parent,
                flags: if letters.contains('f') { u64::MAX } else { 0 },
                caught: bit(&['c', 'e'], signal) | bit(&['e'], Signal::SIGVTALRM),
                ignored: bit(&['i'], signal) | bit(&['b'], Signal::SIGQUIT),
                ..Stat::of(std::process::id()).unwrap()
            };
            Member { stat, kind }
        };
        let members = Vec::from_iter((1..).zip(processes).map(member));
        Planner { members: &members, signal }.plan(|top| top.stat.parent == 0)
    }

    fn telling(told: &[u32]) -> Plan {
        Plan { told: told.into(), ..Plan::default() }
    }

    #[test]
    fn the_saver_is_told_and_what_it_needs_is_spared() {
        for signal in [Signal::SIGTERM, Signal::SIGUSR1] {
            let pipeline = [(0, Shell, "e"), (1, Program, "c"), (1, Program, "")];
            assert_eq!(plan(signal, &pipeline), Plan { paused: vec![1], ..telling(&[2]) });
            let torchrun =
                [(0, Wrapper, "c"), (1, Program, "c"), (1, Program, "c"), (2, Loader, "cf")];
            assert_eq!(
                plan(signal, &torchrun),
                Plan { postponed: vec![(2, 4)], ..telling(&[2, 3]) }
            );
            let forked_savers = [(0, Program, ""), (1, Program, "cf"), (1, Program, "cf")];
            assert_eq!(plan(signal, &forked_savers), telling(&[2, 3]));
            assert_eq!(plan(signal, &[(0, Wrapper, "c"), (1, Program, "")]), Plan::default());
        }
    }

    #[test]
    fn a_program_below_a_saver_is_told_at_once_only_by_a_chosen_signal() {
        let two = [(0, Program, "c"), (1, Program, "c")];
        assert_eq!(plan(Signal::SIGUSR1, &two), telling(&[1, 2]));
        assert_eq!(plan(Signal::SIGTERM, &two), Plan { postponed: vec![(1, 2)], ..telling(&[1]) });
        let mpi = [(0, Mpi, "c"), (1, Program, "c")];
        assert_eq!(plan(Signal::SIGUSR1, &mpi), telling(&[1]));
        assert_eq!(plan(Signal::SIGTERM, &mpi), telling(&[2]));
    }

    #[test]
    fn a_shell_does_as_its_script_says() {
        let of = |processes: &[_]| plan(Signal::SIGTERM, processes);
        assert_eq!(of(&[(0, Shell, "c"), (1, Program, "c")]), telling(&[2, 1]));
        let working = [(0, Shell, "c"), (1, Program, ""), (1, Program, "b")];
        assert_eq!(of(&working), Plan { in_the_way: vec![2], ..telling(&[1]) });
        let staging_out = [(0, Shell, "i"), (1, Srun, ""), (2, Srun, "f")];
        assert_eq!(of(&staging_out), Plan { awaited: vec![1], ..telling(&[2]) });
    }
}
