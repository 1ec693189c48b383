//! Copies a workflow's folder so that a container's user can read it.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use walkdir::{DirEntry, WalkDir};

use crate::Error;

/// Copies the folder, without `.git`, caches and virtual environments. Blocks.
pub(crate) fn copy(folder: &Path, copy_to: &Path) -> Result<(), Error> {
    let failed = |path: &Path, error: io::Error| Error::Stage {
        path: path.to_owned(),
        cause: error.to_string(),
    };
    let folder = folder.canonicalize().map_err(|error| failed(folder, error))?;
    let copy_to = fs::create_dir_all(copy_to)
        .and_then(|()| copy_to.canonicalize())
        .map_err(|error| Error::prepare(copy_to, error))?;

    let wanted =
        |entry: &DirEntry| entry.path() != copy_to && (entry.depth() == 0 || !is_clutter(entry));
    for entry in WalkDir::new(&folder).into_iter().filter_entry(wanted) {
        let entry = entry.map_err(|error| {
            let path = error.path().unwrap_or(&folder).to_owned();
            failed(&path, error.into_io_error().unwrap_or(io::ErrorKind::Other.into()))
        })?;
        let relative = entry.path().strip_prefix(&folder).expect("the walk began at `folder`");
        copy_entry(&entry, &copy_to.join(relative)).map_err(|error| failed(entry.path(), error))?;
    }
    Ok(())
}

fn is_clutter(entry: &DirEntry) -> bool {
    let name = entry.file_name();
    name == ".git"
        || name == "__pycache__"
        || entry.file_type().is_dir() && entry.path().join("pyvenv.cfg").exists()
}

fn copy_entry(entry: &DirEntry, to: &Path) -> io::Result<()> {
    let metadata = match fs::metadata(entry.path()) {
        // Editors leave dangling links as locks, and their temporary files come and go.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        other => other?,
    };
    if metadata.is_file() {
        // Not `fs::copy`, which would carry a set-user-id bit over for a moment.
        io::copy(&mut File::open(entry.path())?, &mut File::create(to)?)?;
        let executable = metadata.permissions().mode() & 0o111 != 0;
        fs::set_permissions(to, Permissions::from_mode(if executable { 0o755 } else { 0o644 }))
    } else if metadata.is_dir() && entry.path_is_symlink() {
        // Following it could loop, or copy a whole disk. It still works if it stays in the folder.
        symlink(fs::read_link(entry.path())?, to)
    } else if metadata.is_dir() {
        fs::create_dir_all(to)?;
        fs::set_permissions(to, Permissions::from_mode(0o755))
    } else {
        Ok(())
    }
}
