//! An instance as the leader of a process group, in a cgroup of its own where Levada may make one.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, OnceLock};

use levada_cgroup::{Cgroup, Memory, Parent};
use levada_system::blocking;
use rustix::process::{Signal, kill_process, kill_process_group};
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};

use crate::launch::{UNBUFFERED, search_paths};
use crate::leader::Leader;
use crate::python::find_in;
use crate::streams::Streams;
use crate::template::{self, Templates};
use crate::{Error, Exit, Launch, Pipes, Program, find_on_path};

/// The longest path that fits in `sockaddr_un`.
const MAX_SOCKET_PATH_BYTES: usize = 107;

pub(crate) struct Processes {
    owner: String,
    /// The cgroup above those of instances. The first start prepares it, so that an agent that runs
    /// nothing changes nothing.
    parent: OnceLock<Option<Parent>>,
    templates: Templates,
    hidden_variables: Vec<String>,
}

impl Processes {
    pub(crate) fn new(owner: String, hidden_variables: Vec<String>) -> Processes {
        Processes {
            owner,
            parent: OnceLock::new(),
            templates: Templates::default(),
            hidden_variables,
        }
    }

    /// Starts an instance, and moves it into a new cgroup. Blocks.
    pub(crate) fn start(&self, launch: &Launch) -> Result<(Group, Streams), Error> {
        let cgroup = self.parent().map_or(Ok(None), |parent| {
            let made = parent.create(&self.owner, &launch.name, launch.memory_bytes, launch.cpu);
            unless_forbidden(made, launch)
        })?;
        let (mut group, streams, latch) = Group::start(launch, self)?;
        if let Some(cgroup) = cgroup {
            unless_forbidden(group.enter(cgroup), launch)?;
        }
        // Let the program start. The write fails if it has died, which shows soon enough.
        let _ = latch.map(|mut latch| latch.write_all(b"\n"));
        Ok((group, streams))
    }

    fn parent(&self) -> Option<&Parent> {
        let explain = |why: &String| tracing::debug!("`memory` and `cpu` are not enforced: {why}");
        self.parent.get_or_init(|| Parent::prepare().inspect_err(explain).ok()).as_ref()
    }
}

/// Turns a lack of permission into `None`, so that the instance runs without a cgroup. Other
/// failures stop it.
fn unless_forbidden<T>(result: io::Result<T>, launch: &Launch) -> Result<Option<T>, Error> {
    use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem) => {
            tracing::debug!("`memory` and `cpu` are not enforced: {error}");
            Ok(None)
        }
        Err(error) => Err(Error::prepare(&launch.instance_dir, error)),
    }
}

/// Kills and removes the cgroups of `owner`. Blocks.
pub(crate) fn sweep(owner: String) -> Result<(), Error> {
    levada_cgroup::sweep(&owner).map_err(|error| Error::Sweep {
        owner,
        cause: format!("{error}; its `cgroup.procs` shows what is left"),
    })
}

/// An instance's process group. The leader is reaped only after the last signal to the group: until
/// then, even as a zombie, it keeps the kernel from giving the group's id to anyone else.
pub(crate) struct Group {
    leader: Leader,
    watchdog: Option<Child>,
    cgroup: Option<Cgroup>,
    /// The instance's folder, held open because a long socket path is reached through it.
    _instance_dir: Option<File>,
}

impl Group {
    /// Starts the leader. Any program but the SDK waits for a line on the returned pipe, as it
    /// might fork before it is in its cgroup.
    fn start(
        launch: &Launch,
        Processes { templates, hidden_variables: hidden, .. }: &Processes,
    ) -> Result<(Group, Streams, Option<io::PipeWriter>), Error> {
        let is_sdk = matches!(launch.program, Program::Python("boot.py"));
        let mut line = command_line(launch)?;
        if !is_sdk {
            line.splice(
                ..0,
                ["/bin/sh", "-c", r#"read -r _ && exec "$@""#, "levada"].map(Into::into),
            );
        }
        let (socket, instance_dir) =
            short_socket_path(launch).map_err(|error| Error::prepare(&launch.socket(), error))?;
        let spawn = || -> io::Result<_> {
            let (reader, writer) = io::pipe()?;
            let output = pipe::Receiver::from_owned_fd(reader.into())?;
            let variables = [("LEVADA_SOCKET", &*socket), ("TMPDIR", &launch.tmp_dir())];
            let group = |leader| Group {
                leader,
                watchdog: None,
                cgroup: None,
                _instance_dir: instance_dir,
            };
            let template = || Some((template_command(launch, hidden)?, read_only_folder(launch)));
            if is_sdk
                && !launch.has_mounts()
                && let Some((fork, latch)) = templates.fork(launch, template, &variables, &writer)
            {
                return Ok((group(Leader::Fork(fork)), (output, None), Some(latch)));
            }
            let mut command = command(launch, &line, hidden);
            command.envs(variables).stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
            let latch = (!is_sdk)
                .then(io::pipe)
                .transpose()?
                .map(|(stdin, latch)| (command.stdin(stdin), latch).1);
            let pipes = latch
                .as_ref()
                .filter(|_| launch.has_pipes)
                .map(|stdin| attach_pipes(&mut command, stdin));
            let pipes = pipes.transpose()?;
            let mut group = group(Leader::spawn(&mut command, read_only_folder(launch))?);
            if !is_sdk {
                group.watchdog = group.id().map(watchdog).transpose()?;
            }
            Ok((group, (output, pipes), latch))
        };
        spawn().map_err(|error| Error::Spawn {
            program: line[0].clone().into(),
            folder: launch.folder.clone(),
            cause: error.to_string(),
        })
    }

    /// Moves the leader into its cgroup, which takes milliseconds. The leader is stopped meanwhile,
    /// since what it allocates or starts until then stays outside.
    fn enter(&mut self, cgroup: Cgroup) -> io::Result<()> {
        let (Some(id), Some(pid)) = (self.id(), self.leader.pid()) else { return Ok(()) };
        // Stop only the leader: a child that is being forked would get the stop, and miss the
        // resume.
        kill_process(pid, Signal::STOP)?;
        let added = cgroup.add(id);
        kill_process(pid, Signal::CONT)?;
        added.map(|()| self.cgroup = Some(cgroup))
    }

    pub(crate) fn memory(&self) -> Option<&Arc<Memory>> {
        self.cgroup.as_ref().map(Cgroup::memory)
    }

    pub(crate) fn id(&self) -> Option<u32> {
        self.leader.pid()?.as_raw_pid().try_into().ok()
    }

    pub(crate) async fn exited(&mut self) -> Exit {
        let exit = self.leader.exited().await;
        // As in a container, children end with the leader. They would hold the output open.
        self.kill();
        let was_killed = exit == Exit::Signal(Signal::KILL.as_raw());
        let ran_out = was_killed && self.memory().is_some_and(|memory| memory.has_killed());
        if ran_out { Exit::OutOfMemory } else { exit }
    }

    pub(crate) async fn remove(mut self) {
        self.kill();
        if let Err(error) = self.leader.wait().await {
            tracing::warn!("cannot wait for an instance's process: {error}");
        }
        if let Some(watchdog) = &mut self.watchdog {
            let _ = watchdog.wait().await;
        }
        let Some(cgroup) = self.cgroup.take() else { return };
        if let Err(error) = blocking(move || cgroup.remove()).await {
            tracing::warn!("cannot remove an instance's cgroup: {error}");
        }
    }

    fn kill(&mut self) {
        self.cgroup.iter().for_each(Cgroup::kill);
        let Some(pid) = self.leader.pid() else { return };
        match kill_process_group(pid, Signal::KILL) {
            Ok(()) | Err(rustix::io::Errno::SRCH) => {}
            Err(error) => tracing::warn!("cannot kill process group {pid}: {error}"),
        }
        // The leader may have moved to another group.
        self.leader.kill();
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.kill();
    }
}

fn command(launch: &Launch, line: &[OsString], hidden: &[String]) -> Command {
    let mut command = Command::new(&line[0]);
    command.args(&line[1..]).current_dir(&launch.folder).process_group(0);
    hidden.iter().for_each(|name| _ = command.env_remove(name));
    command
        .env_remove("LEVADA_TOKEN")
        .env_remove("LEVADA_DATABASE")
        .envs(launch.default_env.iter().chain(&launch.env).cloned());
    command.envs(package_paths(launch));
    command
}

/// Returns the folder to make read-only. Without root that hides the agent's descriptors, so it is
/// left out where the socket of this instance or a later one may have to be reached through them.
fn read_only_folder(launch: &Launch) -> Option<&Path> {
    let is_short = launch.socket().as_os_str().len() + 10 <= MAX_SOCKET_PATH_BYTES;
    let is_possible = is_short || rustix::process::geteuid().is_root();
    (launch.is_folder_read_only && is_possible).then_some(&launch.folder)
}

fn template_command(launch: &Launch, hidden: &[String]) -> Option<Command> {
    let script = launch.sdk_dir.join(template::SCRIPT);
    let python = find_on_path("python3").filter(|_| script.exists())?;
    Some(command(launch, &[python.into(), UNBUFFERED.into(), script.into()], hidden))
}

/// Returns the command line, with the program's full path.
pub(crate) fn command_line(launch: &Launch) -> Result<Vec<OsString>, Error> {
    // Python is looked for on the agent's PATH, not on one that a workflow sets.
    let python = |script| {
        let python = find_on_path("python3").ok_or(Error::FindPython)?;
        Ok(vec![python.into(), UNBUFFERED.into(), launch.sdk_dir.join(script).into()])
    };
    let line = match &launch.program {
        Program::Python(script) => python(*script)?,
        Program::Image => return Err(Error::NoCommand),
        Program::Command(words) => {
            let search_path =
                package_paths(launch).find(|(name, _)| *name == "PATH").map(|(_, path)| path);
            let program = match &words[0] {
                path if path.contains('/') => launch.folder.join(path),
                name => find_in(
                    search_path.or(variable(launch, "PATH")).unwrap_or_default().as_ref(),
                    name,
                )
                .ok_or_else(|| Error::FindProgram(name.clone()))?,
            };
            [program.into()].into_iter().chain(words[1..].iter().map(Into::into)).collect()
        }
    };
    if !launch.has_mounts() {
        return Ok(line);
    }
    let files = launch.mounts.iter().map(|(from, at)| ("file", from, at));
    let volumes = launch
        .volumes
        .iter()
        .map(|it| (if it.is_writable { "rw" } else { "ro" }, &it.from, &it.at));
    let mounts =
        files.chain(volumes).flat_map(|(kind, from, at)| [kind.into(), from.into(), at.into()]);
    Ok(python("mounts.py")?.into_iter().chain(mounts).chain(["--".into()]).chain(line).collect())
}

fn variable(launch: &Launch, name: &str) -> Option<String> {
    let own = launch.env.iter().find(|(own, _)| own == name);
    own.map(|(_, value)| value.clone()).or(env::var(name).ok())
}

fn package_paths(launch: &Launch) -> impl Iterator<Item = (&'static str, String)> {
    launch
        .packages
        .iter()
        .flat_map(|dir| search_paths(&dir.to_string_lossy(), |name| variable(launch, name)))
}

fn attach_pipes(command: &mut Command, stdin: &io::PipeWriter) -> io::Result<Pipes> {
    let (to_stdin, (from_stdout, stdout)) = (stdin.try_clone()?, io::pipe()?);
    command.stdout(stdout);
    Ok((
        pipe::Sender::from_owned_fd(to_stdin.into())?,
        pipe::Receiver::from_owned_fd(from_stdout.into())?,
    ))
}

/// Starts a shell that kills the group when the agent dies, for programs that do not see to that
/// themselves.
fn watchdog(group: u32) -> io::Result<Child> {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", "trap '' TERM; read -r _; kill -s KILL 0"]).process_group(group as i32);
    shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

/// Returns a path to the socket that is short enough for `connect`, and the descriptor that it
/// depends on, if any.
fn short_socket_path(launch: &Launch) -> io::Result<(PathBuf, Option<File>)> {
    let socket = launch.socket();
    if socket.as_os_str().len() <= MAX_SOCKET_PATH_BYTES {
        return Ok((socket, None));
    }
    let dir = File::open(&launch.instance_dir)?;
    let socket = format!("/proc/{}/fd/{}/socket", std::process::id(), dir.as_raw_fd());
    Ok((socket.into(), Some(dir)))
}
