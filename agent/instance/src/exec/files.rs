//! Passes bytes, which JSON cannot hold, as the paths of files in one folder. The folder's name is
//! random, so that no user's text is taken for such a path.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use levada_engine::Outcome;
use levada_proto::{Failure, FailureKind, Value};
use levada_runtime::{Launch, Runtime};
use levada_store::{BufferPool, Opened};
use levada_system::{blocking, blocking_if_large};
use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::failures::exception;

/// The most bytes in a call's returned files. Without a limit, a sparse file would cost the
/// function nothing and the agent much.
const MAX_RETURNED_BYTES: usize = 64 << 30;

pub(crate) struct Files {
    /// The instance's `TMPDIR`, as the host sees it.
    tmp_dir: PathBuf,
    name: String,
    /// The folder's path, as the instance sees it.
    pub inside: String,
}

impl Files {
    pub fn new(runtime: &Runtime, launch: &Launch) -> io::Result<Self> {
        let ([_, tmp_dir], name) =
            (runtime.paths_inside(launch).map_err(io::Error::other)?, levada_system::random_hex(8));
        Ok(Self {
            tmp_dir: launch.tmp_dir(),
            inside: tmp_dir.join(&name).to_string_lossy().into(),
            name,
        })
    }

    /// Writes the bytes among the arguments to files, and returns the JSON for stdin.
    pub async fn write_arguments(&self, arguments: &Value) -> io::Result<String> {
        let (arguments, inside, dir) =
            (arguments.clone(), self.inside.clone(), self.tmp_dir.join(&self.name));
        let prepare = move || {
            fs::create_dir_all(&dir)?;
            // This is safe, since only the instance can get through the folders above.
            fs::set_permissions(&dir, Permissions::from_mode(0o777))?;
            let mut blobs = Vec::new();
            let plain = arguments.replacing(&mut |value| {
                let Value::Bytes(blob) = value else { return None };
                let name = format!("argument-{}", blobs.len() + 1);
                blobs.push((dir.join(&name), blob.clone()));
                Some(format!("{inside}/{name}").as_str().into())
            });
            let json = plain.and_then(|plain| plain.to_json()).map_err(io::Error::other)?;
            io::Result::Ok((json.text + "\n", blobs))
        };
        let (json, blobs) = blocking(prepare).await?;
        for (path, blob) in blobs {
            let opened = levada_store::open(&blob).await.map_err(io::Error::other)?;
            blocking(move || write(File::create(path)?, opened)).await?;
        }
        Ok(json)
    }

    /// Replaces the paths in a result with their files' bytes. Nothing of the instance may be
    /// running.
    pub async fn read_result(&self, result: Value, pool: &BufferPool) -> Outcome {
        let (prefix, cost) = (format!("{}/", self.inside), result.weight().text_bytes);
        let find = move || {
            let mut paths = HashMap::<Arc<str>, Value>::new();
            let mut note = |value: &Value| match value {
                Value::Text(path) if path.starts_with(&prefix) => {
                    paths.insert(path.clone(), Value::Null)
                }
                _ => None,
            };
            _ = result.replacing(&mut note);
            (result, paths)
        };
        let (result, mut paths) = blocking_if_large(cost, find).await;
        let mut total_bytes = 0;
        for (path, bytes) in &mut paths {
            let name = &path[self.inside.len() + 1..];
            let unreadable = |error| exception(format!("cannot return the file `{name}`: {error}"));
            let (file, length) = self.open(name).map_err(unreadable)?;
            total_bytes = length.saturating_add(total_bytes);
            if total_bytes > MAX_RETURNED_BYTES {
                return Err(exception(format!(
                    "a command may return {} GiB of files",
                    MAX_RETURNED_BYTES >> 30
                )));
            }
            let stored = pool
                .receive(&mut tokio::fs::File::from_std(file), length)
                .await
                .map_err(unreadable)?;
            *bytes =
                Value::Bytes(stored.map_err(|why| Failure::new(FailureKind::OutOfMemory, why))?);
        }
        let fill = move || {
            result.replacing(&mut |value| paths.get(value.as_text()?).cloned())?.within_limits()
        };
        blocking_if_large(cost, fill).await.map_err(exception)
    }

    /// Opens a returned file. It follows no link, as the instance could have put one anywhere.
    fn open(&self, name: &str) -> io::Result<(File, usize)> {
        let (flags, path) =
            (OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, format!("{}/{name}", self.name));
        let rules = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let file = File::from(rustix::fs::openat2(
            File::open(&self.tmp_dir)?,
            path,
            flags,
            Mode::empty(),
            rules,
        )?);
        let metadata = file.metadata()?;
        if metadata.is_file() {
            Ok((file, metadata.len() as usize))
        } else {
            Err(io::Error::other("it is not a plain file"))
        }
    }
}

fn write(mut file: File, opened: Opened) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(0o644))?;
    let (loan, length) = match opened {
        Opened::Bytes(bytes) => return file.write_all(&bytes),
        Opened::Buffer(loan, length) => (loan, length as u64),
    };
    let (source, mut offset) = (loan.buffer().descriptor(false)?, 0);
    while let left @ 1.. = length - offset {
        if rustix::fs::sendfile(&file, &source, Some(&mut offset), left as usize)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}
