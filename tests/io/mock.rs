//! A file system that misbehaves as real ones may.

use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use gradtape::io::fs::{self, FileSystem, MemoryFileSystem, ReadableFile, WritableFile};

/// Moves at most 7 bytes a call, interrupts every other call, and can run out of room.
#[derive(Clone, Default)]
pub struct Awkward {
    files: MemoryFileSystem,
    /// The bytes that may still be written, if that is limited.
    room: Arc<Mutex<Option<usize>>>,
    /// Which rename fails, counted from the next as 0.
    pub failing_rename: Arc<Mutex<Option<usize>>>,
    pub calls: Arc<Mutex<Vec<&'static str>>>,
}

impl Awkward {
    pub fn register(scheme: &str) -> Self {
        let file_system = Self::default();
        fs::register(scheme, file_system.clone()).unwrap();
        file_system
    }

    pub fn set_room(&self, room: Option<usize>) {
        *self.room.lock().unwrap() = room;
    }

    fn note(&self, call: &'static str) {
        self.calls.lock().unwrap().push(call);
    }

    fn wrap<F>(&self, file: F) -> Box<File<F>> {
        Box::new(File { file, interrupted: false, owner: self.clone() })
    }
}

impl FileSystem for Awkward {
    fn open(&self, path: &Path) -> io::Result<Box<dyn ReadableFile>> {
        Ok(self.wrap(self.files.open(path)?))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn WritableFile>> {
        self.note("create");
        Ok(self.wrap(self.files.create(path)?))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.note("rename");
        let mut failing = self.failing_rename.lock().unwrap();
        if failing.take().inspect(|count| *failing = count.checked_sub(1)) == Some(0) {
            return Err(ErrorKind::PermissionDenied.into());
        }
        self.files.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.files.remove(path)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        self.files.list(folder)
    }
}

struct File<F> {
    file: F,
    interrupted: bool,
    owner: Awkward,
}

impl<F> File<F> {
    fn allow(&mut self, len: usize) -> io::Result<usize> {
        self.interrupted = !self.interrupted;
        if self.interrupted { Err(ErrorKind::Interrupted.into()) } else { Ok(len.min(7)) }
    }
}

impl<F: Read> Read for File<F> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.allow(bytes.len())?;
        self.file.read(&mut bytes[..len])
    }
}

impl<F: Seek> Seek for File<F> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

impl<F: Write> Write for File<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.allow(bytes.len())?;
        if let Some(room) = &mut *self.owner.room.lock().unwrap() {
            *room = room.checked_sub(len).ok_or(ErrorKind::StorageFull)?;
        }
        self.file.write(&bytes[..len])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl WritableFile for File<Box<dyn WritableFile>> {
    fn sync(&mut self) -> io::Result<()> {
        self.owner.note("sync");
        self.file.sync()
    }
}
