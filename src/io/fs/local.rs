//! The local disk.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use super::optional::if_allowed;
use super::{FileSystem, ReadableFile, WritableFile};

/// The local disk, which serves plain paths and `file://`.
#[derive(Debug, Default, Clone, Copy)]
pub struct LocalFileSystem;

impl FileSystem for LocalFileSystem {
    fn open(&self, path: &Path) -> io::Result<Box<dyn ReadableFile>> {
        // Unix would open a folder, and report a meaningless length for it.
        if path.is_dir() {
            return Err(ErrorKind::IsADirectory.into());
        }
        Ok(Box::new(File::open(path)?))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn WritableFile>> {
        fs::create_dir_all(folder_of(path))?;
        Ok(Box::new(File::create(path)?))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        match fs::metadata(to) {
            // Saving over a private file must not make it readable by others.
            Ok(old) if old.is_file() => if_allowed(fs::set_permissions(from, old.permissions()))?,
            Ok(_) => return Err(io::Error::new(ErrorKind::InvalidInput, "it is a folder, a pipe or a device")),
            Err(_) => {}
        }
        fs::rename(from, to)?;
        // The new name is durable only once its folder is. Windows and some network mounts cannot sync one.
        if_allowed(File::open(folder_of(to)).and_then(|folder| folder.sync_all()))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }
}

impl WritableFile for File {
    fn sync(&mut self) -> io::Result<()> {
        self.sync_all()
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
