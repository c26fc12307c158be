//! Writing safetensors, as one file or as shards.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;

use crc32c::Crc32cWriter;
use serde_json::{Map, Value, json};

use super::names::{index_of, is_shard_name, shard_name};
use super::read::shard_names;
use super::{CHECKSUM_KEY, COMPLEX_KEY, METADATA_KEY, checksum_seed, dtype_name};
use crate::error::error;
use crate::io::Metadata;
use crate::io::bytes::{MAX_HEADER_BYTES, byte_count, collect_named, write_tensor};
use crate::io::fs::{Location, Source, Staged};
use crate::{Code, DType, Error, Result, Tensor};

/// Writes named tensors and text to a safetensors file, [atomically](crate::io::fs::write_atomic).
///
/// The same tensors and metadata give the same bytes. Each tensor gets a checksum, which other readers ignore.
/// Shards that were written for the same path are replaced too. The format has no c128, so other readers see such a
/// tensor as f64 with a last axis of its two parts.
///
/// ```
/// use gradtape::Tensor;
/// use gradtape::io::{Metadata, TensorFile, write_safetensors};
///
/// let metadata = Metadata::from([("epoch".into(), "3".into())]);
/// write_safetensors("mem://model.safetensors", [("bias", Tensor::new([0.5f32, 1.5]))], &metadata)?;
/// assert_eq!(TensorFile::open("mem://model.safetensors")?.metadata()["epoch"], "3");
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// [`Code::InvalidArgument`] if a name is repeated or is `__metadata__`, and those of the file system.
pub fn write_safetensors(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<Tensor>)>,
    metadata: &Metadata,
) -> Result<()> {
    write_whole(&Location::new(path.as_ref())?, &collect_named(tensors)?, metadata)
}

fn write_whole(path: &Location, tensors: &[(String, Tensor)], metadata: &Metadata) -> Result<()> {
    let stale = stored_shards(path);
    path.stage(Box::new(|out| write_file(out, tensors, metadata)))?.commit()?;
    let index = index_of(path);
    if !stale.is_empty() && index.file_name() != path.file_name() {
        remove_stale(&index)?;
    }
    remove_shards(path, &stale);
    Ok(())
}

/// The shards of an earlier save to `path`. A file of any other name is not ours to delete.
fn stored_shards(path: &Location) -> BTreeSet<String> {
    let mut names = Source::open(&index_of(path)).and_then(|index| shard_names(&index)).unwrap_or_default();
    names.retain(|name| is_shard_name(path, name));
    names
}

/// Nothing lists them any more, so one that stays only takes room.
fn remove_shards(path: &Location, names: &BTreeSet<String>) {
    names.iter().for_each(|name| _ = path.sibling(name).remove());
}

fn remove_stale(file: &Location) -> Result<()> {
    file.remove().map_err(|error| error.context("the new tensors are saved, but readers may still find old ones"))
}

/// Writes safetensors shards and their index, in Hugging Face's layout.
///
/// For the path `model.safetensors` these are `model-00001-of-00002.safetensors` and so on, and
/// `model.safetensors.index.json`. A shard has at most `max_shard_bytes` of data, unless one tensor is larger. All
/// the files are written and synced before any replaces an old one. A whole file at `path` is replaced too.
///
/// # Errors
/// As [`write_safetensors`].
pub fn write_sharded_safetensors(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<Tensor>)>,
    metadata: &Metadata,
    max_shard_bytes: u64,
) -> Result<()> {
    write_shards(&Location::new(path.as_ref())?, &collect_named(tensors)?, metadata, max_shard_bytes)
}

fn write_shards(path: &Location, tensors: &[(String, Tensor)], metadata: &Metadata, max_bytes: u64) -> Result<()> {
    let mut shards = Vec::new();
    let (mut first, mut filled) = (0, 0);
    for (index, (_, tensor)) in tensors.iter().enumerate() {
        if index > first && filled + byte_count(tensor) > max_bytes {
            shards.push(&tensors[first..index]);
            (first, filled) = (index, 0);
        }
        filled += byte_count(tensor);
    }
    shards.push(&tensors[first..]);

    let (mut staged, mut weight_map, mut stale) = (Vec::new(), Map::new(), stored_shards(path));
    for (index, shard) in shards.iter().enumerate() {
        let file_name = shard_name(path, index + 1, shards.len());
        stale.remove(&file_name);
        staged.push(path.sibling(&file_name).stage(Box::new(|out| write_file(out, shard, metadata)))?);
        weight_map.extend(shard.iter().map(|(name, _)| (name.clone(), json!(file_name))));
    }
    let total_size: u64 = tensors.iter().map(|(_, tensor)| byte_count(tensor)).sum();
    let text = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
    let index = index_of(path);
    staged.push(index.stage(Box::new(|out| Ok(writeln!(out, "{text:#}")?)))?);
    Staged::commit_together(staged)?;

    remove_shards(path, &stale);
    // Readers prefer a whole file to an index.
    if path.file_name() != index.file_name() && path.open().is_ok() { remove_stale(path) } else { Ok(()) }
}

fn write_file(out: &mut dyn Write, tensors: &[(String, Tensor)], metadata: &Metadata) -> Result<()> {
    // Widest first, so that every tensor is aligned for readers that map the file.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(name, tensor)| (Reverse(tensor.dtype().size()), name));

    let mut header = Map::new();
    if !metadata.is_empty() {
        header.insert(METADATA_KEY.into(), json!(metadata));
    }
    let mut offset = 0;
    for (name, tensor) in &tensors {
        if name == METADATA_KEY {
            return Err(error!(InvalidArgument, "safetensors reserves the name {name:?}"));
        }
        let mut checksum = Crc32cWriter::new_with_seed(io::sink(), checksum_seed(tensor.shape(), tensor.dtype()));
        write_tensor(&mut checksum, tensor)?;
        let end = offset + byte_count(tensor);
        let mut description = json!({
            "dtype": dtype_name(tensor.dtype()),
            "shape": tensor.shape(),
            "data_offsets": [offset, end],
            CHECKSUM_KEY: checksum.crc32c(),
        });
        if tensor.dtype() == DType::C128 {
            (description["shape"], description[COMPLEX_KEY]) = (json!([tensor.shape(), &[2]].concat()), json!(true));
        }
        header.insert(name.clone(), description);
        offset = end;
    }
    let mut header = Value::Object(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() as u64 > MAX_HEADER_BYTES {
        let message = format!("the header would have {} bytes, and the limit is {MAX_HEADER_BYTES}", header.len());
        return Err(Error::new(Code::InvalidArgument, message));
    }

    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    tensors.iter().try_for_each(|(_, tensor)| write_tensor(out, tensor))
}
