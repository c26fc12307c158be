//! Listing a safetensors file, or an index of several.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};
use std::sync::Arc;

use serde_json::{Map, Value};

use super::{CHECKSUM_KEY, COMPLEX_KEY, DTYPES, METADATA_KEY, checksum_seed};
use crate::io::bytes::{Endian, MAX_HEADER_BYTES, about_tensor, check_limit, check_size, read_tensor, verify_checksum};
use crate::io::file::open_shard;
use crate::io::fs::Source;
use crate::io::widen::carrier;
use crate::io::{Entry, Metadata, corrupt};
use crate::{DType, Result};

pub(in crate::io) fn list(source: &Arc<Source>) -> Result<(Vec<Entry>, Metadata)> {
    let mut header_len = [0; 8];
    source.read_exact_at(0, &mut header_len)?;
    let header_len = u64::from_le_bytes(header_len);
    let mut header = read_object(source, 8, header_len, "the header")?;
    let metadata = match header.remove(METADATA_KEY) {
        None | Some(Value::Null) => Metadata::new(),
        Some(value) => serde_json::from_value(value).map_err(|error| corrupt(format!("bad metadata: {error}")))?,
    };

    let data_start = 8 + header_len;
    let describe =
        |(name, value): (&String, _)| describe(source, data_start, name, value).map_err(|e| about_tensor(name, e));
    let mut described = header.iter().map(describe).collect::<Result<Vec<_>>>()?;
    described.sort_by_key(|(range, _)| *range);
    let mut end = 0;
    for ([from, to], entry) in &described {
        if *from != end {
            let error = corrupt(format!("its data starts at {from}, but that before it ends at {end}"));
            return Err(about_tensor(entry.name(), error));
        }
        end = *to;
    }
    match source.len() - data_start - end {
        0 => Ok((described.into_iter().map(|(_, entry)| entry).collect(), metadata)),
        extra => Err(corrupt(format!("the last {extra} bytes belong to no tensor"))),
    }
}

fn read_object(source: &Source, offset: u64, len: u64, what: &str) -> Result<Map<String, Value>> {
    check_limit(what, len, MAX_HEADER_BYTES)?;
    let text = source.read_vec(offset, len)?;
    // An editor may have put a byte-order mark on an index.
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
    serde_json::from_slice(text).map_err(|error| corrupt(format!("{what} is not a JSON object: {error}")))
}

/// A tensor's entry, and the range of its bytes within the data.
fn describe(source: &Arc<Source>, data_start: u64, name: &str, value: &Value) -> Result<([u64; 2], Entry)> {
    let bad = |key: &str| corrupt(format!("its {key:?} is missing or malformed"));
    let sizes = |key: &str| -> Option<Vec<u64>> { value[key].as_array()?.iter().map(Value::as_u64).collect() };
    let shape = sizes("shape").and_then(|sizes| sizes.into_iter().map(|size| size.try_into().ok()).collect());
    let mut shape: Vec<usize> = shape.ok_or_else(|| bad("shape"))?;
    let [from, to] = match sizes("data_offsets").as_deref() {
        Some(&[from, to]) if from <= to => [from, to],
        _ => return Err(bad("data_offsets")),
    };
    let dtype = value["dtype"].as_str().ok_or_else(|| bad("dtype"))?;
    let dtype = DTYPES.iter().find(|row| row.0 == dtype).map(|row| row.1).ok_or_else(|| dtype.to_lowercase());
    let dtype = match value.get(COMPLEX_KEY) {
        None => dtype,
        Some(Value::Bool(true)) if dtype == Ok(DType::F64) && shape.pop() == Some(2) => Ok(DType::C128),
        Some(_) => return Err(bad(COMPLEX_KEY)),
    };
    let checksum = |value: &Value| value.as_u64().and_then(|n| u32::try_from(n).ok()).ok_or_else(|| bad(CHECKSUM_KEY));
    let checksum = value.get(CHECKSUM_KEY).map(checksum).transpose()?;

    let offset = data_start.saturating_add(from);
    source.check_range(offset, to - from)?;
    if let Some(dtype) = carrier(&dtype) {
        check_size(&shape, dtype, to - from)?;
    }
    let file = source.clone();
    let load = move |shape: &[usize], dtype: DType| {
        read_tensor(shape, dtype, Endian::Little, &mut |bytes| {
            file.read_exact_at(offset, bytes)?;
            let Some(stored) = checksum else { return Ok(()) };
            verify_checksum(stored, crc32c::crc32c_append(checksum_seed(shape, dtype), bytes))
        })
    };
    Ok(([from, to], Entry::new(source.location(), name, shape, dtype, Box::new(load))?))
}

/// The files that an index names, as it spells them.
pub(super) fn shard_names(index: &Source) -> Result<BTreeSet<String>> {
    let object = read_object(index, 0, index.len(), "the index")?;
    let shards = object.get("weight_map").and_then(Value::as_object).into_iter().flat_map(Map::values);
    Ok(shards.filter_map(Value::as_str).map(str::to_owned).collect())
}

type ListShard = fn(&Arc<Source>) -> Result<(Vec<Entry>, Metadata)>;

/// Lists the shards of an index as one file. The index decides which shard a name is read from.
pub(in crate::io) fn list_shards(index: &Source, list_shard: ListShard) -> Result<(Vec<Entry>, Metadata)> {
    let object = read_object(index, 0, index.len(), "the index")?;
    let weight_map = object.get("weight_map").and_then(Value::as_object);
    let weight_map = weight_map.ok_or_else(|| corrupt("not an index of shards: it has no \"weight_map\""))?;
    // Keyed by path, so that one shard cannot be listed again and again under many spellings.
    let mut names_by_shard: BTreeMap<&Path, Vec<&str>> = BTreeMap::new();
    for (name, shard) in weight_map {
        let is_below = |path: &&Path| path.components().all(|part| matches!(part, Component::Normal(_)));
        let path = shard.as_str().map(|shard| Path::new(shard.trim_start_matches("./")));
        let path = path.filter(is_below).filter(|path| path.file_name().is_some());
        let outside =
            || about_tensor(name, corrupt(format!("its shard, {shard}, is not a file in the index's folder")));
        names_by_shard.entry(path.ok_or_else(outside)?).or_default().push(name);
    }

    let (mut entries, mut metadata) = (Vec::new(), Metadata::new());
    for (path, names) in names_by_shard {
        let shard = index.location().sibling(&path.to_string_lossy());
        let source = open_shard(&shard).map_err(|error| about_tensor(names[0], error))?;
        let (listed, shard_metadata) = list_shard(&Arc::new(source)).map_err(|error| shard.blame(error))?;
        let mut listed: BTreeMap<_, _> = listed.into_iter().map(|entry| (entry.name().to_owned(), entry)).collect();
        for name in names {
            let absent = || about_tensor(name, corrupt(format!("it is not in its shard, {shard}")));
            entries.push(listed.remove(name).ok_or_else(absent)?);
        }
        if let Some(name) = listed.keys().find(|name| !weight_map.contains_key(*name)) {
            return Err(about_tensor(name, corrupt(format!("it is in the shard {shard}, but not in the index"))));
        }
        metadata.extend(shard_metadata);
    }
    Ok((entries, metadata))
}
