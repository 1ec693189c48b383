use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use levada_rig::Containerd;
use serde_json::Value;
use tempfile::TempDir;

use super::{Api, Daemon, TOKEN};

const NOBODY: u32 = 65534;

/// Someone with a home and a temporary folder of their own.
pub struct User {
    home: TempDir,
    binary: PathBuf,
    uid: Option<u32>,
    env: Vec<(&'static str, PathBuf)>,
}

impl User {
    pub fn new() -> Self {
        let home = TempDir::with_prefix("levada tést ").unwrap();
        fs::create_dir(home.path().join("tmp")).unwrap();
        let binary = std::env::var_os("LEVADA_TEST_BINARY");
        let binary = binary.map_or(env!("CARGO_BIN_EXE_levada").into(), PathBuf::from);
        Self { home, binary, uid: None, env: Vec::new() }
    }

    pub fn not_root() -> Self {
        let mut user = Self::new();
        if rustix::process::geteuid().is_root() {
            // The build and its Python may lie in root's home.
            fs::copy(&user.binary, user.path("levada")).unwrap();
            user.binary = user.path("levada");
            user.uid = Some(NOBODY);
            user.env.push(("PATH", "/usr/local/bin:/usr/bin:/bin".into()));
            for dir in [user.path(""), user.path("tmp")] {
                fs::set_permissions(dir, fs::Permissions::from_mode(0o777)).unwrap();
            }
        }
        user
    }

    pub fn with(containerd: &Containerd) -> Self {
        let mut user = Self::new();
        user.env.push(("CONTAINERD_ADDRESS", containerd.address().into()));
        user.env.push(("LEVADA_IMAGE", containerd.image().into()));
        user
    }

    /// With the same containerd.
    pub fn another(&self) -> Self {
        Self { env: self.env.clone(), ..Self::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn program(&self, name: &str, contents: impl AsRef<[u8]>) {
        self.write(name, contents);
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// A folder `name` with that workflow, and the Python as `main.py`. In that, `../` is the home.
    pub fn workflow(&self, name: &str, yaml: &str, python: &str) {
        self.write(
            &format!("{name}/main.py"),
            python.replace("../", &self.path("").to_string_lossy()),
        );
        self.write(&format!("{name}/levada.yaml"), format!("name: {name}\n{yaml}"));
    }

    pub fn copy_in(&self, folder: &Path, name: &str) {
        for entry in walkdir::WalkDir::new(folder).into_iter().map(Result::unwrap) {
            if entry.file_type().is_file() {
                let file = Path::new(name).join(entry.path().strip_prefix(folder).unwrap());
                let is_program = entry.metadata().unwrap().permissions().mode() & 0o100 != 0;
                let (name, contents) = (file.to_str().unwrap(), fs::read(entry.path()).unwrap());
                if is_program { self.program(name, contents) } else { self.write(name, contents) }
            }
        }
    }

    /// Arguments are split at spaces. Paths start at the home.
    pub fn levada(&self, arguments: &str) -> Command {
        let mut command = self.command(&self.binary);
        command.args(arguments.split_whitespace());
        command
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.home.path()).stdin(Stdio::null());
        command.env("TMPDIR", self.path("tmp")).env("XDG_CONFIG_HOME", self.path("config"));
        command.env("XDG_CACHE_HOME", self.path("cache")).env_remove("PYTHONUNBUFFERED");
        command.env_remove("LEVADA_URL").env_remove("LEVADA_TOKEN").envs(self.env.iter().cloned());
        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Daemon {
        Daemon::start(command, self.home.path())
    }

    /// A ready `levada dev`, and its first agent.
    pub fn dev(&self, arguments: &str) -> (Daemon, Api) {
        self.dev_with(&mut self.levada(&format!("dev {arguments}")))
    }

    pub fn dev_with(&self, command: &mut Command) -> (Daemon, Api) {
        let mut dev =
            self.spawn(command.args(["--listen", "127.0.0.1:0"]).env("LEVADA_TOKEN", TOKEN));
        let url = dev.wait_for("Ready at ").split(';').next().unwrap().to_owned();
        (dev, Api::new(&url, TOKEN))
    }

    /// The live processes that this user's commands started, with their command lines.
    pub fn processes(&self) -> Vec<(i32, String)> {
        let mark = format!("XDG_CONFIG_HOME={}\0", self.path("config").display());
        let ours = |entry: fs::DirEntry| {
            let read = |file| {
                Some(String::from_utf8_lossy(&fs::read(entry.path().join(file)).ok()?).into_owned())
            };
            read("environ").filter(|environ| environ.contains(&mark))?;
            Some((entry.file_name().to_str()?.parse().ok()?, read("cmdline")?.replace('\0', " ")))
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(ours).collect()
    }

    pub fn pids_of(&self, part_of_command: &str) -> Vec<i32> {
        let matching =
            self.processes().into_iter().filter(|(_, line)| line.contains(part_of_command));
        matching.map(|(pid, _)| pid).collect()
    }

    /// Of Python functions. A template has the same command line as its forks, but a socket for stdin.
    pub fn instances(&self) -> Vec<i32> {
        let has_no_input = |pid: &i32| {
            fs::read_link(format!("/proc/{pid}/fd/0"))
                .is_ok_and(|stdin| stdin == Path::new("/dev/null"))
        };
        self.pids_of("/sdk/").into_iter().filter(has_no_input).collect()
    }

    pub fn left_nothing(&self) -> bool {
        self.processes().is_empty() && fs::read_dir(self.path("tmp")).unwrap().next().is_none()
    }
}

pub trait Finish {
    /// Checks the exit status, and gives stdout and stderr.
    fn ends_with(&mut self, status: i32) -> (String, String);

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.ends_with(0).0).unwrap()
    }

    /// Gives stderr.
    #[track_caller]
    fn fails(&mut self, status: i32) -> String {
        let (stdout, stderr) = self.ends_with(status);
        assert_eq!(stdout, "");
        stderr
    }
}

impl Finish for Command {
    #[track_caller]
    fn ends_with(&mut self, status: i32) -> (String, String) {
        let output = self.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|o| String::from_utf8_lossy(&o).into_owned());
        assert_eq!(output.status.code(), Some(status), "{self:?} said:\n{stderr:.4000}");
        (stdout, stderr)
    }
}
