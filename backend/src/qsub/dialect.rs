//! How each scheduler's `qsub` spells its directives and its time limit.

/// Whose directives a script has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Pbs,
    GridEngine,
}

impl Dialect {
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Pbs => "#PBS",
            Self::GridEngine => "#$",
        }
    }

    /// The resource that is a job's time limit.
    pub(crate) const fn time_limit(self) -> &'static str {
        match self {
            Self::Pbs => "walltime",
            Self::GridEngine => "h_rt",
        }
    }

    /// Whether this `NAME=VALUE` is the time limit.
    pub(crate) fn is_time_limit(self, resource: &str) -> bool {
        resource.split_once('=').is_some_and(|(name, _)| name.trim() == self.time_limit())
    }

    /// The numbers and the text of its directives. PBS stops at the first command, and Grid Engine reads on.
    pub(super) fn lines(self, text: &str) -> impl Iterator<Item = (usize, &str)> {
        let is_before_commands = move |(_, line): &(usize, &str)| {
            self == Self::GridEngine
                || line.trim().is_empty()
                || line.trim_start().starts_with(['#', ':'])
        };
        let lines = (1..).zip(text.lines()).take_while(is_before_commands);
        let own = lines.filter_map(move |(number, line)| {
            Some((number, line.strip_prefix(self.prefix())?.trim()))
        });
        own.filter(|(_, rest)| rest.starts_with('-'))
    }

    pub fn is_in(self, script: &[u8]) -> bool {
        self.lines(&String::from_utf8_lossy(script)).next().is_some()
    }

    /// How many words follow an option.
    pub(super) fn values_of(self, option: &str) -> usize {
        match (self, option) {
            (_, "-h" | "-V") | (Self::Pbs, "-I" | "-X" | "-z" | "-f") => 0,
            (
                Self::GridEngine,
                "-cwd" | "-notify" | "-hard" | "-soft" | "-clear" | "-terse" | "-verify",
            ) => 0,
            (Self::GridEngine, "-pe") => 2,
            _ => 1,
        }
    }
}
