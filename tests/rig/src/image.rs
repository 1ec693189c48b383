//! The Python image: built from apt's packages once, and kept as a registry's storage.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use oci_client::client::{ClientConfig, ClientProtocol, Config, ImageLayer};
use oci_client::config::Architecture;
use oci_client::manifest::{OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use serde_json::json;

use crate::program;
use crate::registry::Registry;

pub(crate) const NAME: &str = "python:test";
const SCRIPT: &str = include_str!("image.sh");

/// Returns the folder for a registry to serve, and builds the image if it is missing.
pub(crate) fn storage() -> anyhow::Result<PathBuf> {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let target = env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
    let cache = workspace.join(target).join("rig");
    fs::create_dir_all(&cache)?;
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;

    // Named after the recipe, so that a change to it builds a new image.
    let mut recipe = DefaultHasher::new();
    (SCRIPT, include_str!("image.rs")).hash(&mut recipe);
    let storage = cache.canonicalize()?.join(format!("registry-{:016x}", recipe.finish()));
    if !storage.exists() {
        build(&storage)?;
    }
    Ok(storage)
}

fn build(storage: &Path) -> anyhow::Result<()> {
    // Not in `target`: apt drops its privileges, and may not reach a home folder.
    let scratch = tempfile::TempDir::with_prefix("levada-image-")?;
    program::run(Command::new("sh").args(["-c", SCRIPT]).current_dir(&scratch))?;

    let unfinished = storage.with_extension("unfinished");
    let _ = fs::remove_dir_all(&unfinished);
    let registry = Registry::serve(&unfinished, false)?;
    let image: Reference = format!("{}/{NAME}", registry.host).parse()?;
    // On its own thread, since the caller may be inside another tokio runtime.
    let pushing = thread::spawn(move || {
        let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        tokio.block_on(push(scratch.path(), &image))
    });
    pushing.join().expect("pushing the image panicked")?;
    drop(registry);
    Ok(fs::rename(unfinished, storage)?)
}

/// Pushes an index, as public images have. Another platform comes first in it, and cannot run.
async fn push(layers_dir: &Path, image: &Reference) -> anyhow::Result<()> {
    #[allow(deprecated, reason = "only because ring has no post-quantum algorithms")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = Client::try_from(ClientConfig {
        protocol: ClientProtocol::Http,
        use_monolithic_push: true,
        ..Default::default()
    })?;
    let auth = RegistryAuth::Anonymous;

    let (mut layers, mut diff_ids) = (Vec::new(), Vec::new());
    for tar in ["0.tar", "1.tar"].map(|name| layers_dir.join(name)) {
        diff_ids.push(ImageLayer::oci_v1(fs::read(&tar)?, None).sha256_digest());
        layers.push(ImageLayer::oci_v1_gzip(fs::read(tar.with_extension("tar.gz"))?, None));
    }

    let mut manifests = Vec::new();
    for (architecture, first_layer) in [(Architecture::Mips, 1), (Architecture::default(), 0)] {
        let config = json!({
            "os": "linux",
            "architecture": architecture,
            "config": {
                "Env": ["PATH=/usr/bin:/bin", "LANG=C.UTF-8"],
                // As images for AWS Lambda have.
                "Entrypoint": ["env"],
                "Cmd": ["./bootstrap"],
                "WorkingDir": "/var/task",
            },
            "rootfs": { "type": "layers", "diff_ids": diff_ids[first_layer..] },
        });
        let config = Config::oci_v1(config.to_string(), None);
        client.push(image, &layers[first_layer..], config, &auth, None).await?;
        let (json, digest) =
            client.pull_manifest_raw(image, &auth, &[OCI_IMAGE_MEDIA_TYPE]).await?;
        manifests.push(json!({
            "mediaType": OCI_IMAGE_MEDIA_TYPE,
            "digest": digest,
            "size": json.len(),
            "platform": { "os": "linux", "architecture": architecture },
        }));
    }
    let index = serde_json::from_value(json!({
        "schemaVersion": 2,
        "mediaType": OCI_IMAGE_INDEX_MEDIA_TYPE,
        "manifests": manifests,
    }))?;
    client.push_manifest_list(image, &auth, index).await?;
    Ok(())
}
