//! The parts of `Options` that do not come from the table.
#![warn(missing_docs)]

use std::fmt;

use crate::{License, Options, Settings};

/// Shows the options that are set, without the values of `env`, which may be secrets.
impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = self.0.clone();
        shown.env.iter_mut().flatten().for_each(|(_, value)| *value = "..".into());
        match serde_json::to_string(&shown) {
            Ok(json) => write!(f, "Options {json}"),
            // JSON cannot hold a path that is not UTF-8.
            Err(_) => shown.fmt(f),
        }
    }
}

#[doc(hidden)]
impl From<Options> for Settings {
    fn from(options: Options) -> Self {
        *options.0
    }
}

/// Wraps settings. It is a free function so that it stays out of the public API.
pub fn options_of(settings: Settings) -> Options {
    Options(Box::new(settings))
}

impl Options {
    /// Options with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lays `later` over these options, field by field.
    ///
    /// `env` and `sbatch` merge key by key, and a list replaces a list. A request for memory, or a
    /// count of GPUs, replaces the earlier one of any kind.
    pub fn merge(mut self, later: Options) -> Self {
        self.0.overlay(*later.0);
        self
    }

    /// Adds a licence or a hierarchical resource that the job must have to start.
    pub fn license(mut self, license: License) -> Self {
        self.0.licenses.get_or_insert_default().push(license);
        self
    }

    /// Has the scheduler mail `user` at the events in `types`, such as `"END,FAIL"`.
    pub fn mail(self, user: impl Into<String>, types: impl Into<String>) -> Self {
        self.mail_user(user).mail_type(types)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Memory;

    #[test]
    fn a_later_layer_wins_field_by_field() {
        let site = Options::new().partition("low").memory(Memory::gib(1)).gpus(2).gpu_type("a100");
        let site = site.env("A", "1").env("B", "1").sbatch("--nice", "5").setup("one");
        let mine = Options::new()
            .memory_per_cpu(Memory::mib(5))
            .gpus_per_node(1)
            .env("B", "2")
            .setup("two");
        let both = mine.clone().partition("low").gpu_type("a100").env("A", "1").sbatch("nice", "5");
        assert_eq!(site.clone().merge(mine), both);
        assert_eq!(site.clone().merge(Options::new()), site);
        Settings::from(site.merge(Options::new().gpus(0))).check_all().unwrap();
    }

    #[test]
    fn debug_shows_what_is_set_and_no_secret() {
        let options = Options::new().cpus(2).env("TOKEN", "secret");
        assert_eq!(format!("{options:?}"), r#"Options {"cpus":2,"env":{"TOKEN":".."}}"#);
    }

    /// An older build refuses a key that it does not know, even one whose value is null.
    #[test]
    fn an_option_that_is_not_set_is_never_written() {
        let options = Options::new().component(Options::new());
        assert_eq!(serde_json::to_string(&options).unwrap(), r#"{"components":[{}]}"#);
    }

    #[test]
    fn options_are_one_flat_record() {
        let options = Options::new().timeout(Duration::from_secs(90)).memory(Memory::gib(7));
        let text = r#"{"timeout":"1m30s","memory":"7G"}"#;
        assert_eq!(serde_json::to_string(&options).unwrap(), text);
        assert_eq!(serde_json::from_str::<Options>(text).unwrap(), options);
    }
}
