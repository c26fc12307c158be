//! Reading parts of a file whose headers are not trusted.

use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::sync::{Mutex, PoisonError};

use super::retry::retry;
use super::{Location, ReadableFile};
use crate::error::error;
use crate::io::corrupt;
use crate::{Error, Result};

/// An open file of known length, which threads can share.
pub(in crate::io) struct Source {
    file: Mutex<Box<dyn ReadableFile>>,
    len: u64,
    location: Location,
}

impl Source {
    pub fn open(location: &Location) -> Result<Self> {
        let mut file = location.open()?;
        let len = retry(|| file.seek(SeekFrom::End(0))).map_err(|error| location.blame(error))?;
        Ok(Self { file: Mutex::new(file), len, location: location.clone() })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    /// Fails unless the file has these bytes. Call it before allocating room for them.
    pub fn check_range(&self, offset: u64, len: u64) -> Result<()> {
        if offset.checked_add(len).is_some_and(|end| end <= self.len) {
            return Ok(());
        }
        Err(corrupt(format!("truncated: {len} bytes are due at offset {offset}, but the file has {}", self.len)))
    }

    /// Reads some bytes, and none only at the end of the file.
    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<usize> {
        if offset >= self.len {
            return Ok(0);
        }
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        retry(|| file.seek(SeekFrom::Start(offset)))?;
        retry(|| file.read(bytes))
    }

    pub fn reader_at(&self, offset: u64) -> impl Read {
        Reader { source: self, offset }
    }

    pub fn read_exact_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.reader_at(offset).read_exact(bytes).map_err(read_error)
    }

    pub fn read_vec(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        self.check_range(offset, len)?;
        let mut bytes = Vec::new();
        let size = usize::try_from(len).unwrap_or(usize::MAX);
        bytes.try_reserve_exact(size).map_err(|_| error!(ResourceExhausted, "no room for {len} bytes"))?;
        bytes.resize(size, 0);
        self.read_exact_at(offset, &mut bytes)?;
        Ok(bytes)
    }
}

struct Reader<'a> {
    source: &'a Source,
    offset: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read_at(self.offset, bytes)?;
        self.offset += count as u64;
        Ok(count)
    }
}

/// Tells a damaged stream from a failing file system.
pub(in crate::io) fn read_error(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => corrupt("truncated: the data ends too soon"),
        ErrorKind::InvalidData | ErrorKind::InvalidInput => corrupt(error.to_string()),
        _ => error.into(),
    }
}
