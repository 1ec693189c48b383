//! The connection to containerd, and what every request on it carries.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use containerd_client::Client;
use containerd_client::tonic::metadata::MetadataValue;
use containerd_client::tonic::{Code, Request, Response, Status};
use tokio::net::UnixStream;

use super::outage::{self, Unavailable};
use crate::{Error, Options};

const NAMESPACE: &str = "levada";
const OWNER_LABEL: &str = "levada.owner";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(60);
pub(super) const SNAPSHOTTER: &str = "overlayfs";

#[derive(Clone)]
pub(super) struct Daemon {
    client: Arc<Client>,
    pub owner: Arc<str>,
}

impl Daemon {
    pub(super) async fn connect(options: &Options) -> Result<Daemon, Error> {
        let address = &options.containerd_address;
        let client = within(CONNECT_TIMEOUT, greet(address)).await.map_err(|error| {
            let advice = match error.downcast_ref().map(std::io::Error::kind) {
                Some(ErrorKind::NotFound) => {
                    "install and start containerd, set CONTAINERD_ADDRESS to its socket, or use \
                     the process runtime"
                }
                Some(ErrorKind::PermissionDenied) => {
                    "run as root, or use the process runtime, which needs no privileges"
                }
                _ => "check that containerd is running, and that CONTAINERD_ADDRESS is its socket",
            };
            Error::Connect { address: address.clone(), cause: format!("{error:#}"), advice }
        })?;
        Ok(Daemon { client: Arc::new(client), owner: options.owner.as_str().into() })
    }

    pub(super) async fn answers(&self) -> anyhow::Result<()> {
        within(CONNECT_TIMEOUT, ask_version(self)).await
    }

    /// Returns the labels by which `sweep` finds what this owner made.
    pub(super) fn owner_labels(&self) -> HashMap<String, String> {
        HashMap::from([(OWNER_LABEL.into(), self.owner.to_string())])
    }

    pub(super) fn owner_filters(&self) -> Vec<String> {
        vec![format!("labels.{OWNER_LABEL:?}=={:?}", self.owner)]
    }
}

impl Deref for Daemon {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

async fn greet(address: &Path) -> anyhow::Result<Client> {
    // Connect once without tonic, whose error would hide the reason.
    UnixStream::connect(address).await?;
    let client = Client::from_path(address).await?;
    ask_version(&client).await.map(|()| client)
}

async fn ask_version(client: &Client) -> anyhow::Result<()> {
    client.version().version(()).await.answer("asking its version").map(drop)
}

pub(super) fn request<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("containerd-namespace", MetadataValue::from_static(NAMESPACE));
    request
}

/// Returns a name that no agent has used, in this process or any other.
pub(super) fn unique(prefix: &str) -> String {
    format!("{prefix}-{:016x}", fastrand::u64(..))
}

pub(super) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let timed_out = |_| Unavailable(format!("no answer within {} s", limit.as_secs()));
    tokio::time::timeout(limit, work).await.map_err(timed_out)?
}

/// Makes an error of a status, without the metadata, which tells a user nothing.
pub(super) fn refusal(doing: &str, status: &Status) -> anyhow::Error {
    let message = format!("{doing}: {}", status.message());
    if outage::is_outage(status) { Unavailable(message).into() } else { anyhow!(message) }
}

pub(super) trait Reply<T> {
    fn answer(self, doing: &str) -> anyhow::Result<T>;

    /// Like `answer`, but gives `None` if containerd failed with `expected`.
    fn unless(self, expected: Code, doing: &str) -> anyhow::Result<Option<T>>;
}

impl<T> Reply<T> for Result<Response<T>, Status> {
    fn answer(self, doing: &str) -> anyhow::Result<T> {
        self.map(Response::into_inner).map_err(|status| refusal(doing, &status))
    }

    fn unless(self, expected: Code, doing: &str) -> anyhow::Result<Option<T>> {
        match self {
            Err(status) if status.code() == expected => Ok(None),
            other => other.answer(doing).map(Some),
        }
    }
}

/// Starts `work`, and waits for it only while containerd answers. It goes on in the background
/// after that, and `sweep` does what is left of it if the agent ends first.
pub(super) async fn clean_up(daemon: &Daemon, work: impl Future<Output = ()> + Send + 'static) {
    let goes_away = async {
        loop {
            tokio::time::sleep(outage::PAUSE).await;
            if daemon.answers().await.is_err() {
                break;
            }
        }
    };
    tokio::select! {
        _ = tokio::time::timeout(CLEAN_UP_TIMEOUT, tokio::spawn(work)) => {}
        () = goes_away => {}
    }
}
