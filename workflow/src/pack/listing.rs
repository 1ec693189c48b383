//! Finds the files and links of a folder that belong in its pack.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use levada_system::stored::{LOCK_FILE, at};

use super::limits::{IGNORE_FILE, MAX_FILES, too_large};
use crate::FILE_NAME;

/// What a folder's pack will hold, by paths within the folder.
#[derive(Default)]
pub struct Listing {
    pub files: Vec<(PathBuf, Metadata)>,
    /// The links that stay links, each with its target, relative to the link's own folder.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// The links that bring in files from outside the folder, each with where it leads.
    pub outside: BTreeMap<PathBuf, PathBuf>,
}

impl Listing {
    /// Lists a folder. A link stays a link if all that it leads to is packed under its own name, and
    /// is otherwise replaced by a copy. So is one that leads out of a `placed` folder, which functions
    /// see at another path.
    pub fn of(folder: &Path, placed: &[&Path]) -> io::Result<Self> {
        let root = folder.canonicalize().map_err(at("pack", folder))?;
        let files = list(folder)?;
        let names: HashSet<&Path> = files.iter().map(|(name, _)| name.as_path()).collect();
        let (mut listing, mut copied) = (Self::default(), BTreeSet::new());
        for (name, _) in &files {
            let real = root.join(name).canonicalize().map_err(at("pack", name))?;
            if real == root.join(name) {
                continue;
            }
            let links: Vec<_> =
                name.ancestors().filter(|part| root.join(part).is_symlink()).collect();
            // One that has changed meanwhile is taken as it is now.
            let Some(&outermost) = links.last() else { continue };
            let target = root.join(outermost).canonicalize()?;
            match target.strip_prefix(&root) {
                // The controller reads the workflow's file straight from the pack.
                Ok(target) if name != Path::new(FILE_NAME) => {
                    let rest = name.strip_prefix(outermost).unwrap_or(name);
                    let leaves = |placed: &&Path| {
                        outermost.starts_with(placed) && !target.starts_with(placed)
                    };
                    if placed.iter().any(leaves)
                        || !names.contains(PathBuf::from_iter(target.iter().chain(rest)).as_path())
                    {
                        copied.insert(outermost);
                    }
                    listing.links.insert(outermost.to_owned(), relative(outermost, target));
                }
                _ => {}
            }
            for link in links.iter().rev() {
                let target = root.join(link).canonicalize()?;
                if !target.starts_with(&root) {
                    listing.outside.insert(link.to_path_buf(), target);
                    break;
                }
            }
        }
        listing.links.retain(|link, _| !copied.contains(link.as_path()));
        let is_linked = |name: &Path| name.ancestors().any(|part| listing.links.contains_key(part));
        listing.files = files.iter().filter(|(name, _)| !is_linked(name)).cloned().collect();
        Ok(listing)
    }
}

/// Returns the shortest path from a link's folder to its target. Both are given from the same top.
fn relative(link: &Path, target: &Path) -> PathBuf {
    let folder = link.parent().unwrap_or(link);
    let shared = folder.iter().zip(target).take_while(|(a, b)| a == b).count();
    folder.iter().skip(shared).map(|_| "..".as_ref()).chain(target.iter().skip(shared)).collect()
}

/// Lists the files that can be read through a pack of this folder, in order. Links are followed.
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
