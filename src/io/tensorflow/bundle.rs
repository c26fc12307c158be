//! Reading tensors from a checkpoint's shards.

use std::collections::BTreeMap;

use super::proto::{self, Record};
use super::table;
use crate::io::bytes::{Endian, check_size, masked_crc, read_tensor, verify_checksum};
use crate::io::corrupt;
use crate::io::file::open_shard;
use crate::io::fs::{Location, Source};
use crate::{DType, Result, Tensor};

pub(super) struct Bundle {
    pub prefix: Location,
    pub shard_count: i32,
    pub endian: Endian,
    pub rows: table::Rows,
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

    pub fn read_whole(&self, record: &Record, shape: &[usize], dtype: DType) -> Result<Tensor> {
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
