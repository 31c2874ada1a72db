//! A value that is built from files which may be replaced at any time, such as certificates.

use std::fs;
use std::path::PathBuf;

use parking_lot::Mutex;

use crate::SecurityError;

/// Builds the value from the contents of the files, which are in the order of their paths.
type Build<T> = fn(&[Vec<u8>]) -> Result<T, SecurityError>;

/// A value that follows its files. While they are unusable, for example in the middle of a
/// certificate renewal, the last good value stays in use.
pub struct Reloadable<T> {
    paths: Vec<PathBuf>,
    build: Build<T>,
    last_good: Mutex<LastGood<T>>,
}

struct LastGood<T> {
    contents: Vec<Vec<u8>>,
    value: T,
    /// Whether the current series of failed reloads has been logged.
    has_warned: bool,
}

impl<T: Clone> Reloadable<T> {
    pub fn load(paths: Vec<PathBuf>, build: Build<T>) -> Result<Reloadable<T>, SecurityError> {
        let contents = read(&paths)?;
        let last_good =
            Mutex::new(LastGood { value: build(&contents)?, contents, has_warned: false });
        Ok(Reloadable { paths, build, last_good })
    }

    /// Returns the value, rebuilt first if the files have changed.
    ///
    /// It compares the files' contents, which cost less to read than a handshake does. Modification
    /// times prove nothing, because Kubernetes updates a Secret's files by swapping a symlink.
    pub fn current(&self) -> T {
        // The files are read under the lock. Otherwise a slow reader could bring back the previous
        // files.
        let mut last_good = self.last_good.lock();
        let reloaded = self.reload(&mut last_good);
        if let Err(error) = &reloaded
            && !last_good.has_warned
        {
            tracing::warn!(files = ?self.paths, "keeping the previous certificates: {error}");
        }
        last_good.has_warned = reloaded.is_err();
        last_good.value.clone()
    }

    fn reload(&self, last_good: &mut LastGood<T>) -> Result<(), SecurityError> {
        let contents = read(&self.paths)?;
        if contents != last_good.contents {
            last_good.value = (self.build)(&contents)?;
            last_good.contents = contents;
            tracing::info!(files = ?self.paths, "loaded new certificates");
        }
        Ok(())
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
