//! safetensors: the length of a JSON header, the header, then each tensor's bytes with no gaps.

mod names;
mod read;
mod write;

pub(super) use names::{INDEX_SUFFIX, index_of};
pub(super) use read::{list, list_shards};
pub use write::{write_safetensors, write_sharded_safetensors};

use crate::DType;

const METADATA_KEY: &str = "__metadata__";

/// The format has no checksums, so we add a field to each tensor's description, which other readers ignore. In the
/// metadata it would go stale: tools copy that over when they change the tensors.
const CHECKSUM_KEY: &str = "gradtape_crc32c";

/// Nor has it c128, which we store as F64 with a last axis of two parts, and mark with this field.
const COMPLEX_KEY: &str = "gradtape_complex";

const DTYPES: [(&str, DType); 10] = [
    ("F32", DType::F32),
    ("F64", DType::F64),
    ("F16", DType::F16),
    ("BF16", DType::BF16),
    ("I32", DType::I32),
    ("I64", DType::I64),
    ("U8", DType::U8),
    ("BOOL", DType::Bool),
    ("C64", DType::C64),
    ("F64", DType::C128),
];

fn dtype_name(dtype: DType) -> &'static str {
    DTYPES.iter().find(|row| row.1 == dtype).expect("the table has every dtype").0
}

/// Where a tensor's checksum starts from: it covers the dtype's name, then each size as a little-endian u64.
fn checksum_seed(shape: &[usize], dtype: DType) -> u32 {
    let append = |crc, &size: &usize| crc32c::crc32c_append(crc, &(size as u64).to_le_bytes());
    shape.iter().fold(crc32c::crc32c(dtype_name(dtype).as_bytes()), append)
}
