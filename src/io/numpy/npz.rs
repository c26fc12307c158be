//! A zip archive of arrays.

use std::io::Write;
use std::path::Path;

use flate2::write::DeflateEncoder;
use rawzip::path::{EntryPath, ZipFilePath};
use rawzip::{CompressionMethod, ZipArchiveWriter};

use super::header::{Header, UNKNOWN};
use super::npy::{read_data, write_array};
use crate::error::ensure;
use crate::io::bytes::{about_tensor, collect_named};
use crate::io::fs::{Location, write_atomic};
use crate::io::widen::carrier;
use crate::io::zip::{Member, skip};
use crate::io::{Entry, corrupt};
use crate::{Code, Error, Result, Tensor};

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

pub(in crate::io) fn list_npz(file: &Location, members: &[Member]) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for member in members {
        if member.path.ends_with("model.weights.h5") {
            return Err(corrupt("this is a .keras file; save the model with `tf.train.Checkpoint` or `model.export`"));
        }
        // Zip tools add folders, and macOS its own files. Neither is an array.
        let name = member.path.strip_suffix(".npy");
        if let Some(name) = name.filter(|name| !(name.starts_with("__MACOSX/") && name.contains("/._"))) {
            entries.push(describe(file, name, member).map_err(|error| about_tensor(name, error))?);
        }
    }
    if entries.is_empty() && !members.is_empty() {
        Err(corrupt("the zip archive holds no .npy file"))
    } else {
        Ok(entries)
    }
}

fn describe(file: &Location, name: &str, member: &Member) -> Result<Entry> {
    let mut stream = member.open()?;
    let header = Header::read(&mut stream, member.len)?;
    if header.dtype.as_ref().is_err_and(|name| name.starts_with(UNKNOWN)) {
        // Only the checksum tells a new dtype from a damaged one, and this member will never be read.
        skip(&mut stream, member.len - header.len)?;
    }
    let member = member.clone();
    let load = move |shape: &[usize], dtype| {
        let mut stream = member.open()?;
        let header = Header::read(&mut stream, member.len)?;
        if header.shape != shape || carrier(&header.dtype) != Some(dtype) {
            return Err(corrupt("the file changed while it was open"));
        }
        read_data(&mut stream, &header, dtype)
    };
    Entry::new(file, name, header.shape, header.dtype, Box::new(load))
}
