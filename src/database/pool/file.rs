//! Notices that an SQLite file has been deleted or replaced. In WAL mode its open connections get no
//! error, and go on acknowledging writes that nobody will ever read.

use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

#[derive(Debug)]
pub struct DatabaseFile {
    path: PathBuf,
    /// Zero while there is no file.
    identity: AtomicU64,
    has_gone: AtomicBool,
}

impl DatabaseFile {
    pub fn new(path: &Path) -> Self {
        // It must stay the same file when the process changes its directory.
        let path = std::path::absolute(path).unwrap_or_default();
        Self {
            identity: identity(&path).unwrap_or(0).into(),
            has_gone: false.into(),
            path,
        }
    }

    /// Whether the file that was last seen is gone.
    pub fn has_moved(&self) -> bool {
        let Some(identity) =
            identity(&self.path).filter(|&identity| identity != self.identity.load(Relaxed))
        else {
            return false;
        };
        let before = self.identity.swap(identity, Relaxed);
        self.has_gone.store(identity == 0, Relaxed);
        before != 0 && before != identity
    }

    /// Looks for a file that a login may have created.
    pub fn note_login(&self) {
        if self.identity.load(Relaxed) == 0 {
            self.has_moved();
        }
    }

    /// Whether the file has gone and left its write-ahead log behind. That holds committed work, which
    /// the file needs if it comes back, and SQLite would delete it on creating a new database.
    pub fn has_left_its_log(&self) -> bool {
        let has_log = || {
            let mut log = self.path.clone().into_os_string();
            log.push("-wal");
            std::fs::metadata(log).is_ok_and(|log| log.len() > 0)
        };
        self.has_gone.load(Relaxed) && !self.path.exists() && has_log()
    }
}

/// `None` if it cannot be told. The file is not opened, since closing it would drop SQLite's locks.
#[cfg(unix)]
fn identity(path: &Path) -> Option<u64> {
    match std::fs::metadata(path) {
        Ok(metadata) => Some(std::os::unix::fs::MetadataExt::ino(&metadata)),
        Err(error) => (error.kind() == std::io::ErrorKind::NotFound).then_some(0),
    }
}

/// Elsewhere, a file that is open cannot be deleted or replaced.
#[cfg(not(unix))]
fn identity(_: &Path) -> Option<u64> {
    None
}
