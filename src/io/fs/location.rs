//! A path together with the file system that serves it.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::optional::sync;
use super::retry::retry;
use super::{FileSystem, LocalFileSystem, ReadableFile, WritableFile, is_scheme, registered};
use crate::platform::process_id;
use crate::{Error, Result};

/// Fills a file.
pub(in crate::io) type Fill<'a> = Box<dyn FnOnce(&mut dyn Write) -> Result<()> + 'a>;

/// A path on a file system. Its methods' errors name it as the user wrote it.
#[derive(Clone)]
pub(in crate::io) struct Location {
    file_system: Arc<dyn FileSystem>,
    /// `scheme://`, or nothing for a plain path.
    prefix: String,
    path: PathBuf,
}

impl Location {
    pub fn new(uri: &Path) -> Result<Self> {
        let Some((scheme, path)) = uri.to_str().and_then(|uri| uri.split_once("://")).filter(|x| is_scheme(x.0)) else {
            return Ok(Self { file_system: Arc::new(LocalFileSystem), prefix: String::new(), path: uri.to_owned() });
        };
        let file_system = registered(scheme).map_err(|error| error.context(uri.display()))?;
        Ok(Self { file_system, prefix: format!("{scheme}://"), path: path.into() })
    }

    fn with_path(&self, path: PathBuf) -> Self {
        Self { file_system: self.file_system.clone(), prefix: self.prefix.clone(), path }
    }

    pub fn child(&self, name: &str) -> Self {
        self.with_path(self.path.join(name))
    }

    pub fn sibling(&self, name: &str) -> Self {
        self.with_path(self.path.with_file_name(name))
    }

    pub fn with_suffix(&self, suffix: &str) -> Self {
        let mut path = self.path.clone();
        path.as_mut_os_string().push(suffix);
        self.with_path(path)
    }

    pub fn without_extension(&self) -> Self {
        self.with_path(self.path.with_extension(""))
    }

    pub fn file_name(&self) -> String {
        self.path.file_name().unwrap_or_default().display().to_string()
    }

    /// Says that `error` is about this file.
    pub fn blame(&self, error: impl Into<Error>) -> Error {
        error.into().context(self)
    }

    pub fn open(&self) -> Result<Box<dyn ReadableFile>> {
        self.file_system.open(&self.path).map_err(|error| self.blame(error))
    }

    pub fn create(&self) -> Result<Box<dyn WritableFile>> {
        self.file_system.create(&self.path).map_err(|error| self.blame(error))
    }

    pub fn remove(&self) -> Result<()> {
        self.file_system.remove(&self.path).map_err(|error| self.blame(error))
    }

    pub fn list(&self) -> Result<Vec<String>> {
        let mut names = self.file_system.list(&self.path).map_err(|error| self.blame(error))?;
        names.sort();
        Ok(names)
    }

    fn temporary(&self) -> PathBuf {
        // Random, because processes on several machines may share a folder and an id.
        self.path.with_file_name(format!(".gradtape-{:016x}.tmp", RandomState::new().hash_one(process_id())))
    }

    /// Moves the file, if there is one, to a temporary name, from which a commit brings it back.
    fn set_aside(&self) -> Result<Option<Staged>> {
        match self.file_system.open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => drop(opened.map_err(|error| self.blame(error))?),
        }
        let temporary = self.temporary();
        self.file_system.rename(&self.path, &temporary).map_err(|error| self.blame(error))?;
        Ok(Some(Staged { temporary, target: self.clone(), committed: false }))
    }

    /// Writes and syncs this file's next contents, under a temporary name.
    pub fn stage(&self, fill: Fill<'_>) -> Result<Staged> {
        let staged = Staged { temporary: self.temporary(), target: self.clone(), committed: false };
        let write = || {
            let mut file = self.file_system.create(&staged.temporary)?;
            let mut buffered = BufWriter::new(Uninterrupted(&mut *file));
            fill(&mut buffered)?;
            buffered.into_inner().map_err(io::IntoInnerError::into_error)?.flush()?;
            Ok(sync(&mut *file)?)
        };
        write().map_err(|error: Error| self.blame(error))?;
        Ok(staged)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.prefix, self.path.display())
    }
}

/// Retries for the encoders above it, not all of which do.
struct Uninterrupted<'a>(&'a mut dyn WritableFile);

impl Write for Uninterrupted<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        retry(|| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        retry(|| self.0.flush())
    }
}

/// A finished temporary file, which is deleted unless it is committed.
#[must_use]
pub(in crate::io) struct Staged {
    temporary: PathBuf,
    target: Location,
    committed: bool,
}

impl Staged {
    pub fn commit(mut self) -> Result<()> {
        let target = &self.target;
        target.file_system.rename(&self.temporary, &target.path).map_err(|error| target.blame(error))?;
        self.committed = true;
        Ok(())
    }

    /// Commits files of which the last lists the others. While they are a mix of old and new, there is no such list.
    /// After an error the old files are put back.
    pub fn commit_together(files: Vec<Self>) -> Result<()> {
        let (mut old, mut new) = (Vec::new(), Vec::new());
        let replace = || {
            for file in files.iter().rev() {
                old.extend(file.target.set_aside()?);
            }
            files.into_iter().try_for_each(|file| {
                new.push(file.target.clone());
                file.commit()
            })
        };
        let Err(error) = replace() else { return Ok(()) };
        // The failure that led here is the one to report.
        new.iter().rev().for_each(|file| _ = file.remove());
        // One that cannot be moved back must not be deleted.
        old.iter_mut().for_each(|file| file.committed = true);
        match old.into_iter().rev().try_for_each(Self::commit) {
            Ok(()) => Err(error),
            Err(_) => Err(Error::new(error.code(), format!("{error}; the old files remain as `.gradtape-*.tmp`"))),
        }
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if !self.committed {
            // The failure that led here is the one to report.
            let _ = self.target.file_system.remove(&self.temporary);
        }
    }
}
