//! What the formats share: limits, sizes, byte order and checksums.

use std::io::Write;

use super::corrupt;
use crate::error::ensure;
use crate::{DType, Error, Result, Tensor};

/// The most that is read to list a file. It is the limit of safetensors' own reader.
pub(super) const MAX_HEADER_BYTES: u64 = 100_000_000;

/// NumPy's limit.
const MAX_RANK: usize = 64;

/// Fails if `what`, which has to be held in memory to be parsed, is over `limit`.
pub(super) fn check_limit(what: &str, len: u64, limit: u64) -> Result<()> {
    if len > limit { Err(corrupt(format!("{what} has {len} bytes, and the limit is {limit}"))) } else { Ok(()) }
}

/// Says that `error` is about the tensor `name`.
pub(super) fn about_tensor(name: &str, error: Error) -> Error {
    error.context(format_args!("tensor {name:?}"))
}

/// The number of elements of a shape from a header.
pub(super) fn element_count(shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_RANK {
        return Err(corrupt(format!("the rank is {}, and the limit is {MAX_RANK}", shape.len())));
    }
    // Zeros are skipped because an empty tensor has strides too. The margin is for the widest dtype.
    match shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1))) {
        Some(count) if count <= isize::MAX as usize / 16 => Ok(shape.iter().product()),
        _ => Err(corrupt(format!("the shape {shape:?} is too large for any memory"))),
    }
}

/// Fails unless `len` bytes are exactly what the shape and dtype take.
pub(super) fn check_size(shape: &[usize], dtype: DType, len: u64) -> Result<()> {
    let due = (element_count(shape)? * dtype.size()) as u64;
    match len {
        _ if len == due => Ok(()),
        _ if len < due => Err(corrupt(format!("truncated: its shape, {shape:?}, takes {due} bytes, but has {len}"))),
        _ => Err(corrupt(format!("its shape, {shape:?}, takes {due} bytes, but has {len}"))),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Endian {
    Little,
    Big,
}

impl Endian {
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };

    /// Converts between this order and the machine's.
    fn convert(self, bytes: &mut [u8], dtype: DType) {
        if self != Self::NATIVE {
            bytes.chunks_exact_mut(dtype.part().size()).for_each(<[u8]>::reverse);
        }
    }
}

/// A tensor whose row-major bytes `fill` reads straight into its buffer.
pub(super) fn read_tensor(
    shape: &[usize],
    dtype: DType,
    endian: Endian,
    fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
) -> Result<Tensor> {
    Tensor::from_reader(shape, dtype, |bytes| {
        fill(bytes)?;
        if dtype == DType::Bool {
            // NumPy takes any byte but 0 as true, and Pillow's masks hold 255.
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        endian.convert(bytes, dtype);
        Ok(())
    })
}

/// Writes a tensor's elements in row-major order, little-endian.
pub(super) fn write_tensor(out: &mut dyn Write, tensor: &Tensor) -> Result<()> {
    let fetched = tensor.fetched()?;
    let tensor = fetched.row_major()?;
    if Endian::NATIVE == Endian::Little {
        return Ok(out.write_all(tensor.as_bytes())?);
    }
    let mut bytes = tensor.as_bytes().to_vec();
    Endian::Little.convert(&mut bytes, tensor.dtype());
    Ok(out.write_all(&bytes)?)
}

/// The size of what [`write_tensor`] writes.
pub(super) fn byte_count(tensor: &Tensor) -> u64 {
    tensor.numel() as u64 * tensor.dtype().size() as u64
}

/// Fails for a tensor that could be written, but not read back.
pub(super) fn check_rank(tensor: &Tensor) -> Result<()> {
    ensure!(tensor.rank() <= MAX_RANK, "the rank is {}, and the limit is {MAX_RANK}", tensor.rank());
    Ok(())
}

/// Collects tensors that are about to be written, whose names must differ.
pub(super) fn collect_named<N: AsRef<str>, T: AsRef<Tensor>>(
    tensors: impl IntoIterator<Item = (N, T)>,
) -> Result<Vec<(String, Tensor)>> {
    let named: Vec<_> = tensors.into_iter().map(|(n, t)| (n.as_ref().to_owned(), t.as_ref().clone())).collect();
    let mut seen = std::collections::HashSet::new();
    for (name, tensor) in &named {
        ensure!(seen.insert(name), "two tensors are named {name:?}");
        check_rank(tensor).map_err(|error| about_tensor(name, error))?;
    }
    Ok(named)
}

/// CRC-32C as TensorFlow stores it: scrambled, so that data which holds checksums can itself be checked.
pub(super) fn masked_crc(bytes: &[u8]) -> u32 {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8)
}

pub(super) fn verify_checksum(stored: u32, computed: u32) -> Result<()> {
    // A fuzzer would otherwise never get past a checksum to the parser behind it.
    if stored == computed || cfg!(fuzzing) {
        return Ok(());
    }
    Err(corrupt(format!("the checksum is {computed:#010x}, but {stored:#010x} was stored")))
}
