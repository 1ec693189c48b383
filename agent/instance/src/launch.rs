//! Gathers what an instance needs, and starts its process or container.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use levada_runtime::{Error as RuntimeError, Launch, Network, Program, Sandbox};
use levada_workflow::{self as workflow, Protocol};
use tokio::net::UnixListener;
use tokio_util::sync::CancellationToken;

use crate::connection::Connection;
use crate::instance::Instance;
use crate::lambda::Lambda;
use crate::mask::Mask;
use crate::native::ring;
use crate::native::session::Session;
use crate::output::{Output, Printer};

/// The pause between attempts to start while containerd is unreachable.
const RELAUNCH_PAUSE: Duration = Duration::from_millis(250);

/// What an instance was launched with, and its process if it has one.
pub(crate) struct Launched {
    pub launch: Launch,
    pub mask: Mask,
    /// The revisions of its secrets at the launch.
    pub revisions: Vec<Option<u64>>,
    /// True once it holds so much memory that its next call might run out.
    pub is_worn: AtomicBool,
    /// The running instance. None for `exec`, which starts a process for each call.
    pub running: Option<(Connection, Sandbox, Output)>,
}

impl Instance {
    /// Repeats `attempt` while containerd is unreachable, which is no fault of the calls that wait.
    pub async fn retry_in_outage<T, F: Future<Output = io::Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
        dir: &Path,
        outage: &OnceLock<String>,
        given_up: &CancellationToken,
    ) -> io::Result<T> {
        loop {
            let launched = attempt().await;
            let cause = launched.as_ref().err().and_then(|error| error.get_ref()?.downcast_ref());
            let Some(away @ RuntimeError::Away { .. }) = cause else { return launched };
            if outage.set(away.to_string()).is_ok() {
                tracing::warn!("an instance of `{}` must wait: {away}", self.function().name);
            }
            let Err(error) = launched else { unreachable!("it has a cause") };
            // This removes the socket too, which a container that did start must not find again.
            _ = tokio::fs::remove_dir_all(dir).await;
            if given_up.run_until_cancelled(tokio::time::sleep(RELAUNCH_PAUSE)).await.is_none() {
                return Err(error);
            }
        }
    }

    /// Returns true if it should begin no more calls: it is worn, or one of its secrets has changed.
    pub fn is_outdated(&self, launched: &Launched) -> bool {
        launched.is_worn.load(Ordering::Relaxed) || self.secret_revisions() != launched.revisions
    }

    pub async fn launch(&self, dir: &Path) -> io::Result<Launched> {
        let (function, context) = (self.function(), &self.context);
        let (mut launch, revisions) = (self.describe(dir), self.secret_revisions());
        let mut secrets = Vec::new();
        for name in &function.secrets {
            secrets.push((
                name.clone(),
                context.secrets.value(name, &self.version.workflow.name).await?,
            ));
        }
        let values: Vec<_> = secrets.iter().map(|(_, value)| value.clone()).collect();
        // Making a mask takes about as long as parsing a hundred times its text.
        let cost = values.iter().map(|value| value.len() as u64 * 100).sum();
        let mask = levada_system::blocking_if_large(cost, move || Mask::new(values.iter())).await;
        // containerd writes a container's variables to its disk, so the SDK gets them by its
        // socket.
        if function.handler.is_none() {
            launch.env.append(&mut secrets);
        }
        let printer = |name: &str| self.printer(name, Mask::default());
        launch.packages = Box::pin(context.packages.get(
            &context.runtime,
            &self.version,
            function,
            &launch,
            printer,
        ))
        .await?;
        // These come after the packages, whose installer gets neither.
        context.equipment.add_volumes(function, &mut launch);
        let mut launch = self.add_devices(launch).await?;
        std::fs::create_dir_all(dir)?;
        let connection = match function.protocol {
            Protocol::Native => self.listen(dir, secrets)?,
            Protocol::Lambda => Connection::Lambda(Lambda::listen(self, &mut launch).await?),
            Protocol::Exec => {
                context.runtime.prepare(&launch).await.map_err(io::Error::other)?;
                return Ok(Launched {
                    launch,
                    mask,
                    revisions,
                    is_worn: false.into(),
                    running: None,
                });
            }
        };
        let (sandbox, output) = self.start(&launch, &mask).await?;
        Ok(Launched {
            launch,
            mask,
            revisions,
            is_worn: false.into(),
            running: Some((connection, sandbox, output)),
        })
    }

    pub async fn start(&self, launch: &Launch, mask: &Mask) -> io::Result<(Sandbox, Output)> {
        let (started, _) =
            tokio::join!(self.context.runtime.start(launch), self.context.memory.load_probes());
        let (sandbox, pipe) = started.map_err(io::Error::other)?;
        Ok((sandbox, Output::forward(pipe, self.printer(&self.function().name, mask.clone()))))
    }

    async fn add_devices(&self, mut launch: Launch) -> io::Result<Launch> {
        let (context, devices) = (self.context.clone(), self.devices.clone());
        let cost = if devices.is_empty() { 0 } else { u64::MAX };
        let add = move || {
            context
                .equipment
                .add_devices(&devices, context.runtime.kind(), &mut launch)
                .map(|()| launch)
        };
        levada_system::blocking_if_large(cost, add).await.map_err(io::Error::other)
    }

    fn printer(&self, name: &str, mask: Mask) -> Printer {
        let (sink, workflow) = (self.context.logs.clone(), self.version.workflow.clone());
        Printer { sink, workflow, name: name.to_owned(), mask }
    }

    fn describe(&self, dir: &Path) -> Launch {
        let (function, folder) = (self.function(), &self.version.folder);
        let pinned = self.version.images.get(function.image.as_deref().unwrap_or_default());
        Launch {
            name: format!("{}-{}", self.version.workflow.name, function.name).to_lowercase(),
            program: match (&function.handler, &function.command) {
                (Some(_), _) => Program::Python("boot.py"),
                (None, Some(command)) => Program::Command(command.clone()),
                (None, None) => Program::Image,
            },
            folder: folder.clone(),
            is_folder_read_only: self.version.is_unpacked,
            sdk_dir: self.context.sdk_dir.clone(),
            instance_dir: dir.to_owned(),
            image: pinned.or(function.image.as_ref()).cloned(),
            env: function.env.clone(),
            default_env: Vec::new(),
            mounts: function
                .files
                .iter()
                .map(|file| (folder.join(&file.from), file.at.clone()))
                .collect(),
            volumes: Vec::new(),
            devices: Default::default(),
            packages: None,
            has_pipes: function.protocol == Protocol::Exec,
            memory_bytes: function.memory_bytes,
            cpu: function.cpu,
            disk_bytes: function.disk_bytes,
            network: match function.network {
                workflow::Network::Outside => Network::Outside,
                workflow::Network::None => Network::None,
                workflow::Network::Host => Network::Host,
            },
            namespace: None,
        }
    }

    fn listen(&self, dir: &Path, secrets: Vec<(String, String)>) -> io::Result<Connection> {
        // The socket is bound through a descriptor, as its path must be short.
        let opened = File::open(dir)?;
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/socket", opened.as_raw_fd()))?;
        let (function, version) = (self.function(), &self.version);
        let mut abilities = vec!["control", "formats", "lanes"];
        abilities.extend(ring::is_offered(function).then_some("ring"));
        let init = serde_json::json!({
            "function": function.name,
            "handler": function.handler,
            "calls_per_instance": function.calls_per_instance,
            "abilities": abilities,
            "node": self.context.node_name,
            "secrets": serde_json::Value::from_iter(secrets),
        });
        let (workflow, buffers) = (version.workflow.clone(), version.buffers.clone());
        let session = Session::new(self.id, workflow, buffers);
        Ok(Connection::native(listener, session, init))
    }
}
