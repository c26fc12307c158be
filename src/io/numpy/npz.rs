//! A zip archive of arrays.

use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use rawzip::path::{EntryPath, ZipFilePath};
use rawzip::{
    CompressionMethod, ZipArchive, ZipArchiveEntryWayfinder, ZipArchiveWriter, ZipFileHeaderRecord, ZipLocator,
};

use super::header::{Header, UNKNOWN};
use super::npy::{read_data, write_array};
use crate::error::ensure;
use crate::io::bytes::{about_tensor, collect_named};
use crate::io::fs::{Source, read_error, write_atomic};
use crate::io::{Entry, corrupt};
use crate::{Code, Error, Result, Tensor};

/// How an archive starts: with a member, or, if it has none, with its end.
pub(in crate::io) const ZIP_MAGICS: [&[u8]; 2] = [b"PK\x03\x04", b"PK\x05\x06"];

/// No deflate stream inflates further: its best code spends 2 bits on 258 bytes.
const MAX_INFLATION: u64 = 1032;

/// Archives that hold a model in a form that we do not read: the end of a member's name, and what to do.
const LOOKALIKES: [(&str, &str); 2] = [
    ("data.pkl", "this is a PyTorch pickle; save it with `safetensors.torch.save_file`"),
    ("model.weights.h5", "this is a .keras file; save the model with `tf.train.Checkpoint` or `model.export`"),
];

type Archive = ZipArchive<Arc<Source>>;

/// Writes a `.npz` file as `numpy.savez` does, [atomically](write_atomic).
///
/// # Errors
/// [`Code::InvalidArgument`] for a repeated name, or for bf16, which NumPy lacks; and those of the file system.
pub fn write_npz(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<Tensor>)>,
) -> Result<()> {
    let tensors = collect_named(tensors)?;
    write_atomic(path, |out| write_archive(out, &tensors, CompressionMethod::STORE))
}

/// Writes a `.npz` file as `numpy.savez_compressed` does, [atomically](write_atomic).
///
/// # Errors
/// As [`write_npz`].
pub fn write_npz_compressed(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<Tensor>)>,
) -> Result<()> {
    let tensors = collect_named(tensors)?;
    write_atomic(path, |out| write_archive(out, &tensors, CompressionMethod::DEFLATE))
}

fn write_archive(out: &mut dyn Write, tensors: &[(String, Tensor)], method: CompressionMethod) -> Result<()> {
    let mut archive = ZipArchiveWriter::new(out);
    for (name, tensor) in tensors {
        write_member(&mut archive, name, tensor, method).map_err(|error| about_tensor(name, error))?;
    }
    archive.finish().map(drop).map_err(write_error)
}

fn write_member(
    archive: &mut ZipArchiveWriter<&mut dyn Write>,
    name: &str,
    tensor: &Tensor,
    method: CompressionMethod,
) -> Result<()> {
    let path = member_path(format!("{name}.npy"))?;
    let (mut member, config) = archive.new_file(path).compression_method(method).start().map_err(write_error)?;
    let fill = |out: &mut dyn Write| {
        let mut out = config.wrap(out);
        write_array(&mut out, tensor)?;
        out.finish().map(|(_, descriptor)| descriptor).map_err(write_error)
    };
    let descriptor = if method == CompressionMethod::STORE {
        fill(&mut member)?
    } else {
        let mut encoder = DeflateEncoder::new(&mut member, flate2::Compression::default());
        let descriptor = fill(&mut encoder)?;
        encoder.finish()?;
        descriptor
    };
    member.finish(descriptor).map(drop).map_err(write_error)
}

/// A name such as `kernel:0` has to stay as it is, but the zip library marks only those that it has tidied as UTF-8.
fn member_path(path: String) -> Result<EntryPath<'static>> {
    let is_kept = path.is_ascii() || ZipFilePath::from_str(&path).as_str() == path;
    ensure!(is_kept && !path.contains('\0'), "a zip archive would not keep this name; write safetensors");
    Ok(if path.is_ascii() { EntryPath::verbatim(path.into_bytes()) } else { EntryPath::conformant(path) })
}

fn write_error(error: rawzip::Error) -> Error {
    match error.into_kind() {
        rawzip::ErrorKind::IO(error) => error.into(),
        other => Error::new(Code::InvalidArgument, other.to_string()),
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

pub(in crate::io) fn list_npz(source: &Arc<Source>) -> Result<Vec<Entry>> {
    let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let mut local_buffer = buffer.clone();
    let archive = ZipLocator::new().locate_in_reader(source.clone(), &mut buffer, source.len());
    let archive = Arc::new(archive.map_err(|(_, error)| zip_error(error))?);

    let (mut entries, mut count, mut unclaimed) = (Vec::new(), 0, source.len());
    let mut records = archive.entries(&mut buffer);
    while let Some(record) = records.next_entry().map_err(zip_error)? {
        count += 1;
        let path = String::from_utf8_lossy(record.file_path().as_bytes());
        let name = path.strip_suffix(".npy");
        let about = |error| about_tensor(name.unwrap_or(&path), error);
        // Members that overlap could inflate a small file without bound.
        let claimed = unclaimed.checked_sub(record.compressed_size_hint());
        unclaimed = claimed.ok_or_else(|| about(corrupt("the members are larger than the archive")))?;
        check_name(&archive, &record, &mut local_buffer).map_err(about)?;
        if let Some((_, advice)) = LOOKALIKES.iter().find(|(end, _)| path.ends_with(end)) {
            return Err(corrupt(*advice));
        }
        // Zip tools add folders, and macOS its own files. Neither is an array.
        if let Some(name) = name.filter(|name| !(name.starts_with("__MACOSX/") && name.contains("/._"))) {
            entries.push(describe(&archive, name, &record).map_err(about)?);
        }
    }
    match archive.entries_hint() {
        due if due != count => Err(corrupt(format!("the zip archive lists {count} of its {due} members"))),
        1.. if entries.is_empty() => Err(corrupt("the zip archive holds no .npy file")),
        _ => Ok(entries),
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

fn describe(archive: &Arc<Archive>, name: &str, record: &ZipFileHeaderRecord) -> Result<Entry> {
    let (member, method, len) = (record.wayfinder(), record.compression_method(), record.uncompressed_size_hint());
    let inflation = match method {
        _ if record.flags().is_encrypted() => return Err(corrupt("it is encrypted")),
        CompressionMethod::STORE => 1,
        CompressionMethod::DEFLATE => MAX_INFLATION,
        _ => return Err(corrupt(format!("its compression, {method}, is not one that NumPy writes"))),
    };
    if len > record.compressed_size_hint().saturating_mul(inflation) {
        return Err(corrupt(format!("{} stored bytes cannot hold {len}", record.compressed_size_hint())));
    }
    let mut stream = open_member(archive, member, method)?;
    let header = Header::read(&mut stream, len)?;
    if header.dtype.as_ref().is_err_and(|name| name.starts_with(UNKNOWN)) {
        // Only the checksum tells a new dtype from a damaged one, and this member will never be read.
        io::copy(&mut stream.take(len), &mut io::sink()).map_err(read_error)?;
    }
    let owner = archive.clone();
    let load = move |shape: &[usize], dtype| {
        let mut stream = open_member(&owner, member, method)?;
        let header = Header::read(&mut stream, len)?;
        if header.shape != shape || header.dtype != Ok(dtype) {
            return Err(corrupt("the file changed while it was open"));
        }
        read_data(&mut stream, &header, dtype)
    };
    Entry::new(archive.get_ref().location(), name, header.shape, header.dtype, Box::new(load))
}

/// A member's contents. Reading their last byte verifies the checksum.
fn open_member(archive: &Archive, member: ZipArchiveEntryWayfinder, method: CompressionMethod) -> Result<impl Read> {
    let member = archive.get_entry(member).map_err(zip_error)?;
    let contents: Box<dyn Read> = match method {
        CompressionMethod::DEFLATE => Box::new(DeflateDecoder::new(member.reader())),
        _ => Box::new(member.reader()),
    };
    Ok(member.verifying_reader(contents))
}
