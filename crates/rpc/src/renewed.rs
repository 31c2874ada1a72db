//! What is made from files that may be replaced at any time, such as certificates.

use std::fs;
use std::path::PathBuf;

use parking_lot::Mutex;

use crate::SecurityError;

/// Takes the files' contents, in order.
type Make<T> = fn(&[Vec<u8>]) -> Result<T, SecurityError>;

/// While the files are unusable, as in the middle of a renewal, the last good ones serve.
pub struct Reloadable<T> {
    paths: Vec<PathBuf>,
    make: Make<T>,
    good: Mutex<LastGood<T>>,
}

struct LastGood<T> {
    contents: Vec<Vec<u8>>,
    made: T,
    warned: bool,
}

impl<T: Clone> Reloadable<T> {
    pub fn load(paths: Vec<PathBuf>, make: Make<T>) -> Result<Reloadable<T>, SecurityError> {
        let contents = read(&paths)?;
        let good = Mutex::new(LastGood { made: make(&contents)?, contents, warned: false });
        Ok(Reloadable { paths, make, good })
    }

    /// Compares contents, which cost less to read than a handshake does: a Secret's files change
    /// by a swapped symlink, and their times prove nothing.
    pub fn current(&self) -> T {
        // Under the lock, or a slow reader could bring the previous files back.
        let mut good = self.good.lock();
        let reloaded = read(&self.paths).and_then(|contents| {
            if contents != good.contents {
                (good.made, good.contents) = ((self.make)(&contents)?, contents);
                tracing::info!(files = ?self.paths, "loaded new certificates");
            }
            Ok(())
        });
        if let (Err(error), false) = (&reloaded, good.warned) {
            tracing::warn!(files = ?self.paths, "keeping the previous certificates: {error}");
        }
        good.warned = reloaded.is_err();
        good.made.clone()
    }
}

impl<T> std::fmt::Debug for Reloadable<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.paths.fmt(f)
    }
}

fn read(paths: &[PathBuf]) -> Result<Vec<Vec<u8>>, SecurityError> {
    let read = |path: &PathBuf| {
        fs::read(path).map_err(|cause| SecurityError::Read { path: path.clone(), cause })
    };
    paths.iter().map(read).collect()
}
