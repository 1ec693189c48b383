//! What one instance is started with.

use std::path::PathBuf;
use std::sync::Arc;

use crate::{DeviceEdits, Error, Namespace, Network};

/// The option by which Python also keeps C libraries from holding back what they print.
pub(crate) const UNBUFFERED: &str = "-u";

#[derive(Clone, Debug)]
pub enum Program {
    /// A script in `sdk_dir`, for `python3`.
    Python(&'static str),
    Command(Vec<String>),
    /// The image's `ENTRYPOINT` and `CMD`, in its `WORKDIR`.
    Image,
}

#[derive(Clone, Debug)]
pub struct Launch {
    /// The instance's name, unique within the owner; `[a-z0-9-]`.
    pub name: String,
    pub program: Program,
    /// The working directory, from [`crate::Runtime::stage`].
    pub folder: PathBuf,
    /// True if a process should not write to `folder`. A container never can.
    pub is_folder_read_only: bool,
    /// The world-readable folder that holds the SDK.
    pub sdk_dir: PathBuf,
    /// The instance's own folder. The caller makes and removes it, and may already listen on
    /// `socket` in it.
    pub instance_dir: PathBuf,
    pub image: Option<String>,
    pub env: Vec<(String, String)>,
    /// Variables that are set only where neither `env` nor the image sets them.
    pub default_env: Vec<(String, String)>,
    /// The paths that the instance sees elsewhere: each is the host's path, and the instance's.
    pub mounts: Vec<(PathBuf, PathBuf)>,
    pub volumes: Vec<Volume>,
    /// What gives a container its devices.
    pub devices: DeviceEdits,
    /// The folder of installed Python packages.
    pub packages: Option<PathBuf>,
    /// True if its stdin and stdout go to [`crate::Sandbox::take_pipes`].
    pub has_pipes: bool,
    pub memory_bytes: u64,
    pub cpu: f64,
    /// The most in its `TMPDIR`. Without this it gets a share of what the node can spare.
    pub disk_bytes: Option<u64>,
    pub network: Network,
    /// The container's network, if [`crate::Runtime::listen`] has made it before the start.
    pub namespace: Option<Arc<Namespace>>,
}

/// A folder of the host's that an instance sees, with all that is mounted below it.
#[derive(Clone, Debug)]
pub struct Volume {
    /// An absolute path.
    pub from: PathBuf,
    pub at: PathBuf,
    pub is_writable: bool,
}

impl Launch {
    /// True if the instance sees some path of the host's at another.
    pub(crate) fn has_mounts(&self) -> bool {
        !self.mounts.is_empty() || !self.volumes.is_empty()
    }

    /// Returns a copy with absolute paths, since neither an instance nor containerd shares the
    /// agent's working directory.
    pub(crate) fn with_absolute_paths(&self) -> Result<Launch, Error> {
        let mut launch = self.clone();
        let own = [&mut launch.folder, &mut launch.sdk_dir, &mut launch.instance_dir];
        let mounted = launch.mounts.iter_mut().map(|mount| &mut mount.0);
        for path in own.into_iter().chain(mounted).chain(&mut launch.packages) {
            *path = std::path::absolute(&path).map_err(|error| Error::prepare(path, error))?;
        }
        Ok(launch)
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.instance_dir.join("socket")
    }

    /// Returns the instance's `TMPDIR`, as the host sees it.
    pub fn tmp_dir(&self) -> PathBuf {
        self.instance_dir.join("tmp")
    }
}

/// Returns the variables that put these packages on the search paths. `before` gives a variable's
/// former value.
pub(crate) fn search_paths(
    packages: &str,
    before: impl Fn(&str) -> Option<String>,
) -> [(&'static str, String); 3] {
    let with = |name, first: String| {
        (name, before(name).map_or(first.clone(), |rest| format!("{first}:{rest}")))
    };
    [
        with("PATH", format!("{packages}/bin")),
        with("PYTHONPATH", packages.into()),
        ("LEVADA_PACKAGES", packages.into()),
    ]
}
