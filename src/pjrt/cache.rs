//! Serialised executables on disk.
//!
//! An entry is a file that holds [`MAGIC`], the CRC-32C of the rest, the key's length, the key and the executable.
//! The whole key is kept and compared, so two that hash alike can never be taken for each other.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

/// It ends with the format's version.
const MAGIC: &[u8] = b"gradtape executable 1\n";
const EXTENSION: &str = "gradtape-executable";
/// Past this, the entries that have gone unused for longest are removed.
const MOST_BYTES: u64 = 4 << 30;
/// How much is written between two looks at the folder's size.
const BYTES_BETWEEN_TRIMS: u64 = MOST_BYTES / 16;

/// It only saves time, so nothing that goes wrong with it is an error.
pub(super) struct Cache {
    folder: PathBuf,
    /// All that an executable depends on, besides its program and compile options.
    context: String,
    written_since_trim: AtomicU64,
}

pub(super) struct Entry<'a> {
    cache: &'a Cache,
    key: Vec<u8>,
    path: PathBuf,
}

impl Cache {
    pub(super) fn new(folder: PathBuf, context: String) -> Self {
        Self { folder, context, written_since_trim: AtomicU64::new(BYTES_BETWEEN_TRIMS) }
    }

    pub(super) fn entry(&self, program: &str, options: &[u8]) -> Entry<'_> {
        let key = format!("{:?}\n{options:02x?}\n{program}", self.context).into_bytes();
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        Entry { cache: self, key, path: self.folder.join(format!("{:016x}.{EXTENSION}", hasher.finish())) }
    }

    fn trim(&self, most_bytes: u64) -> io::Result<()> {
        let describe = |file: fs::DirEntry| {
            let metadata =
                file.metadata().ok().filter(|_| file.path().extension().is_some_and(|it| it == EXTENSION))?;
            Some((metadata.modified().ok()?, metadata.len(), file.path()))
        };
        let mut entries: Vec<_> = fs::read_dir(&self.folder)?.flatten().filter_map(describe).collect();
        entries.sort_unstable();
        let mut kept = 0;
        for (_, bytes, path) in entries.into_iter().rev() {
            kept += bytes;
            if kept > most_bytes {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

impl Entry<'_> {
    /// `None` if it is missing, damaged, of another version or of another key.
    pub(super) fn read(&self) -> Option<Vec<u8>> {
        let bytes = fs::read(&self.path).ok()?;
        let (checksum, body) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        let executable = body.strip_prefix(&self.key_len())?.strip_prefix(&*self.key)?;
        if crc32c::crc32c(body) != u32::from_le_bytes(*checksum) {
            return None;
        }
        // This marks it as used.
        let _ = File::open(&self.path).and_then(|file| file.set_modified(SystemTime::now()));
        Some(executable.to_vec())
    }

    pub(super) fn write(&self, executable: &[u8]) -> io::Result<()> {
        static WRITES: AtomicU64 = AtomicU64::new(0);
        let mut folder = fs::DirBuilder::new();
        // Entries are machine code that this user will run.
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
        folder.recursive(true).create(&self.cache.folder)?;

        let body = [&self.key_len(), &*self.key, executable].concat();
        let bytes = [MAGIC, &crc32c::crc32c(&body).to_le_bytes(), &body].concat();
        // Other processes see all of it or none. One that is left half written is trimmed like an entry.
        let partial =
            self.path.with_extension(format!("{}-{}.{EXTENSION}", std::process::id(), WRITES.fetch_add(1, Relaxed)));
        if let Err(error) = fs::write(&partial, &bytes).and_then(|()| fs::rename(&partial, &self.path)) {
            let _ = fs::remove_file(&partial);
            return Err(error);
        }
        if self.cache.written_since_trim.fetch_add(bytes.len() as u64, Relaxed) >= BYTES_BETWEEN_TRIMS {
            self.cache.written_since_trim.store(0, Relaxed);
            self.cache.trim(MOST_BYTES)?;
        }
        Ok(())
    }

    fn key_len(&self) -> [u8; 8] {
        (self.key.len() as u64).to_le_bytes()
    }
}
