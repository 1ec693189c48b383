//! A workflow's folder as one file. Equal contents give an equal pack, whose hash is the version.

mod credentials;
mod images;
mod limits;
mod listing;

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

pub use credentials::credentials;
pub use images::{PinnedImages, pinned_images};
use levada_system::stored::at;
pub use limits::{IGNORE_FILE, MAX_TAR_BYTES};
use limits::{MAX_BYTES, MAX_FILES, MAX_NAME_BYTES, MAX_PATH_BYTES, too_large, too_long};
pub use listing::{Listing, list};
use serde::Serialize;
use sha2::{Digest, Sha256};
use tar::{Archive, Builder, EntryType, Header};

use crate::{FILE_NAME, Overrides};

/// A tar of plain files and links in order, with no owners or times.
pub struct Pack(Vec<u8>);

enum Item {
    File { is_executable: bool, contents: Vec<u8> },
    Link(PathBuf),
}

/// The items of a pack, by path.
#[derive(Default)]
struct Files {
    files: BTreeMap<PathBuf, Item>,
    folders: HashSet<PathBuf>,
    bytes: u64,
}

impl Pack {
    pub fn of_folder(folder: &Path, listing: &Listing) -> io::Result<Self> {
        let mut files = Files::default();
        for (name, target) in &listing.links {
            files.add_link(name.clone(), target).map_err(at("pack", name))?;
        }
        for (name, metadata) in &listing.files {
            let path = folder.join(name);
            let added = File::open(&path).and_then(|file| {
                files.add(name.clone(), metadata.permissions().mode(), metadata.len(), file)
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

    /// Packs the contents of any tar of a folder, without the images of a former deploy.
    pub fn of_tar(tar: &[u8]) -> io::Result<Self> {
        let mut files = Files::read(tar)?;
        files.files.retain(|name, _| !name.starts_with(images::FILE));
        files.pack()
    }

    pub fn with_images(self, pinned: &PinnedImages) -> io::Result<Self> {
        if pinned.is_empty() { Ok(self) } else { self.with_json(images::FILE, pinned) }
    }

    pub fn with_overrides(self, overrides: &Overrides) -> io::Result<Self> {
        if overrides.is_empty() { Ok(self) } else { self.with_json(Overrides::FILE, overrides) }
    }

    fn with_json(self, name: &str, contents: &impl Serialize) -> io::Result<Self> {
        let (mut files, json) = (Files::read(&self.0)?, serde_json::to_vec(contents)?);
        drop(self);
        files.add(name.into(), mode(false), json.len() as u64, &*json)?;
        files.pack()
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
        for (name, item) in Files::read(tar)?.files {
            let path = folder.join(&name);
            let set_mode = |path: &Path, is_executable| {
                fs::set_permissions(path, Permissions::from_mode(mode(is_executable)))
            };
            let write = || {
                fs::create_dir_all(path.parent().unwrap_or(folder))?;
                name.ancestors()
                    .skip(1)
                    .try_for_each(|above| set_mode(&folder.join(above), true))?;
                // An earlier try may have left it.
                _ = fs::remove_file(&path);
                match item {
                    Item::File { is_executable, contents } => {
                        fs::write(&path, contents).and_then(|()| set_mode(&path, is_executable))
                    }
                    Item::Link(target) => symlink(target, &path),
                }
            };
            write().map_err(at("unpack", &name))?;
        }
        Ok(())
    }
}

pub fn version_of(pack: &[u8]) -> String {
    hex::encode(&Sha256::digest(pack)[..8])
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
                EntryType::Symlink => files.add_link(name, &entry.link_name()?.unwrap_or_default()),
                _ => Err(io::Error::other("it is not a plain file or a symbolic link")),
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
        self.insert(name, Item::File { is_executable: mode & 0o111 != 0, contents })
    }

    /// Adds a link whose target goes up, no further than the top, and then only down. No item lies
    /// below a link, so it goes up through real folders, and cannot leave by way of other links.
    fn add_link(&mut self, name: PathBuf, target: &Path) -> io::Result<()> {
        let target: PathBuf =
            target.components().filter(|part| *part != Component::CurDir).collect();
        let up = target.components().take_while(|part| *part == Component::ParentDir).count();
        let goes_down =
            target.components().skip(up).all(|part| matches!(part, Component::Normal(_)));
        let bytes = target.as_os_str().as_encoded_bytes();
        if !goes_down || up >= name.iter().count() || bytes.is_empty() || bytes.contains(&0) {
            return Err(io::Error::other(
                "it is a link that may lead outside the folder; have tar follow it",
            ));
        } else if name == Path::new(FILE_NAME) || name == Path::new(Overrides::FILE) {
            return Err(io::Error::other("it must be a plain file; have tar follow it"));
        } else if bytes.len() > MAX_PATH_BYTES {
            return Err(too_long());
        }
        self.make_way(&name)?;
        self.insert(name, Item::Link(target))
    }

    fn insert(&mut self, name: PathBuf, item: Item) -> io::Result<()> {
        self.files.insert(name, item);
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
        for (name, item) in self.files {
            let mut header = Header::new_gnu();
            match item {
                Item::File { is_executable, contents } => {
                    header.set_size(contents.len() as u64);
                    header.set_mode(mode(is_executable));
                    tar.append_data(&mut header, name, &*contents)?;
                }
                Item::Link(target) => {
                    header.set_size(0);
                    header.set_entry_type(EntryType::Symlink);
                    tar.append_link(&mut header, name, target)?;
                }
            }
        }
        tar.into_inner().map(Pack)
    }
}

fn mode(executable: bool) -> u32 {
    if executable { 0o755 } else { 0o644 }
}
