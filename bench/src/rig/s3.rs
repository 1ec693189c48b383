//! MinIO, and agents that send every large value through it.

use std::net::SocketAddr;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::{Api, Child, Levada, Machine, scratch_on_disk};

const KEY: &str = "benchmark";

pub struct S3 {
    address: SocketAddr,
    _server: Child,
    _scratch: TempDir,
}

impl S3 {
    pub const MISSING: &str = "Skipped: it needs `minio`.";

    /// `None` if it is not installed.
    pub fn start(machine: &Machine, address: impl Into<SocketAddr>) -> Result<Option<Self>> {
        let (scratch, address) = (scratch_on_disk()?, address.into());
        std::fs::create_dir_all(scratch.path().join("s3/values"))?;
        let mut minio = Command::new("minio");
        minio.args(["server", "s3", "--certs-dir", "certs", "--address", &address.to_string()]);
        minio.envs([("MINIO_ROOT_USER", KEY), ("MINIO_ROOT_PASSWORD", KEY)]);
        minio.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
        let Ok(mut server) = machine.inside(|| Child::spawn(minio.current_dir(scratch.path())))
        else {
            levada_rig::skip("`minio` is not installed");
            return Ok(None);
        };
        let api = Api { address, token: String::new(), machine: machine.clone() };
        api.await_ready(&mut server, "/minio/health/cluster").context("minio")?;
        Ok(Some(Self { address, _server: server, _scratch: scratch }))
    }

    pub fn as_only_store_of(&self, levada: &Levada) -> Levada {
        levada
            .configured("store_floor = '0'\nspill_limit = '0'\nreclaim_after = 0\nremote_store = 's3://values'")
            .with_env("AWS_ENDPOINT_URL", format!("http://{}", self.address))
            .with_env("AWS_ALLOW_HTTP", "true")
            .with_env("AWS_ACCESS_KEY_ID", KEY)
            .with_env("AWS_SECRET_ACCESS_KEY", KEY)
            .with_env("NO_PROXY", self.address.ip().to_string())
    }
}
