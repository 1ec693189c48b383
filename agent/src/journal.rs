//! The journal's folder on the real disk.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use levada_journal::{Files, Journal, Name, OpenError, Opened, Options};
use levada_proto::Blob;
use levada_store::Disk;
use levada_system::{blocking, stored};
use prometheus::IntCounter;

use crate::error::Error;
use crate::host;

/// A larger value is mapped and not read, so that it takes none of the agent's own memory.
const MAPPED_BYTES: usize = 4 << 20;

pub(crate) struct Folder {
    path: PathBuf,
    opened: Arc<File>,
    disk: Disk,
    syncs: IntCounter,
}

/// Opens the journal. Its writer gets a thread and a ring to itself, so that neither runs nor
/// spills hold up a commit.
pub(crate) async fn open(
    kept_dir: &Path,
    salvage: bool,
    syncs: IntCounter,
) -> Result<Opened<Folder>, Error> {
    let path = kept_dir.join("journal");
    let make = || {
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        File::open(kept_dir)?.sync_all()?;
        File::open(&path)
    };
    let (opened, disk) =
        (make().map_err(stored::at("write to", &path))?.into(), Disk::start("journal")?);
    let folder = Folder { path: path.clone(), opened, disk, syncs };
    match Journal::open(folder, Options { segment_bytes: Options::SEGMENT_BYTES, salvage }).await {
        Ok((opened, writer)) => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
            let thread = std::thread::Builder::new().name("commits".into());
            thread.spawn(move || {
                host::raise_priority();
                runtime.block_on(writer.run())
            })?;
            Ok(opened)
        }
        Err(OpenError::Damaged(damage)) => {
            Err(Error::Damaged { path, damage: damage.join(", and ") })
        }
        Err(error) => Err(stored::at("open", &path)(io::Error::other(error)).into()),
    }
}

impl Folder {
    async fn at<T: Send + 'static>(
        &self,
        name: Name,
        doing: &'static str,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let path = self.path.join(name.to_string());
        blocking(move || work(&path).map_err(stored::at(doing, &path))).await
    }
}

impl Files for Folder {
    type File = Arc<File>;

    async fn list(&self) -> io::Result<Vec<Name>> {
        let names = fs::read_dir(&self.path)?
            .map(|entry| Ok(Name::parse(&entry?.file_name().to_string_lossy())));
        names.filter_map(Result::transpose).collect()
    }

    async fn create(&self, name: Name) -> io::Result<Arc<File>> {
        let create = |path: &Path| {
            File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
        };
        self.at(name, "create", create).await.map(Arc::new)
    }

    async fn write(&self, file: &Arc<File>, offset: u64, bytes: Bytes) -> io::Result<()> {
        self.disk.write(file, bytes, offset).await.map_err(stored::at("write to", &self.path))
    }

    async fn sync(&self, file: &Arc<File>) -> io::Result<()> {
        self.syncs.inc();
        self.disk.sync_data(file).await.map_err(stored::at("write to", &self.path))
    }

    /// Writes and syncs with plain calls, which block the writer's thread. Through the io_uring,
    /// each of the two would wake three other threads.
    async fn write_and_sync(&self, file: &Arc<File>, offset: u64, bytes: Bytes) -> io::Result<()> {
        // Yielding lets a spare segment be made, however many commits wait.
        tokio::task::yield_now().await;
        self.syncs.inc();
        let written = file.write_all_at(&bytes, offset).and_then(|()| file.sync_data());
        written.map_err(stored::at("write to", &self.path))
    }

    async fn sync_names(&self) -> io::Result<()> {
        let folder = self.opened.clone();
        blocking(move || folder.sync_all()).await.map_err(stored::at("write to", &self.path))
    }

    async fn read(&self, name: Name, offset: u64, length: u64) -> io::Result<Bytes> {
        let open =
            |path: &Path| File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (size, file) = self.at(name, "read", open).await?;
        let length = length.min(size.saturating_sub(offset)) as usize;
        let read = match name {
            Name::Payload(_) if offset == 0 && length > MAPPED_BYTES => {
                blocking(move || map_and_load(&file, length)).await
            }
            _ => self.disk.read(&Arc::new(file), length, offset).await.map(Bytes::from),
        };
        read.map_err(stored::at("read", &self.path.join(name.to_string())))
    }

    async fn seal(&self, name: Name, length: u64) -> io::Result<()> {
        let seal = move |path: &Path| {
            let file = File::options().write(true).open(path)?;
            file.set_len(length).and_then(|()| file.sync_all())
        };
        self.at(name, "write", seal).await
    }

    async fn remove(&self, name: Name) -> io::Result<()> {
        match self.at(name, "remove", |path| fs::remove_file(path)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    async fn contents(&self, piece: Blob) -> io::Result<Bytes> {
        let read = match piece {
            Blob::Heap(bytes) => Ok(bytes),
            stored => blocking(move || stored.contents()).await,
        };
        read.map_err(io::Error::other)
    }
}

/// Maps a value's file, which never changes. It is read through first, so that a bad disk gives an
/// error here, and the agent's thread finds its pages in the cache. Blocks.
fn map_and_load(file: &File, length: usize) -> io::Result<Bytes> {
    io::copy(&mut BufReader::with_capacity(1 << 20, file), &mut io::sink())?;
    levada_store::map_file(file, length)
}
