//! An instance as a container, through containerd's gRPC interface.

mod cgroup;
mod daemon;
mod first;
mod images;
mod outage;
mod output;
mod seccomp;
mod snapshot;
mod spec;
mod strays;
mod sweep;
mod task;

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Instant;

use levada_system::blocking;

use self::daemon::Daemon;
use self::images::{Image, Images};
use self::output::Fifos;
use crate::network::Networks;
use crate::streams::Streams;
use crate::{Error, Launch, Network, Options, check_network_tools};

pub(crate) use spec::{FOLDER_AND_TMP, NOBODY};
pub(crate) use sweep::sweep;
pub(crate) use task::Task;

pub(crate) struct Containerd {
    daemon: Daemon,
    images: Images,
    default_image: String,
    pub networks: Arc<Networks>,
}

impl Containerd {
    pub(crate) async fn connect(options: Options) -> Result<Containerd, Error> {
        let daemon = Daemon::connect(&options).await?;
        check_network_tools().map_err(Error::network)?;
        Ok(Containerd {
            images: Images::new(daemon.clone(), options.hosts_dir),
            daemon,
            default_image: options.default_image,
            networks: Arc::default(),
        })
    }

    pub(crate) async fn pin_image(
        &self,
        image: Option<&str>,
    ) -> Result<(String, Option<String>), Error> {
        self.images.pin(image.unwrap_or(&self.default_image)).await
    }

    pub(crate) async fn keep_images(
        &self,
        wanted: &BTreeSet<String>,
        as_of: Instant,
    ) -> anyhow::Result<()> {
        self.images.keep_only(wanted, as_of).await
    }

    pub(crate) async fn image(&self, launch: &Launch) -> Result<Image, Error> {
        self.images.get(launch.image.as_ref().unwrap_or(&self.default_image)).await
    }

    pub(crate) async fn start(&self, mut launch: Launch) -> Result<(Task, Streams), Error> {
        let (image, id) = (self.image(&launch).await?, task::new_id(&launch.name));
        if launch.namespace.is_none() {
            launch.namespace = self.networks.take(launch.network).await?.map(Arc::new);
        }
        let (network, namespace) = (launch.network, launch.namespace.clone());
        let (id_for_spec, defaults) = (id.clone(), image.layers.defaults.clone());
        let (spec, (fifos, output, stdout)) = blocking(move || {
            share_with_container(&launch)?;
            let spec = spec::build(&id_for_spec, &launch, &defaults)?;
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
        let mut task =
            Task::start(&self.daemon, id, &image, &spec, &fifos).await.map_err(failed)?;
        task.namespace = namespace;
        if network == Network::Outside {
            self.networks.refill();
        }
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
