//! Gathers what an instance needs, and starts its process or container.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use levada_runtime::{Error as RuntimeError, Launch, Program, Sandbox};
use levada_workflow::Protocol;
use tokio::net::UnixListener;
use tokio_util::sync::CancellationToken;

use super::conversation::Conversation;
use super::desk::{self, Desk};
use super::lambda::Lambda;
use super::life::Life;
use super::line::Line;
use super::output::{Output, Printer};
use crate::secrets::Mask;

/// Between starts that find containerd away.
const RELAUNCH_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Launched {
    pub launch: Launch,
    pub mask: Mask,
    /// Of its secrets.
    pub revisions: Vec<Option<u64>>,
    /// None for `exec`, which starts a process for each call.
    pub running: Option<(Line, Sandbox, Output)>,
}

impl Life {
    /// Tries again while containerd is away, which is no fault of the calls that wait.
    pub async fn patiently<T, F: Future<Output = io::Result<T>>>(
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
            // With its socket, which a container that did start must not find again.
            _ = tokio::fs::remove_dir_all(dir).await;
            if given_up.run_until_cancelled(tokio::time::sleep(RELAUNCH_PAUSE)).await.is_none() {
                return Err(error);
            }
        }
    }

    pub async fn launch(&self, dir: &Path) -> io::Result<Launched> {
        let (function, site) = (self.function(), &self.site);
        let (mut launch, revisions) =
            (self.describe(dir), site.secrets.revisions(&function.secrets));
        let mut secrets = Vec::new();
        for name in &function.secrets {
            secrets.push((name.clone(), site.secrets.get(name).await?));
        }
        let mask = Mask::new(secrets.iter().map(|(_, value)| value));
        // containerd writes a container's variables to its disk, so the SDK gets them by its socket.
        if function.handler.is_none() {
            launch.env.append(&mut secrets);
        }
        let printer = |name: &str| self.printer(name, Mask::default());
        launch.packages =
            Box::pin(site.packages.get(&site.runtime, &self.version, function, &launch, printer))
                .await?;
        std::fs::create_dir_all(dir)?;
        let line = match function.protocol {
            Protocol::Native => self.listen(dir, secrets)?,
            Protocol::Lambda => Line::Lambda(Lambda::listen(self, &mut launch).await?),
            Protocol::Exec => {
                site.runtime.prepare(&launch).await.map_err(io::Error::other)?;
                return Ok(Launched { launch, mask, revisions, running: None });
            }
        };
        let (sandbox, output) = self.start(&launch, &mask).await?;
        Ok(Launched { launch, mask, revisions, running: Some((line, sandbox, output)) })
    }

    pub async fn start(&self, launch: &Launch, mask: &Mask) -> io::Result<(Sandbox, Output)> {
        let (started, _) = tokio::join!(self.site.runtime.start(launch), self.site.warden.probes());
        let (sandbox, pipe) = started.map_err(io::Error::other)?;
        Ok((sandbox, Output::forward(pipe, self.printer(&self.function().name, mask.clone()))))
    }

    fn printer(&self, name: &str, mask: Mask) -> Printer {
        let (recorder, workflow) = (self.site.recorder.clone(), self.version.workflow.clone());
        Printer { recorder, workflow, name: name.to_owned(), mask }
    }

    fn describe(&self, dir: &Path) -> Launch {
        let (function, folder) = (self.function(), &self.version.folder);
        Launch {
            name: format!("{}-{}", self.version.workflow.name, function.name).to_lowercase(),
            program: match (&function.handler, &function.command) {
                (Some(_), _) => Program::Python("boot.py"),
                (None, Some(command)) => Program::Command(command.clone()),
                (None, None) => Program::Image,
            },
            folder: folder.clone(),
            sdk_dir: self.site.sdk_dir.clone(),
            instance_dir: dir.to_owned(),
            image: function.image.clone(),
            env: function.env.clone(),
            default_env: Vec::new(),
            mounts: function
                .files
                .iter()
                .map(|file| (folder.join(&file.from), file.at.clone()))
                .collect(),
            packages: None,
            has_pipes: function.protocol == Protocol::Exec,
            memory_bytes: function.memory_bytes,
            cpu: function.cpu,
        }
    }

    fn listen(&self, dir: &Path, secrets: Vec<(String, String)>) -> io::Result<Line> {
        // Through a descriptor, as a socket's path must be short.
        let opened = File::open(dir)?;
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/socket", opened.as_raw_fd()))?;
        let (function, version) = (self.function(), &self.version);
        let init = serde_json::json!({
            "function": function.name,
            "handler": function.handler,
            "node": self.site.node_name,
            "secrets": serde_json::Value::from_iter(secrets),
        });
        let polling = desk::suits(function).then(|| self.site.polling.clone());
        let (desk, its_ends) = polling
            .map(|polling| Desk::new(polling, self.site.recorder.origin))
            .transpose()?
            .unzip();
        let (workflow, buffers) = (version.workflow.clone(), version.buffers.clone());
        let conversation = Conversation::new(self.id, workflow, buffers, desk.map(Arc::new));
        Ok(Line::native(listener, conversation, init, its_ends.into_iter().flatten().collect()))
    }
}
