//! Listing a checkpoint's index, and reading tensors from its shards.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::proto::{self, Header, Record};
use super::{slices, table};
use crate::io::bytes::{Endian, check_size, masked_crc, read_tensor, verify_checksum};
use crate::io::entry::about_tensor;
use crate::io::file::open_shard;
use crate::io::fs::{Location, Source};
use crate::io::{Entry, corrupt};
use crate::{Code, DType, Error, Result, Tensor};

/// The version of the format that this reader implements.
const VERSION: i32 = 1;

pub(super) struct Bundle {
    prefix: Location,
    shard_count: i32,
    pub endian: Endian,
    rows: table::Rows,
}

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

impl Bundle {
    pub fn record(&self, key: &[u8]) -> Option<Result<Record>> {
        let row = self.rows.binary_search_by(|(other, _)| other[..].cmp(key)).ok()?;
        Some(proto::decode(&self.rows[row].1))
    }

    /// Shards are opened only while they are read: there can be more of them than a process may hold open.
    pub fn open_shard(&self, shard: i32) -> Result<Source> {
        if !(0..self.shard_count).contains(&shard) {
            return Err(corrupt(format!("it is in shard {shard}, of {}", self.shard_count)));
        }
        open_shard(&self.prefix.with_suffix(&format!(".data-{shard:05}-of-{:05}", self.shard_count)))
    }

    /// Fails unless the shards have room for all of `records`, side by side.
    pub fn check_room<'a>(&self, records: impl Iterator<Item = &'a Record>) -> Result<()> {
        let mut totals = BTreeMap::new();
        for record in records {
            let total: &mut u64 = totals.entry(record.shard).or_default();
            *total = total.saturating_add(record.size);
        }
        totals.into_iter().try_for_each(|(shard, total)| {
            let shard = self.open_shard(shard)?;
            shard.check_range(0, total).map_err(|error| shard.location().blame(error))
        })
    }

    fn read_whole(&self, record: &Record, shape: &[usize], dtype: DType) -> Result<Tensor> {
        check_size(shape, dtype, record.size)?;
        self.check_room([record].into_iter())?;
        read_tensor(shape, dtype, self.endian, &mut |bytes| self.read_bytes(record, bytes))
    }

    pub fn read_bytes(&self, record: &Record, bytes: &mut [u8]) -> Result<()> {
        let shard = self.open_shard(record.shard)?;
        let mut read = || {
            shard.check_range(record.offset, record.size)?;
            shard.read_exact_at(record.offset, bytes)?;
            verify_checksum(record.masked_crc, masked_crc(bytes))
        };
        read().map_err(|error| shard.location().blame(error))
    }
}
