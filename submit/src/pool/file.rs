//! The `[pool]` table of `sendoff.toml`.

use sendoff_backend::{BackendKind, Span, options_of};

use super::config::{PoolConfig, WorkerProfile};
use crate::{
    Options, Result,
    config::{Config, ConfigPaths, TomlEntry},
    profile::options_among,
};

const OWN_KEYS: &[&str] = &["labels", "max_workers", "max_idle", "provision_timeout", "max_tries"];

impl PoolConfig {
    /// The `[pool]` table of the files that [`Profile`](crate::Profile) reads. Without one, there are no profiles.
    ///
    /// ```toml
    /// [pool.profile.gpu]
    /// cpus = 8
    /// gpus = 2
    /// partition = "gpu"
    /// labels = ["a100"]
    /// max_idle = "10m"
    /// ```
    ///
    /// # Errors
    ///
    /// If a file is not TOML, or the table has an unknown key or a wrong value. The message gives
    /// the file and the line.
    pub fn load() -> Result<Self> {
        Self::from_config(&Config::load(&ConfigPaths::current())?)
    }

    fn from_config(config: &Config) -> Result<Self> {
        let mut pool = Self::new();
        for file in &config.files {
            let Some(table) = file.root()?.get("pool") else { continue };
            for entry in table.entries()? {
                match entry.key.as_str() {
                    "listen" => pool.listen = Some(entry.read()?),
                    "advertise" => pool.advertise = Some(entry.read()?),
                    "profile" => {
                        for table in entry.entries()? {
                            let earlier = pool.profiles.iter().find(|one| one.0.name == table.key);
                            let earlier =
                                earlier.cloned().unwrap_or(WorkerProfile::new(&table.key));
                            pool = pool.profile(overlay(earlier, &table)?);
                        }
                    }
                    _ => return Err(entry.unknown(["listen", "advertise", "profile"])),
                }
            }
        }
        Ok(pool)
    }
}

fn overlay(mut profile: WorkerProfile, table: &TomlEntry) -> Result<WorkerProfile> {
    let entries = table.entries()?;
    for entry in &entries {
        match entry.key.as_str() {
            "labels" => profile.0.labels = entry.read()?,
            "max_workers" => profile.0.max_workers = entry.read()?,
            "max_idle" => profile.0.max_idle = entry.read::<Span>()?.0,
            "provision_timeout" => profile.0.provision_timeout = Some(entry.read::<Span>()?.0),
            "max_tries" => profile.0.max_tries = entry.read()?,
            _ => continue,
        }
        profile.0.check().map_err(|why| entry.fault(why))?;
    }
    let profile = profile.options(options_of(options_among(&entries, OWN_KEYS)?));
    // Options that conflict under any executor are reported now, while their line is known.
    let asked = sendoff_backend::Settings::from(profile.0.options.clone());
    let base =
        Options::new().gpus(u32::from(asked.gpu_type.is_some() || asked.memory_per_gpu.is_some()));
    profile.0.clone().resolve(&base, BackendKind::Local).map_err(|why| table.fault(why))?;
    Ok(profile)
}

#[cfg(test)]
mod tests {
    use std::{fs, time::Duration};

    use super::*;
    use crate::{Memory, Profile};

    fn config(user: &str, project: Option<&str>) -> Result<Config> {
        let dir = tempfile::tempdir().unwrap();
        let user_file = dir.path().join("user.toml");
        fs::write(&user_file, user).unwrap();
        project.inspect(|text| fs::write(dir.path().join("sendoff.toml"), text).unwrap());
        Config::load(&ConfigPaths { cwd: Some(dir.path().into()), user_file: Some(user_file) })
    }

    #[test]
    fn the_project_lies_over_the_user() -> Result<()> {
        assert_eq!(PoolConfig::from_config(&config("", None)?)?, PoolConfig::new());

        let user = "[pool]\nlisten = '127.0.0.1:7000'\nadvertise = 'login1'\n\
                    [pool.profile.gpu]\ncpus = 2\ngpus = 1\nmax_workers = 9\nsetup = ['module load cuda']";
        let project = "[pool.profile.gpu]\ncpus = 8\nmemory = '2G'\nlabels = ['a100']\n\
                       max_idle = '10m'\nprovision_timeout = '30s'\nmax_tries = 2";
        let gpu = WorkerProfile::new("gpu").cpus(8).gpus(1).memory(Memory::gib(2)).label("a100");
        let gpu = gpu.setup("module load cuda").max_workers(9).max_tries(2);
        let gpu = gpu.max_idle(Duration::from_secs(600)).provision_timeout(Duration::from_secs(30));
        let expected = PoolConfig::new().listen(([127, 0, 0, 1], 7000)).advertise("login1");
        assert_eq!(PoolConfig::from_config(&config(user, Some(project))?)?, expected.profile(gpu));
        Ok(())
    }

    #[test]
    fn a_broken_table_is_an_error_with_its_line_for_the_pool_alone() -> Result<()> {
        for (text, words) in [
            ("[pool]\nlisten = 'nowhere'", "line 2: listen"),
            ("[pool]\n\nprofiles = 1", "line 3: unknown key \"profiles\"; did you mean `profile`?"),
            ("[pool.profile.a]\ncpus = 'many'", "line 2: cpus"),
            ("[pool.profile.a]\ncpus = 1\nmax_worker = 2", "line 3: unknown key \"max_worker\""),
            ("[pool.profile.a]\n\nmax_workers = 0", "line 3: max_workers is zero"),
            ("[pool.profile.a]\nmax_idle = 'soon'", "line 2: max_idle"),
            ("\n[pool.profile.a]\nnodes = 2", "line 2: the pool's profile \"a\""),
        ] {
            let config = config("", Some(text))?;
            let error = PoolConfig::from_config(&config).unwrap_err().to_string();
            assert!(error.contains(&format!("sendoff.toml, {words}")), "{error}");
            Profile::from_config(&config, "default")?;
        }
        Ok(())
    }
}
