//! The files of `torch.save`: a pickle that describes tensors, and the storages that they are views of.
//!
//! Since PyTorch 1.6 these are members of a zip archive. Before, the storages followed the pickle in one stream.

mod calls;
mod flatten;
mod pickle;
mod storage;
mod value;

use std::collections::HashMap;
use std::io::BufReader;
use std::sync::Arc;

use self::pickle::Pickle;
use self::storage::{Storage, Storages};
use self::value::Value;
use super::bytes::{Endian, MAX_HEADER_BYTES, check_limit};
use super::fs::{Source, read_error};
use super::zip::Member;
use super::{Entry, Metadata, corrupt};
use crate::Result;

const PICKLE: &str = "data.pkl";

/// The number that the older files start with, as a pickle stores it.
const STREAM_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

pub(super) fn is_stream(head: &[u8]) -> bool {
    head.starts_with(b"\x80") && head.windows(STREAM_MAGIC.len()).any(|window| window == STREAM_MAGIC)
}

/// The folder within the archive, with its slash, if `torch.save` wrote it.
pub(super) fn folder_in(members: &[Member]) -> Option<&str> {
    let mut folders = members.iter().filter_map(|member| member.path.strip_suffix(PICKLE));
    folders.find(|folder| folder.is_empty() || folder.ends_with('/'))
}

pub(super) fn list_archive(source: &Arc<Source>, members: &[Member], folder: &str) -> Result<(Vec<Entry>, Metadata)> {
    // `torch.serialization.set_crc32_options(False)` leaves every checksum at zero.
    let checked = members.iter().any(|member| member.checksum != 0);
    let mut by_name = HashMap::new();
    for member in members {
        let Some(name) = member.path.strip_prefix(folder) else { continue };
        let mut member = member.clone();
        member.checked &= checked;
        by_name.insert(name, member);
    }
    let endian = match by_name.get("byteorder").map(read_whole).transpose()?.as_deref() {
        None | Some(b"little") => Endian::Little,
        Some(b"big") => Endian::Big,
        Some(_) => return Err(corrupt("its byte order is neither little nor big")),
    };
    let pickle = Pickle::read(&mut &read_whole(&by_name[PICKLE])?[..])?;
    let mut storages = Storages::new();
    for (name, member) in by_name {
        if let Some(key) = name.strip_prefix("data/") {
            storages.insert(key.to_owned(), Arc::new(Storage::in_archive(source, member, endian)?));
        }
    }
    flatten::list(&pickle, &storages, source.location())
}

fn read_whole(member: &Member) -> Result<Vec<u8>> {
    let read = || {
        check_limit("it", member.len, MAX_HEADER_BYTES)?;
        let mut stream = member.open()?;
        let mut bytes = vec![0; member.len as usize];
        stream.read_exact(&mut bytes).map_err(read_error).map(|()| bytes)
    };
    read().map_err(|error| error.context(format_args!("member {:?}", member.path)))
}

/// Five pickles: the magic number, a version, notes on the machine, the object, and the order of the storages. Each
/// storage is then its count of elements and those, little-endian on any machine.
pub(super) fn list_stream(source: &Arc<Source>) -> Result<(Vec<Entry>, Metadata)> {
    let (mut stream, mut offset) = (BufReader::new(source.reader_at(0)), 0);
    let mut next = || Pickle::read(&mut stream).inspect(|pickle| offset += pickle.len);
    (0..3).try_for_each(|_| next().map(drop))?;
    let (object, order) = (next()?, next()?);

    let sizes: HashMap<_, _> = object.heap.storages().map(|stored| (&stored.key[..], stored.element.size)).collect();
    let mut storages = Storages::new();
    for &key in order.heap.items(order.root)? {
        let Value::Text(key) = &order.heap[key] else { return Err(corrupt("its list of storages is malformed")) };
        let size = sizes.get(&key[..]).ok_or_else(|| corrupt(format!("the storage {key:?} belongs to no tensor")))?;
        let mut count = [0; 8];
        source.read_exact_at(offset, &mut count)?;
        let len = u64::from_le_bytes(count).saturating_mul(*size as u64);
        source.check_range(offset + 8, len)?;
        storages.insert(key.to_string(), Arc::new(Storage::in_stream(source, offset + 8, len)));
        offset += 8 + len;
    }
    flatten::list(&object, &storages, source.location())
}
