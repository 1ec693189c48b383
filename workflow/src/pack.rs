//! A workflow's folder as one file. Equal contents give an equal pack, whose hash is the version.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use levada_system::stored::{LOCK_FILE, at};
use sha2::{Digest, Sha256};
use tar::{Archive, Builder, EntryType, Header};

pub const IGNORE_FILE: &str = ".levadaignore";

const MAX_BYTES: u64 = 256 << 20;
/// The most files in a pack, and also the most folders.
const MAX_FILES: usize = 50_000;
/// The longest path in a pack. With a data folder's path before it, Linux still takes it.
const MAX_PATH_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 255;
/// The most that a tar within those limits can take, with its headers.
pub const MAX_TAR_BYTES: usize = MAX_BYTES as usize + MAX_FILES * (2048 + MAX_PATH_BYTES);

/// A tar of plain files in order, with no owners or times.
pub struct Pack(Vec<u8>);

/// The files by path, each with whether it is executable, and its contents.
#[derive(Default)]
struct Files {
    files: BTreeMap<PathBuf, (bool, Vec<u8>)>,
    folders: HashSet<PathBuf>,
    bytes: u64,
}

impl Pack {
    pub fn of_folder(folder: &Path) -> io::Result<Self> {
        let mut files = Files::default();
        for (name, metadata) in list(folder)? {
            let path = folder.join(&name);
            let added = File::open(&path).and_then(|file| {
                files.add(name, metadata.permissions().mode(), metadata.len(), file)
            });
            added.map_err(at("pack", &path))?;
        }
        files.pack()
    }

    /// Packs files, each given as its path, whether it is executable, and its contents.
    pub fn of_files(given: impl IntoIterator<Item = (PathBuf, bool, Vec<u8>)>) -> io::Result<Self> {
        let mut files = Files::default();
        for (name, is_executable, contents) in given {
            let added =
                files.add(name.clone(), mode(is_executable), contents.len() as u64, &*contents);
            added.map_err(at("pack", &name))?;
        }
        files.pack()
    }

    /// Packs the contents of any tar of a folder.
    pub fn of_tar(tar: &[u8]) -> io::Result<Self> {
        Files::read(tar)?.pack()
    }

    pub fn version(&self) -> String {
        version_of(&self.0)
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }

    /// Writes a pack's files to a folder. Any user can read them, as containers run as another
    /// user.
    pub fn unpack(tar: &[u8], folder: &Path) -> io::Result<()> {
        fs::create_dir_all(folder).map_err(at("write", folder))?;
        for (name, (executable, contents)) in Files::read(tar)?.files {
            let path = folder.join(&name);
            let write = || {
                fs::create_dir_all(path.parent().unwrap_or(folder))?;
                fs::write(&path, contents)?;
                name.ancestors().enumerate().try_for_each(|(height, part)| {
                    fs::set_permissions(
                        folder.join(part),
                        Permissions::from_mode(mode(executable || height > 0)),
                    )
                })
            };
            write().map_err(at("unpack", &name))?;
        }
        Ok(())
    }
}

pub fn version_of(pack: &[u8]) -> String {
    hex::encode(&Sha256::digest(pack)[..8])
}

/// Lists the files that a pack of this folder holds, in order. Links are followed.
pub fn list(folder: &Path) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let mut walk = ignore::WalkBuilder::new(folder);
    walk.standard_filters(false).add_custom_ignore_filename(IGNORE_FILE).follow_links(true);
    walk.sort_by_file_name(Ord::cmp).filter_entry(|entry| {
        let is_clutter = [".git", "__pycache__"].iter().any(|name| entry.file_name() == *name);
        let holds = |marker: &&str| entry.path().join(marker).exists();
        let is_dir = entry.file_type().is_some_and(|kind| kind.is_dir());
        !(is_clutter || is_dir && ["pyvenv.cfg", LOCK_FILE].iter().any(holds))
    });
    let mut files = Vec::new();
    for entry in walk.build() {
        let (metadata, entry) = match entry.and_then(|entry| Ok((entry.metadata()?, entry))) {
            Ok(found) => found,
            // Editors leave dangling links as locks, and their temporary files come and go.
            Err(error) if error.io_error().is_some_and(|e| e.kind() == io::ErrorKind::NotFound) => {
                continue;
            }
            // A link to a folder above it leads only to files that are listed anyway.
            Err(error) if is_loop(&error) => continue,
            Err(error) => return Err(at("pack", folder)(io::Error::other(error))),
        };
        if metadata.is_dir() {
            check_ignore_file(&entry.path().join(IGNORE_FILE))?;
        }
        if let Some(error) = entry.error() {
            return Err(at("pack", folder)(io::Error::other(error.to_string())));
        }
        if let Some(name) = entry.path().strip_prefix(folder).ok().filter(|_| metadata.is_file()) {
            files.push((name.to_owned(), metadata));
        }
        if files.len() > MAX_FILES {
            return Err(at("pack", folder)(too_large()));
        }
    }
    Ok(files)
}

fn is_loop(error: &ignore::Error) -> bool {
    match error {
        ignore::Error::WithDepth { err, .. } | ignore::Error::WithPath { err, .. } => is_loop(err),
        other => matches!(other, ignore::Error::Loop { .. }),
    }
}

/// Refuses an ignore file that would be misread. It would match nothing, and what it should keep
/// out would be deployed.
fn check_ignore_file(path: &Path) -> io::Result<()> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        text => text.map_err(at("read", path))?,
    };
    if text.contains('\0') || text.lines().any(|line| line.contains('\r')) {
        return Err(at("read", path)(io::Error::other(
            "save it as UTF-8, with LF or CRLF line ends",
        )));
    }
    Ok(())
}

impl Files {
    fn read(tar: &[u8]) -> io::Result<Self> {
        let mut files = Self::default();
        for entry in Archive::new(tar).entries()? {
            let entry = entry?;
            if entry.path_bytes().len() > "./".len() + MAX_PATH_BYTES {
                return Err(too_long());
            }
            let (path, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
            let name: PathBuf =
                path.components().filter(|part| *part != Component::CurDir).collect();
            let is_inside = name.components().all(|part| matches!(part, Component::Normal(_)));
            let added = match kind {
                EntryType::XGlobalHeader => Ok(()),
                _ if !is_inside => Err(io::Error::other("it lies outside the folder")),
                EntryType::Directory => Ok(()),
                EntryType::Regular => files.add(name, entry.header().mode()?, entry.size(), entry),
                _ => Err(io::Error::other("it is not a plain file; have tar follow links")),
            };
            added.map_err(at("take", &path))?;
        }
        Ok(files)
    }

    /// Adds a file. `length` is what the source claims, which spares reading one that is too large.
    fn add(&mut self, name: PathBuf, mode: u32, length: u64, source: impl Read) -> io::Result<()> {
        if length > MAX_BYTES - self.bytes {
            return Err(too_large());
        }
        self.make_way(&name)?;
        let mut contents = Vec::new();
        self.bytes += source.take(MAX_BYTES - self.bytes + 1).read_to_end(&mut contents)? as u64;
        self.files.insert(name, (mode & 0o111 != 0, contents));
        if self.bytes > MAX_BYTES || self.files.len().max(self.folders.len()) > MAX_FILES {
            Err(too_large())
        } else {
            Ok(())
        }
    }

    /// Refuses a name that could not be unpacked, and notes the folders that it needs.
    fn make_way(&mut self, name: &Path) -> io::Result<()> {
        let bytes = name.as_os_str().as_encoded_bytes();
        if bytes.len() > MAX_PATH_BYTES || name.iter().any(|part| part.len() > MAX_NAME_BYTES) {
            return Err(too_long());
        } else if bytes.is_empty() || bytes.contains(&0) {
            return Err(io::Error::other("no file can have that name"));
        }
        let mut clashes = self.folders.contains(name);
        for folder in name.ancestors().skip(1) {
            if !self.folders.insert(folder.to_owned()) {
                break;
            }
            clashes |= self.files.contains_key(folder);
        }
        if clashes { Err(io::Error::other("a file and a folder share a name")) } else { Ok(()) }
    }

    fn pack(self) -> io::Result<Pack> {
        let mut tar = Builder::new(Vec::new());
        for (name, (executable, contents)) in self.files {
            let mut header = Header::new_gnu();
            header.set_size(contents.len() as u64);
            header.set_mode(mode(executable));
            tar.append_data(&mut header, name, &*contents)?;
        }
        tar.into_inner().map(Pack)
    }
}

fn mode(executable: bool) -> u32 {
    if executable { 0o755 } else { 0o644 }
}

fn too_long() -> io::Error {
    io::Error::other(format!(
        "a file's path may have {MAX_PATH_BYTES} bytes, and each name in it {MAX_NAME_BYTES}"
    ))
}

fn too_large() -> io::Error {
    let mib = MAX_BYTES >> 20;
    io::Error::other(format!(
        "a workflow's folder may hold {MAX_FILES} files, as many folders, and {mib} MiB; list what it does not need in {IGNORE_FILE}"
    ))
}
