//! Named sets of options, from `sendoff.toml`.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    path::{Path, PathBuf},
};

use sendoff_options::{OPTIONS, OptionRow, Settings, options_of};
use sendoff_store::error;

use crate::{
    Error, Executor, Options, Result,
    config::{self, Config, ConfigPaths, TomlEntry},
    executor::parse_backend,
};

const DEFAULT_NAME: &str = "default";
const DEFAULT_FOLDER: &str = "logs";

/// Other tools' names for options, which are nearer in spelling to a wrong option than to the right one.
const OTHER_NAMES: &[(&str, &str)] = &[("mem-gb", "memory"), ("dependency", "after")];

/// A `[profile.NAME]` table of `sendoff.toml`: an executor, a folder and any [`Options`].
///
/// ```toml
/// [profile.gpu]
/// executor = "slurm"
/// folder = "logs"
/// partition = "gpu"
/// timeout = "2h"
/// ```
///
/// The project's file is the nearest one from the current directory upwards. The user's is
/// `~/.config/sendoff/sendoff.toml`, or under `XDG_CONFIG_HOME`. Where both have the profile, the
/// project's overrides the user's field by field. A file that someone else can write is ignored,
/// with a notice.
///
/// [`Executor::profile`] is the short way to use one.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    executor: Option<String>,
    folder: Option<PathBuf>,
    options: Options,
}

impl Profile {
    /// The profile with this name. The one named `default` is empty if no file has it.
    ///
    /// # Errors
    ///
    /// If there is no such profile, a file is not TOML, or this profile has an unknown key or a
    /// wrong value. The message gives the file and the line.
    pub fn load(name: &str) -> Result<Self> {
        Self::from_config(&Config::load(&ConfigPaths::current())?, name)
    }

    /// The profile that `SENDOFF_PROFILE` names, or else the one named `default`.
    pub fn current() -> Result<Self> {
        Self::load(&variable("SENDOFF_PROFILE").unwrap_or(DEFAULT_NAME.into()).to_string_lossy())
    }

    /// For [`Executor::named`]: the profile's executor, unless `SENDOFF_EXECUTOR` names one, or else `auto`.
    pub fn executor(&self) -> &str {
        let is_overridden = variable("SENDOFF_EXECUTOR").is_some_and(|name| name != "auto");
        self.executor.as_deref().filter(|_| !is_overridden).unwrap_or("auto")
    }

    /// `SENDOFF_FOLDER`, or else the profile's folder, or else `logs`.
    pub fn folder(&self) -> PathBuf {
        let chosen = variable("SENDOFF_FOLDER").map(PathBuf::from).or_else(|| self.folder.clone());
        chosen.unwrap_or_else(|| DEFAULT_FOLDER.into())
    }

    /// The profile's options.
    pub fn options(&self) -> Options {
        self.options.clone()
    }

    pub(crate) fn from_config(config: &Config, name: &str) -> Result<Self> {
        let (mut profile, mut names) = (Self::default(), BTreeSet::new());
        for file in &config.files {
            let Some(profiles) = file.root()?.get("profile") else { continue };
            for table in profiles.entries()? {
                let entries = table.entries()?;
                if table.key == name {
                    profile.overlay(&entries)?;
                }
                names.insert(table.key);
            }
        }
        match names.contains(name) || name == DEFAULT_NAME {
            true => Ok(profile),
            false => Err(missing(config, name, &names)),
        }
    }

    fn overlay(&mut self, entries: &[TomlEntry]) -> Result<()> {
        for entry in entries {
            match entry.key.as_str() {
                "executor" => self.executor = Some(executor(entry)?),
                "folder" => self.folder = Some(place(entry, &entry.read::<PathBuf>()?, entries)?),
                _ => {}
            }
        }
        let later = options_of(options_among(entries, &["executor", "folder"])?);
        self.options = self.options().merge(later);
        Ok(())
    }
}

impl Executor {
    /// The executor, the folder and the options of a [`Profile`] in `sendoff.toml`.
    ///
    /// `SENDOFF_EXECUTOR` and `SENDOFF_FOLDER` override the profile. No other constructor reads the file.
    pub fn profile(name: &str) -> Result<Self> {
        let profile = Profile::load(name)?;
        Ok(Self::named(profile.executor(), profile.folder())?.with(profile.options()))
    }
}

fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn executor(entry: &TomlEntry) -> Result<String> {
    let name: String = entry.read()?;
    if name != "auto" {
        parse_backend(&name, "executor").map_err(|wrong| entry.fault(wrong))?;
    }
    Ok(name)
}

/// Reads the options in a table whose only other keys are `others`.
pub(crate) fn options_among(entries: &[TomlEntry], others: &[&str]) -> Result<Settings> {
    // Within one table nothing overrides, so that a conflict there is refused and not hidden.
    let mut layer = Settings::default();
    for entry in entries.iter().filter(|entry| !others.contains(&entry.key.as_str())) {
        layer.replace_fields(option(entry, entries, others)?);
    }
    Ok(layer)
}

/// Resolves the path of a job's folder or working directory. In a table with a `login`, a relative
/// one starts at the home directory on that host.
fn place(entry: &TomlEntry, path: &Path, table: &[TomlEntry]) -> Result<PathBuf> {
    let here = entry.anchor(path)?;
    let has_login = table.iter().any(|entry| entry.key == "login");
    Ok(if has_login { Path::new(".").join(path.strip_prefix("~").unwrap_or(path)) } else { here })
}

/// The option that `key` stands for in another tool, or as one of the command's flags.
fn option_spelled(key: &str) -> Option<&'static str> {
    let key = key.replace('_', "-");
    let spellings = |row: &OptionRow| row.flag.map_or("", |flag| flag.spellings).split(' ');
    let by_flag = OPTIONS.iter().find(|row| spellings(row).any(|spelling| spelling == key));
    let by_tool = OTHER_NAMES.iter().find(|(name, _)| *name == key);
    by_flag.map(|row| row.name).or(by_tool.map(|(_, ours)| *ours))
}

/// Reads and checks one option, as settings in which only it is set.
fn option(entry: &TomlEntry, table: &[TomlEntry], others: &[&str]) -> Result<Settings> {
    if !Settings::NAMES.contains(&entry.key.as_str()) {
        return Err(match option_spelled(&entry.key) {
            Some(ours) => entry.unknown([ours]),
            None => entry.unknown(Settings::NAMES.iter().chain(others).copied()),
        });
    }
    let mut settings: Settings = entry.read_as_field()?;
    sendoff_backend::validate_values(&settings).map_err(|wrong| entry.fault(wrong))?;
    settings.cwd = settings.cwd.map(|cwd| place(entry, &cwd, table)).transpose()?;
    for path in settings.snapshot.iter_mut().flatten() {
        *path = entry.anchor(path)?;
    }
    Ok(settings)
}

fn missing(config: &Config, name: &str, names: &BTreeSet<String>) -> Error {
    let files: Vec<_> = config.files.iter().map(|file| file.path.as_path()).collect();
    let files = files.into_iter().map(Path::to_string_lossy).collect::<Vec<_>>().join(" or ");
    let mut message = match config::nearest(name, names.iter().map(String::as_str)) {
        Some(nearest) => {
            format!("there is no profile {name:?} in {files}; did you mean {nearest:?}?")
        }
        None if files.is_empty() => format!(
            "there is no profile {name:?}: no sendoff.toml is here, above, or in ~/.config/sendoff"
        ),
        None => format!("there is no profile {name:?}; add it to {files} as [profile.NAME]"),
    };
    message.extend(config.ignored.iter().map(|why| format!("\n{why}")));
    error::invalid(message)
}

#[cfg(test)]
mod tests;
