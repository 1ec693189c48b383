//! An instance as a container, through containerd's gRPC interface.

mod cgroup;
mod content;
mod daemon;
mod first;
mod image;
mod layers;
mod lease;
mod outage;
mod output;
mod registry;
mod seccomp;
mod snapshot;
mod spec;
mod strays;
mod sweep;
mod task;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use levada_system::blocking;

use self::daemon::Daemon;
use self::image::{Image, Images};
use self::output::Fifos;
use crate::streams::Streams;
use crate::{Error, Launch, Options};

pub(crate) use spec::FOLDER_AND_TMP;
pub(crate) use sweep::sweep;
pub(crate) use task::Task;

pub(crate) struct Containerd {
    daemon: Daemon,
    images: Images,
    default_image: String,
}

impl Containerd {
    pub(crate) async fn connect(options: Options) -> Result<Containerd, Error> {
        let daemon = Daemon::connect(&options).await?;
        Ok(Containerd { daemon, images: Images::default(), default_image: options.default_image })
    }

    pub(crate) async fn image(&self, launch: &Launch) -> Result<Image, Error> {
        self.images.get(&self.daemon, launch.image.as_ref().unwrap_or(&self.default_image)).await
    }

    pub(crate) async fn start(&self, launch: Launch) -> Result<(Task, Streams), Error> {
        let (image, id) = (self.image(&launch).await?, task::new_id(&launch.name));
        let (id_for_spec, defaults) = (id.clone(), image.layers.defaults.clone());
        let (spec, (fifos, output, stdout)) = blocking(move || {
            let spec = spec::build(&id_for_spec, &launch, &defaults)?;
            share_with_container(&launch)?;
            let dir = &launch.instance_dir;
            let ends =
                Fifos::create(dir, launch.has_pipes).map_err(|error| Error::prepare(dir, error))?;
            Ok::<_, Error>((spec, ends))
        })
        .await?;

        let program = spec["process"]["args"][0].as_str().unwrap_or_default().to_owned();
        let failed = |error| {
            outage::to_error(error, |cause| Error::Start {
                image: image.name.clone(),
                program: program.clone(),
                cause,
            })
        };
        let task = Task::start(&self.daemon, id, &image, &spec, &fifos).await.map_err(failed)?;
        let Some(stdout) = stdout else { return Ok((task, (output, None))) };
        match task.take_stdin(&fifos).await {
            Ok(stdin) => Ok((task, (output, Some((stdin, stdout))))),
            Err(error) => {
                task.remove().await;
                Err(failed(error))
            }
        }
    }
}

/// Lets the container, and nothing else, reach its socket and `tmp`. Both are opened to all users
/// and mounted in it, and the folder around them is closed, even to the host's own uid 65534.
fn share_with_container(launch: &Launch) -> Result<(), Error> {
    let modes = [
        (launch.instance_dir.clone(), 0o700),
        (launch.socket(), 0o666),
        (launch.tmp_dir(), 0o1777),
    ];
    modes.into_iter().filter(|(path, _)| path.exists()).try_for_each(|(path, mode)| {
        fs::set_permissions(&path, Permissions::from_mode(mode))
            .map_err(|error| Error::prepare(&path, error))
    })
}
