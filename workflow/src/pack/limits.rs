//! How large a pack may be.

use std::io;

pub const IGNORE_FILE: &str = ".levadaignore";

pub(super) const MAX_BYTES: u64 = 256 << 20;
/// The most files in a pack, and also the most folders.
pub(super) const MAX_FILES: usize = 50_000;
/// The longest path in a pack. With a data folder's path before it, Linux still takes it.
pub(super) const MAX_PATH_BYTES: usize = 1024;
pub(super) const MAX_NAME_BYTES: usize = 255;
/// The most that a tar within those limits can take, with its headers.
pub const MAX_TAR_BYTES: usize = MAX_BYTES as usize + MAX_FILES * (2048 + 2 * MAX_PATH_BYTES);

pub(super) fn too_long() -> io::Error {
    io::Error::other(format!(
        "a file's path may have {MAX_PATH_BYTES} bytes, and each name in it {MAX_NAME_BYTES}"
    ))
}

pub(super) fn too_large() -> io::Error {
    let mib = MAX_BYTES >> 20;
    io::Error::other(format!(
        "a workflow's folder may hold {MAX_FILES} files, as many folders, and {mib} MiB; list what it does not need in {IGNORE_FILE}"
    ))
}
