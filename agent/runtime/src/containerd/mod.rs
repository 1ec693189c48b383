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
mod spec;
mod strays;
mod sweep;
mod task;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use tokio::net::unix::pipe;

use crate::{Error, Launch, Options, off_thread};
use daemon::Daemon;
use image::Images;
use output::Fifo;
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

    pub(crate) async fn start(&self, launch: Launch) -> Result<(Task, pipe::Receiver), Error> {
        let image = launch.image.as_ref().unwrap_or(&self.default_image);
        let image = self.images.get(&self.daemon, image).await?;
        let id = task::new_id(&launch.name);

        let (id_for_spec, image_env) = (id.clone(), image.layers.env.clone());
        let (spec, (fifo, output)) = off_thread(move || {
            let spec = spec::build(&id_for_spec, &launch, &image_env)?;
            share_with_container(&launch)?;
            let dir = &launch.instance_dir;
            let ends = Fifo::create(dir).map_err(|error| Error::prepare(dir, error))?;
            Ok::<_, Error>((spec, ends))
        })
        .await?;

        let task = Task::start(&self.daemon, id, &image, &spec, &fifo).await.map_err(|error| {
            outage::or_else(error, |cause| Error::Start { image: image.name, cause })
        })?;
        Ok((task, output))
    }
}

/// The socket and `tmp` are opened to all, and the folder around them is closed. So only the
/// container, which has them mounted, reaches them: not even the host's own uid 65534 does.
fn share_with_container(launch: &Launch) -> Result<(), Error> {
    let modes = [
        (launch.instance_dir.clone(), 0o700),
        (launch.socket(), 0o666),
        (launch.tmp_dir(), 0o1777),
    ];
    modes.into_iter().try_for_each(|(path, mode)| {
        fs::set_permissions(&path, Permissions::from_mode(mode))
            .map_err(|error| Error::prepare(&path, error))
    })
}
