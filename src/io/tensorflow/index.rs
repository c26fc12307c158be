//! Listing the tensors of a checkpoint's index.

use std::sync::Arc;

use super::bundle::Bundle;
use super::proto::{self, Header, Record};
use super::{slices, table};
use crate::io::bytes::{Endian, about_tensor};
use crate::io::fs::Source;
use crate::io::{Entry, corrupt};
use crate::{Code, Error, Result};

/// The version of the format that this reader implements.
const VERSION: i32 = 1;

pub(in crate::io) fn list(index: &Source) -> Result<Vec<Entry>> {
    let rows = table::read(index)?;
    let header = rows.first().filter(|(key, _)| key.is_empty()).ok_or_else(|| corrupt("the index has no header"))?;
    let header: Header = proto::decode(&header.1).map_err(|error| error.context("not a version 2 checkpoint"))?;
    if let Some(version) = header.version.filter(|version| version.min_consumer > VERSION) {
        let message = format!("it needs version {} of the format, and this is {VERSION}", version.min_consumer);
        return Err(Error::new(Code::Unimplemented, message));
    }
    let endian = if header.big_endian { Endian::Big } else { Endian::Little };
    let prefix = index.location().without_extension();
    let bundle = Arc::new(Bundle { prefix, shard_count: header.num_shards, endian, rows });

    // Keys that start with a zero belong to slices.
    let tensors = bundle.rows.iter().filter(|(key, _)| key.first().is_some_and(|&byte| byte != 0));
    let entry = |(key, value): &(Vec<u8>, Vec<u8>)| {
        let name = String::from_utf8_lossy(key);
        let describe = || {
            let (record, bundle, key): (Record, _, _) = (proto::decode(value)?, bundle.clone(), key.clone());
            let (shape, dtype) = (record.sizes()?, record.dtype());
            let load = move |shape: &[usize], dtype| match record.slices[..] {
                [] => bundle.read_whole(&record, shape, dtype),
                _ => slices::assemble(&bundle, &key, &record.slices, shape, dtype),
            };
            let mut entry = Entry::new(index.location(), &name, shape, dtype, Box::new(load))?;
            entry.is_note = entry.dtype_name() == "string";
            Ok(entry)
        };
        describe().map_err(|error| about_tensor(&name, error))
    };
    tensors.map(entry).collect()
}
