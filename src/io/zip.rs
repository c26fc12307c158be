//! Reading zip archives, which NumPy and PyTorch both write.

use std::io::{self, Read};
use std::sync::Arc;

use flate2::read::DeflateDecoder;
use rawzip::{CompressionMethod, ZipArchive, ZipArchiveEntryWayfinder, ZipFileHeaderRecord, ZipLocator};

use super::corrupt;
use super::fs::{Source, read_error};
use crate::{Error, Result};

/// How an archive starts: with a member, or, if it has none, with its end.
pub(super) const MAGICS: [&[u8]; 2] = [b"PK\x03\x04", b"PK\x05\x06"];

/// No deflate stream inflates further: its best code spends 2 bits on 258 bytes.
const MAX_INFLATION: u64 = 1032;

type Archive = ZipArchive<Arc<Source>>;

/// One file in an archive.
#[derive(Clone)]
pub(super) struct Member {
    pub path: String,
    /// The size of its contents.
    pub len: u64,
    /// Whether to verify its contents when they are read.
    pub checked: bool,
    pub checksum: u32,
    stored_len: u64,
    is_encrypted: bool,
    method: CompressionMethod,
    place: ZipArchiveEntryWayfinder,
    archive: Arc<Archive>,
}

pub(super) fn list(source: &Arc<Source>) -> Result<Vec<Member>> {
    let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let mut local_buffer = buffer.clone();
    let archive = ZipLocator::new().locate_in_reader(source.clone(), &mut buffer, source.len());
    let archive = Arc::new(archive.map_err(|(_, error)| zip_error(error))?);

    let (mut members, mut unclaimed) = (Vec::new(), source.len());
    let mut records = archive.entries(&mut buffer);
    while let Some(record) = records.next_entry().map_err(zip_error)? {
        let path = String::from_utf8_lossy(record.file_path().as_bytes()).into_owned();
        let about = |error: Error| error.context(format_args!("member {path:?}"));
        // Members that overlap could inflate a small file without bound.
        let claimed = unclaimed.checked_sub(record.compressed_size_hint());
        unclaimed = claimed.ok_or_else(|| about(corrupt("the members are larger than the archive")))?;
        check_name(&archive, &record, &mut local_buffer).map_err(about)?;
        members.push(Member {
            path,
            len: record.uncompressed_size_hint(),
            // A fuzzer would otherwise never get past a checksum to the parser behind it.
            checked: !cfg!(fuzzing),
            checksum: record.crc32(),
            stored_len: record.compressed_size_hint(),
            is_encrypted: record.flags().is_encrypted(),
            method: record.compression_method(),
            place: record.wayfinder(),
            archive: archive.clone(),
        });
    }
    match archive.entries_hint() {
        due if due == members.len() as u64 => Ok(members),
        due => Err(corrupt(format!("the zip archive lists {} of its {due} members", members.len()))),
    }
}

/// No checksum covers a member's name, but it is stored twice.
fn check_name(archive: &Archive, record: &ZipFileHeaderRecord, buffer: &mut [u8]) -> Result<()> {
    let local =
        archive.get_entry(record.wayfinder()).and_then(|member| member.local_header(buffer)).map_err(zip_error)?;
    match local.file_path().as_bytes() {
        name if name == record.file_path().as_bytes() => Ok(()),
        name => Err(corrupt(format!("its own header names it \"{}\"", name.escape_ascii()))),
    }
}

impl Member {
    /// Fails unless it can be read, and can have the size that it claims. Call it before allocating room for it.
    pub fn check(&self) -> Result<()> {
        let inflation = match self.method {
            _ if self.is_encrypted => return Err(corrupt("it is encrypted")),
            CompressionMethod::STORE => 1,
            CompressionMethod::DEFLATE => MAX_INFLATION,
            method => return Err(corrupt(format!("its compression, {method}, is neither none nor deflate"))),
        };
        if self.len > self.stored_len.saturating_mul(inflation) {
            return Err(corrupt(format!("{} stored bytes cannot hold {}", self.stored_len, self.len)));
        }
        Ok(())
    }

    /// Its contents. Reading their last byte verifies the checksum.
    pub fn open(&self) -> Result<Box<dyn Read + '_>> {
        self.check()?;
        let member = self.archive.get_entry(self.place).map_err(zip_error)?;
        let contents: Box<dyn Read> = match self.method {
            CompressionMethod::DEFLATE => Box::new(DeflateDecoder::new(member.reader())),
            _ => Box::new(member.reader()),
        };
        Ok(if self.checked { Box::new(member.verifying_reader(contents)) } else { contents })
    }

    /// Where its contents start in the archive, unless they are compressed.
    pub fn plain_offset(&self) -> Result<Option<u64>> {
        let (start, _) = self.archive.get_entry(self.place).map_err(zip_error)?.compressed_data_range();
        Ok((self.method == CompressionMethod::STORE).then_some(start))
    }
}

/// Passes over `len` bytes, which must be there.
pub(super) fn skip(stream: &mut dyn Read, len: u64) -> Result<()> {
    match io::copy(&mut stream.take(len), &mut io::sink()).map_err(read_error)? {
        skipped if skipped == len => Ok(()),
        _ => Err(read_error(io::ErrorKind::UnexpectedEof.into())),
    }
}

fn zip_error(error: rawzip::Error) -> Error {
    match error.into_kind() {
        rawzip::ErrorKind::IO(error) => read_error(error),
        other => corrupt(format!("the zip archive is truncated or damaged: {other}")),
    }
}

impl rawzip::ReaderAt for Source {
    fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read_at(offset, bytes)
    }
}
