//! File systems, chosen by the scheme of a path.
//!
//! Every function of [`io`](super) that takes a path takes a URI too. A plain path and `file://` are the local disk,
//! `mem://` is the memory of this process, and [`register`] adds more.
//!
//! ```
//! use gradtape::io::fs;
//!
//! fs::write_atomic("mem://notes/today.txt", |file| Ok(file.write_all(b"loss is down")?))?;
//! assert_eq!(fs::read("mem://notes/today.txt")?, b"loss is down");
//! assert_eq!(fs::list("mem://notes")?, ["today.txt"]);
//! # Ok::<(), gradtape::Error>(())
//! ```

mod local;
mod location;
mod memory;
mod optional;
mod retry;
mod source;

use std::collections::HashMap;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

pub use local::LocalFileSystem;
pub(super) use location::{Location, Staged};
pub use memory::MemoryFileSystem;
pub(super) use optional::sync;
pub(super) use source::{Source, read_error};

use crate::Result;
use crate::error::error;

/// A place where files are kept. Its methods get what follows `scheme://` in a URI.
pub trait FileSystem: Send + Sync {
    /// Opens a file for reading. Fails with [`io::ErrorKind::NotFound`] if there is none.
    fn open(&self, path: &Path) -> io::Result<Box<dyn ReadableFile>>;

    /// Creates an empty file, in place of any that is there, and the folders above it.
    fn create(&self, path: &Path) -> io::Result<Box<dyn WritableFile>>;

    /// Moves a file within its folder, in one durable step that replaces any file at `to`.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Deletes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;

    /// The names of the files and folders directly in `folder`, in any order. Fails if it is not a folder.
    fn list(&self, folder: &Path) -> io::Result<Vec<String>>;
}

/// An open file that can be read anywhere. Reads may be short, or be interrupted.
pub trait ReadableFile: Read + Seek + Send {}

impl<T: Read + Seek + Send> ReadableFile for T {}

/// An open file that is written from start to end. Writes may be short, or be interrupted.
pub trait WritableFile: Write + Send {
    /// Returns once all that was written would survive a crash. [`io::ErrorKind::Unsupported`] does not fail a save.
    fn sync(&mut self) -> io::Result<()>;
}

type Registry = HashMap<String, Arc<dyn FileSystem>>;

static REGISTRY: LazyLock<RwLock<Registry>> = LazyLock::new(|| {
    let mut registry = Registry::new();
    registry.insert("file".into(), Arc::new(LocalFileSystem));
    registry.insert("mem".into(), Arc::new(MemoryFileSystem::new()));
    RwLock::new(registry)
});

/// Serves every path that starts with `scheme://` from `file_system`, for the rest of the process.
///
/// # Errors
/// [`Code::AlreadyExists`](crate::Code::AlreadyExists) if the scheme is taken, and [`Code::InvalidArgument`](crate::Code::InvalidArgument) if it is not a URI scheme.
pub fn register(scheme: &str, file_system: impl FileSystem + 'static) -> Result<()> {
    if !is_scheme(scheme) {
        let rule = "a letter, then letters, digits, `+`, `-` or `.`";
        return Err(error!(InvalidArgument, "{scheme:?} is not a URI scheme: {rule}"));
    }
    let mut registry = REGISTRY.write().unwrap_or_else(PoisonError::into_inner);
    let key = scheme.to_ascii_lowercase();
    if registry.contains_key(&key) {
        return Err(error!(AlreadyExists, "{scheme}:// already has a file system"));
    }
    registry.insert(key, Arc::new(file_system));
    Ok(())
}

fn is_scheme(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
}

fn registered(scheme: &str) -> Result<Arc<dyn FileSystem>> {
    let registry = REGISTRY.read().unwrap_or_else(PoisonError::into_inner);
    registry
        .get(&scheme.to_ascii_lowercase())
        .cloned()
        .ok_or_else(|| error!(Unimplemented, "{scheme}:// has no file system; add one with `io::fs::register`"))
}

/// Opens a file for reading.
///
/// # Errors
/// [`Code::NotFound`](crate::Code::NotFound) if there is no such file, and whatever else its file system reports.
pub fn open(path: impl AsRef<Path>) -> Result<Box<dyn ReadableFile>> {
    Location::new(path.as_ref())?.open()
}

/// Reads a whole file.
///
/// # Errors
/// As [`open`].
pub fn read(path: impl AsRef<Path>) -> Result<Vec<u8>> {
    let source = Source::open(&Location::new(path.as_ref())?)?;
    source.read_vec(0, source.len()).map_err(|error| source.location().blame(error))
}

/// Writes a file so that a reader, even after a crash, finds the whole of the old one or the whole of the new one.
///
/// `write` fills a buffered temporary file in the same folder, which is synced and then renamed. A process that is
/// killed meanwhile leaves it behind, as `.gradtape-*.tmp`.
///
/// # Errors
/// Those of `write` and of the file system, such as a full disk. The old file is then untouched.
pub fn write_atomic(path: impl AsRef<Path>, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    Location::new(path.as_ref())?.stage(Box::new(write))?.commit()
}

/// The sorted names of the files and folders directly in `folder`.
///
/// # Errors
/// [`Code::NotFound`](crate::Code::NotFound) if there is no such folder, and whatever else its file system reports.
pub fn list(folder: impl AsRef<Path>) -> Result<Vec<String>> {
    Location::new(folder.as_ref())?.list()
}

/// Deletes a file.
///
/// # Errors
/// As [`open`].
pub fn remove(path: impl AsRef<Path>) -> Result<()> {
    Location::new(path.as_ref())?.remove()
}
