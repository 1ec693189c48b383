//! Removes the work folder of an agent that has ended.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(10);

/// Removes the folder, if it exists. The agent's instances outlive it for a moment, and may still
/// add files, so this blocks while they do.
pub fn remove_work_dir(path: &Path) -> io::Result<()> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let Err(error) = std::fs::remove_dir_all(path) else { return Ok(()) };
        match error.kind() {
            ErrorKind::NotFound => return Ok(()),
            ErrorKind::DirectoryNotEmpty if Instant::now() < deadline => std::thread::sleep(PAUSE),
            _ => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_folder_is_removed_although_files_still_come() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("work");
        let add = |number: u32| fs::write(folder.join(number.to_string()), "");
        for _ in 0..10 {
            fs::create_dir(&folder).unwrap();
            (0..100).try_for_each(add).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| (100..1000).try_for_each(add));
                remove_work_dir(&folder).unwrap();
            });
            assert!(!folder.exists());
        }
        remove_work_dir(&folder).unwrap();
    }
}
