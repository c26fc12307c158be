//! The protocol buffers in a checkpoint's index: those fields that we read, under TensorFlow's numbers.

use prost::Message;

use crate::io::corrupt;
use crate::io::entry::StoredType;
use crate::{DType, Result};

/// The value of the empty key.
#[derive(Message)]
pub(super) struct Header {
    #[prost(int32, tag = "1")]
    pub num_shards: i32,
    #[prost(bool, tag = "2")]
    pub big_endian: bool,
    #[prost(message, optional, tag = "3")]
    pub version: Option<Version>,
}

#[derive(Message)]
pub(super) struct Version {
    #[prost(int32, tag = "2")]
    pub min_consumer: i32,
}

/// A tensor, or a slice of one. A tensor that has `slices` has no bytes of its own.
#[derive(Message)]
pub(super) struct Record {
    #[prost(int32, tag = "1")]
    pub data_type: i32,
    #[prost(message, required, tag = "2")]
    pub shape: Shape,
    #[prost(int32, tag = "3")]
    pub shard: i32,
    #[prost(uint64, tag = "4")]
    pub offset: u64,
    #[prost(uint64, tag = "5")]
    pub size: u64,
    #[prost(fixed32, tag = "6")]
    pub masked_crc: u32,
    #[prost(message, repeated, tag = "7")]
    pub slices: Vec<Slice>,
}

#[derive(Message)]
pub(super) struct Shape {
    #[prost(message, repeated, tag = "2")]
    pub dims: Vec<Dim>,
}

#[derive(Message)]
pub(super) struct Dim {
    #[prost(int64, tag = "1")]
    pub size: i64,
}

#[derive(Message)]
pub(super) struct Slice {
    #[prost(message, repeated, tag = "1")]
    pub extents: Vec<Extent>,
}

#[derive(Message, PartialEq, Eq, Hash)]
pub(super) struct Extent {
    #[prost(int64, tag = "1")]
    pub start: i64,
    /// Absent for the whole axis.
    #[prost(int64, optional, tag = "2")]
    pub length: Option<i64>,
}

pub(super) fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M> {
    M::decode(bytes).map_err(|error| corrupt(error.to_string()))
}

impl Record {
    pub fn sizes(&self) -> Result<Vec<usize>> {
        let size = |dim: &Dim| dim.size.try_into().map_err(|_| corrupt(format!("an axis has the size {}", dim.size)));
        self.shape.dims.iter().map(size).collect()
    }

    pub fn dtype(&self) -> StoredType {
        let lacking = match self.data_type {
            1 => return Ok(DType::F32),
            2 => return Ok(DType::F64),
            3 => return Ok(DType::I32),
            4 => return Ok(DType::U8),
            8 => return Ok(DType::C64),
            9 => return Ok(DType::I64),
            10 => return Ok(DType::Bool),
            14 => return Ok(DType::BF16),
            18 => return Ok(DType::C128),
            19 => return Ok(DType::F16),
            5 => "int16",
            6 => "int8",
            7 => "string",
            11..=13 | 15 | 16 => "quantized",
            17 => "uint16",
            21 => "variant",
            22 => "uint32",
            23 => "uint64",
            24..=28 => "float8",
            other => return Err(format!("DataType({other})")),
        };
        Err(lacking.into())
    }
}
