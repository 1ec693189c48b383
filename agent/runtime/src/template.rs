//! Python processes that have loaded the SDK, and fork instances. `sdk/python/levada_template.py`
//! is the other side. A template only saves time: without one, an instance starts as any process
//! does.

use std::io::{self, IoSlice, PipeReader, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags,
    SocketType, recv, send, sendmsg, socketpair,
};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::sync::oneshot;

use crate::{Launch, read_only};

pub(crate) const SCRIPT: &str = "levada_template.py";
const MAX_TEMPLATES: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(5);

/// The settings that select a template: all that may change how Python starts, or which one
/// `python3` is.
type Key = (PathBuf, Option<PathBuf>, [Vec<(String, String)>; 2]);

/// A template's command, and the folder that is read-only for it.
type Start<'a> = (Command, Option<&'a Path>);

/// The running templates, with the most recently used one last.
#[derive(Default)]
pub(crate) struct Templates(Mutex<Vec<(Key, Arc<Template>)>>);

impl Templates {
    /// Forks an instance. If it has no template yet, starts one with `command`. Returns None until
    /// that is ready. Blocks.
    pub fn fork<'a>(
        &self,
        launch: &Launch,
        command: impl FnOnce() -> Option<Start<'a>>,
        variables: &[(&str, &Path)],
        output: &PipeWriter,
    ) -> Option<(Fork, PipeWriter)> {
        let env = [launch.env.clone(), launch.default_env.clone()];
        let template = self.get((launch.folder.clone(), launch.packages.clone(), env), command)?;
        let forked = template.fork(variables, output).inspect_err(|error| {
            tracing::debug!("cannot fork an instance: {error}");
            self.0.lock().retain(|(_, known)| !Arc::ptr_eq(known, &template));
        });
        forked.ok().flatten()
    }

    fn get<'a>(
        &self,
        key: Key,
        command: impl FnOnce() -> Option<Start<'a>>,
    ) -> Option<Arc<Template>> {
        let mut all = self.0.lock();
        let template = match all.iter().position(|(known, _)| *known == key) {
            Some(at) => all.remove(at).1,
            None => Template::start(command()?).ok()?.into(),
        };
        all.push((key, Arc::clone(&template)));
        if all.len() > MAX_TEMPLATES {
            all.remove(0);
        }
        Some(template)
    }
}

/// One template process. It ends when this is dropped, or once its folder is gone and it has no
/// children.
struct Template {
    socket: OwnedFd,
    /// The template's state, which is locked from a request until its answer.
    state: Mutex<State>,
    /// Its output, which is never read. It is a pipe like an instance's, because Python fits its
    /// streams to the kind of file.
    _output: PipeReader,
    _in_use: oneshot::Sender<()>,
}

#[derive(PartialEq)]
enum State {
    /// Not ready yet. It stays so if it is unfit to fork or cannot start.
    Starting,
    Ready,
    /// A request has no answer yet. No other may follow, since a late answer would be taken for its
    /// own.
    Asked,
}

impl Template {
    fn start((mut command, folder): Start) -> io::Result<Self> {
        let (socket, far_end) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        set_socket_timeout(&socket, Timeout::Recv, Some(TIMEOUT))?;
        let (_output, writer) = io::pipe()?;
        command.stdin(far_end).stdout(writer.try_clone()?).stderr(writer).kill_on_drop(true);
        let (mut process, (_in_use, dropped)) =
            (read_only::spawn(&mut command, folder)?, oneshot::channel());
        tokio::spawn(async move {
            // With its socket closed it reaps its last children and ends, unless it hangs.
            let hangs = async {
                _ = dropped.await;
                tokio::time::sleep(TIMEOUT).await;
            };
            tokio::select! {
                _ = process.wait() => {}
                () = hangs => {}
            }
        });
        Ok(Self { socket, state: State::Starting.into(), _output, _in_use })
    }

    fn fork(
        self: &Arc<Self>,
        variables: &[(&str, &Path)],
        output: &PipeWriter,
    ) -> io::Result<Option<(Fork, PipeWriter)>> {
        let (mut state, mut answer) = (self.state.lock(), [0; 16]);
        if *state == State::Starting
            && recv(&self.socket, &mut answer, RecvFlags::DONTWAIT)
                .is_ok_and(|(length, _)| length > 0)
        {
            *state = State::Ready;
        }
        if *state != State::Ready {
            return Ok(None);
        }
        let line = |(name, value): &(&str, &Path)| {
            [name.as_bytes(), b"=", value.as_os_str().as_bytes(), b"\0"].concat()
        };
        let (request, (held, latch)) =
            (Vec::from_iter(variables.iter().flat_map(line)), io::pipe()?);
        let files = [output.as_fd(), held.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        *state = State::Asked;
        sendmsg(&self.socket, &[IoSlice::new(&request)], &mut control, SendFlags::NOSIGNAL)?;
        let (length, _) =
            rustix::io::retry_on_intr(|| recv(&self.socket, &mut answer, RecvFlags::empty()))?;
        *state = State::Ready;
        let pid =
            str::from_utf8(&answer[..length]).ok().and_then(|id| Pid::from_raw(id.parse().ok()?));
        let pid = pid.ok_or(io::ErrorKind::UnexpectedEof)?;
        let pidfd = pipe::Receiver::from_owned_fd_unchecked(pidfd_open(pid, PidfdFlags::empty())?)?;
        Ok(Some((Fork { pid, pidfd, template: self.clone() }, latch)))
    }
}

/// A template's child, which stays a zombie until this is dropped.
pub(crate) struct Fork {
    pid: Pid,
    /// The process's pidfd, which is readable once it has ended.
    pidfd: pipe::Receiver,
    template: Arc<Template>,
}

impl Fork {
    /// Returns its pid, or None if it has outlived its template and another process has reaped it.
    pub fn pid(&self) -> Option<Pid> {
        let info = format!("/proc/self/fdinfo/{}", self.pidfd.as_raw_fd());
        let is_reaped = std::fs::read_to_string(info).is_ok_and(|info| info.contains("\nPid:\t-1"));
        (!is_reaped).then_some(self.pid)
    }

    pub fn kill(&self) {
        _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    pub async fn exited(&self) -> Option<ExitStatus> {
        self.pidfd.readable().await.ok()?;
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid)).ok()?;
        // The exit status is the 52nd field. The second is a name that may hold any character.
        let status = stat.rsplit_once(')')?.1.split_whitespace().nth(49)?.parse().ok()?;
        self.pid().map(|_| ExitStatus::from_raw(status))
    }
}

impl Drop for Fork {
    fn drop(&mut self) {
        let id = self.pid.to_string();
        _ = send(&self.template.socket, id.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }
}
