//! What a row of the table of options says, and the macro that turns the rows into code.

use std::collections::BTreeMap;

/// What a back end does with an option that is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    /// The back end, or sendoff on top of it, carries the option out.
    Honour,
    /// It is honoured, and an update may change it while the job waits.
    Update,
    /// It is ignored, with a notice.
    Ignore,
    /// It is ignored without a notice, because it has no meaning there.
    Unused,
    /// It is refused by name. With `ignore_unsupported` it is ignored, with a notice.
    Refuse,
    /// It is refused by name, even with `ignore_unsupported`.
    Forbid,
}

/// What an option applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptionScope {
    /// Each component of a heterogeneous job may have a value of its own.
    Component,
    /// The whole job has one value.
    Job,
}

/// One option, as the table describes it.
pub struct OptionRow {
    /// The name of its field in `Settings`, and its key in TOML and JSON.
    pub name: &'static str,
    /// The heading that it has in the command's help.
    pub group: &'static str,
    pub scope: OptionScope,
    /// One entry for each back end, in the order of `BackendColumn`.
    pub support: &'static [Support],
    pub flag: Option<OptionFlag>,
}

/// The command's flag for an option.
#[derive(Clone, Copy)]
pub struct OptionFlag {
    /// The spellings beside the option's own name, with spaces between. A single letter is the
    /// short flag, and the help shows the first long one.
    pub spellings: &'static str,
    pub value: FlagValue,
    pub help: &'static str,
}

/// How a flag's text becomes its option's value. A variant's text names the value in the help.
#[derive(Clone, Copy)]
pub enum FlagValue {
    /// It takes nothing, or `=false` to undo a profile.
    Switch,
    Text(&'static str),
    Count,
    /// It takes a count, which may have a type of GPU and a colon before it.
    Gpus,
    /// Each use adds one element to a list.
    List(&'static str),
    /// It takes several elements, with commas between those that are not in brackets.
    Commas(&'static str),
    /// Each use adds to one text, after a comma.
    Joined(&'static str),
    /// It takes several exit codes, with commas between.
    Codes,
    /// Each use adds one element, which is itself written as flags.
    Flags,
    /// It takes several elements, quoted as in a shell.
    Words,
    /// Each use adds one `NAME=VALUE` to a map.
    Pairs,
    /// Each use adds one option of another program to a map, as `NAME` or `NAME=VALUE`.
    LongOptions,
    /// It takes anything that names a job.
    OneJob,
    /// Each use adds one job to a list.
    Jobs,
}

// A row names one of the next five functions as the body of its builder method.

pub fn set<T>(field: &mut Option<T>, value: impl Into<T>) {
    *field = Some(value.into());
}

pub fn push<T>(field: &mut Option<Vec<T>>, value: impl Into<T>) {
    field.get_or_insert_default().push(value.into());
}

pub fn collect<T>(field: &mut Option<Vec<T>>, values: impl IntoIterator<Item = impl Into<T>>) {
    *field = Some(values.into_iter().map(Into::into).collect());
}

pub type TextMap = BTreeMap<String, String>;

pub fn insert(field: &mut Option<TextMap>, name: impl Into<String>, value: impl Into<String>) {
    field.get_or_insert_default().insert(name.into(), value.into());
}

/// Inserts the long option of another program, without the `--` that its name may have.
pub fn insert_long(field: &mut Option<TextMap>, name: impl Into<String>, value: impl Into<String>) {
    let name = name.into();
    insert(field, name.strip_prefix("--").unwrap_or(&name), value);
}

/// Defines one builder method, under the first of the names in brackets.
macro_rules! builder_method {
    ($(#[$doc:meta])* [$method:ident $($unused:ident)?] $field:ident $store:ident($($arg:ident: $kind:ty),+)) => {
        $(#[$doc])*
        pub fn $method(mut self, $($arg: $kind),+) -> Self {
            $crate::row::$store(&mut self.0.$field, $($arg),+);
            self
        }
    };
}

/// Defines `BackendColumn`, `Settings`, the builder methods of `Options` and the list `OPTIONS`.
macro_rules! option_table {
    (
        columns: [$($column:ident $title:literal),+];
        $($group:literal {$(
            $(#[$doc:meta])*
            $field:ident $(as $method:ident)?: $type:ty = $store:ident($($arg:ident: $kind:ty),+), $check:ident,
            $scope:ident, $support:expr $(, $spellings:literal, $value:expr, $help:literal)?;
        )+})+
    ) => {
        /// A back end's column in the table of options.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum BackendColumn { $($column),+ }

        /// What messages call each back end. A row with another number of columns does not compile.
        pub(crate) const TITLES: &[&str] = &[$($title),+];

        /// Every option, in the order of the command's help.
        pub const OPTIONS: &[OptionRow] = &[$($(OptionRow {
            name: stringify!($field),
            group: $group,
            scope: OptionScope::$scope,
            support: &$support as &[Support; TITLES.len()],
            flag: [$(Some(OptionFlag { spellings: $spellings, value: $value, help: $help }),)? None][0],
        },)+)+];

        /// The fields of `Options`, for sendoff's own crates. `None` means unset.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Settings {
            $($(#[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>,)+)+
        }

        impl Settings {
            /// The names of all fields.
            pub const NAMES: &[&str] = &[$($(stringify!($field),)+)+];

            /// The names of the fields that are set.
            pub fn names(&self) -> Vec<&'static str> {
                [$($(self.$field.is_some().then_some(stringify!($field)),)+)+].into_iter().flatten().collect()
            }

            /// Takes each field that `later` sets. Unlike `overlay`, it leaves conflicts in place.
            pub fn replace_fields(&mut self, later: Settings) {
                $($(self.$field = later.$field.or(self.$field.take());)+)+
            }

            /// Takes out the fields whose names are wanted.
            pub fn take_fields(&mut self, is_wanted: impl Fn(&str) -> bool) -> Settings {
                Settings { $($($field: self.$field.take_if(|_| is_wanted(stringify!($field))),)+)+ }
            }

            /// Runs the check of each option that is set.
            pub(crate) fn check_each_value(&self) -> sendoff_store::Result<()> {
                $($(self.$field.iter().try_for_each(|value| $crate::checks::$check(stringify!($field), value))?;)+)+
                Ok(())
            }
        }

        impl Options {
            $($($crate::row::builder_method! { $(#[$doc])* [$($method)? $field] $field $store($($arg: $kind),+) })+)+
        }
    };
}

pub(crate) use {builder_method, option_table};
