use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use super::*;
use crate::Memory;

struct Site(tempfile::TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(site.path("project/deep/down")).unwrap();
        fs::create_dir_all(site.path("user")).unwrap();
        site
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(path)
    }

    fn write(&self, dir: &str, mode: u32, text: impl AsRef<[u8]>) -> &Self {
        let path = self.path(dir).join("sendoff.toml");
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        self
    }

    fn load(&self, name: &str) -> Result<Profile> {
        let places = ConfigPaths {
            cwd: Some(self.path("project/deep/down")),
            user_file: Some(self.path("user/sendoff.toml")),
        };
        Profile::from_config(&Config::load(&places)?, name)
    }
}

#[test]
fn the_project_overrides_the_user_and_paths_start_at_the_file() {
    let site = Site::new();
    let user =
        "[profile.gpu]\naccount = 'me'\ncpus = 1\nmemory = '1G'\nfolder = 'mine'\nenv.A = '1'";
    let project = "\u{feff}[pool]\r\n[profile.gpu]\r\nexecutor = 'local'\r\ncpus = 4\r\ntimeout = 90\r\n\
                   memory_per_cpu = 512\r\ncwd = 'src'\r\nsnapshot = ['/a', 'b']\r\nenv = { B = '2' }\r\n";
    let profile = site.write("user", 0o644, user).write("project", 0o644, project).load("gpu");
    let profile = profile.unwrap();
    let expected = Options::new().account("me").cpus(4).timeout(Duration::from_secs(5400));
    let expected = expected.memory_per_cpu(Memory::mib(512)).env("A", "1").env("B", "2");
    let expected =
        expected.cwd(site.path("project/src")).snapshot(["/a".into(), site.path("project/b")]);
    assert_eq!(profile.options(), expected);
    assert_eq!(profile.folder, Some(site.path("user/mine")));
    assert_eq!(profile.executor.as_deref(), Some("local"));
}

#[test]
fn only_the_nearest_project_file_counts() {
    let site = Site::new();
    site.write("project", 0o644, "not toml").write("project/deep", 0o644, "profile.a.cpus = 2");
    assert_eq!(site.load("a").unwrap().options(), Options::new().cpus(2));
}

#[test]
fn a_fault_is_named_with_its_file_and_line() {
    let faults = [
        ("[profile.a]\r\n\r\npartiton = 'x'", 3, "did you mean `partition`"),
        ("\u{feff}[profile.a]\nmem = '1G'", 2, "did you mean `memory`"),
        ("[profile.a]\ncpus-per-task = 1", 2, "did you mean `cpus`"),
        ("[profile.a]\nfoldr = 'x'", 2, "did you mean `folder`"),
        ("\n[profiles.a]", 2, "the nearest is `profile`"),
        ("[profile]\ncpus = 1", 2, "must be a table"),
        ("[profile.a]\ncpus = 'many'", 2, "cpus: invalid type"),
        ("[profile.a]\ncpus = 0", 2, "cpus is zero"),
        ("[profile.a]\n\ntimeout = '2h30'", 3, "timeout"),
        ("[profile.a]\nexecutor = 'lsf'", 2, "use one of auto, slurm"),
        ("[profile.a]\nfolder = '$SCRATCH/x'", 2, "not expanded"),
        ("[profile.a]\nname = 'é\n", 2, "string"),
        ("trust = ['.']", 1, "your own file"),
    ];
    let site = Site::new();
    for (text, line, words) in faults {
        let message = site.write("project", 0o644, text).load("a").unwrap_err().to_string();
        let place = format!("{}, line {line}: ", site.path("project/sendoff.toml").display());
        assert!(message.starts_with(&place) && message.contains(words), "{text}: {message}");
    }
    let utf16 = site.write("project", 0o644, b"\xff\xfe[\0").load("a").unwrap_err();
    assert!(utf16.to_string().contains("not UTF-8"), "{utf16}");
}

#[test]
fn a_conflict_within_a_table_is_kept_for_the_submission_to_refuse() {
    let site = Site::new();
    site.write("project", 0o644, "[profile.a]\nmemory = '1G'\nmemory_per_cpu = '1G'");
    assert!(sendoff_backend::validate(&site.load("a").unwrap().options.into()).is_err());
}

#[test]
fn a_fault_in_one_profile_leaves_the_others() {
    let site = Site::new();
    site.write("project", 0o644, "profile.good.cpus = 2\nprofile.bad.cpu = 2");
    assert_eq!(site.load("good").unwrap().options(), Options::new().cpus(2));
    assert!(site.load("god").unwrap_err().to_string().contains("did you mean \"good\""));
}

#[test]
fn without_a_file_there_is_only_the_empty_default() {
    let site = Site::new();
    assert_eq!(site.load("default").unwrap().options(), Options::new());
    assert!(site.load("gpu").unwrap_err().to_string().contains("no sendoff.toml"));
}

#[test]
fn a_file_that_others_can_write_counts_only_if_it_is_trusted() {
    let site = Site::new();
    site.write("project", 0o666, "profile.default.setup = ['true']\nprofile.a.cpus = 2");
    assert_eq!(site.load("default").unwrap().options(), Options::new());
    assert!(site.load("a").unwrap_err().to_string().contains("others can write it"));
    site.write("user", 0o644, "trust = ['../project', '/gone']");
    assert_eq!(site.load("a").unwrap().options(), Options::new().cpus(2));
}
