//! Variables that were saved in rectangular parts, each under a key of its own.

use std::collections::HashSet;
use std::ops::Range;

use super::bundle::Bundle;
use super::proto::{Extent, Record, Slice};
use crate::io::bytes::{check_size, read_tensor};
use crate::io::corrupt;
use crate::io::widen::carrier;
use crate::{DType, Result, Tensor};

struct Part {
    ranges: Vec<Range<usize>>,
    record: Record,
}

/// Reads the tensor `name` from its slices, which must cover it exactly once.
pub(super) fn assemble(
    bundle: &Bundle,
    name: &[u8],
    slices: &[Slice],
    shape: &[usize],
    dtype: DType,
) -> Result<Tensor> {
    let mut seen = HashSet::new();
    if let Some(repeated) = slices.iter().find(|slice| !seen.insert(&slice.extents)) {
        return Err(corrupt(format!("a slice is listed twice: {:?}", repeated.extents)));
    }
    let parts = slices.iter().map(|slice| find_part(bundle, name, slice, shape, dtype)).collect::<Result<Vec<_>>>()?;
    let total = parts.iter().fold(0u64, |total, part| total.saturating_add(part.record.size));
    check_size(shape, dtype, total).map_err(|error| error.context("its slices do not add up"))?;
    bundle.check_room(parts.iter().map(|part| &part.record))?;

    let size = dtype.size();
    read_tensor(shape, dtype, bundle.endian, &mut |whole| {
        // The sizes add up, so without an overlap there is no gap.
        let mut covered = vec![false; whole.len() / size];
        for part in parts.iter().filter(|part| part.record.size > 0) {
            let mut bytes = vec![0; part.record.size as usize];
            bundle.read_bytes(&part.record, &mut bytes)?;
            let row_len = part.ranges.last().map_or(1, Range::len);
            for (index, row) in bytes.chunks_exact(row_len * size).enumerate() {
                let start = position_in_whole(index * row_len, &part.ranges, shape);
                let covered = &mut covered[start..][..row_len];
                if covered.contains(&true) {
                    return Err(corrupt(format!("its slice {:?} overlaps another", part.ranges)));
                }
                covered.fill(true);
                whole[start * size..][..row.len()].copy_from_slice(row);
            }
        }
        Ok(())
    })
}

fn find_part(bundle: &Bundle, name: &[u8], slice: &Slice, shape: &[usize], dtype: DType) -> Result<Part> {
    let range = |(extent, &size): (&Extent, &usize)| {
        let start = usize::try_from(extent.start).ok()?;
        let len = extent.length.map_or(Some(size), |length| length.try_into().ok())?;
        Some(start..start.checked_add(len).filter(|&end| end <= size)?)
    };
    let ranges: Option<Vec<_>> = slice.extents.iter().zip(shape).map(range).collect();
    let ranges = ranges.filter(|_| slice.extents.len() == shape.len());
    let ranges = ranges.ok_or_else(|| corrupt(format!("a slice does not lie within its shape, {shape:?}")))?;

    let record =
        bundle.record(&key(name, slice)).ok_or_else(|| corrupt(format!("its slice {ranges:?} is missing")))??;
    let sizes: Vec<_> = ranges.iter().map(Range::len).collect();
    if carrier(&record.dtype()) != Some(dtype) || record.sizes()? != sizes {
        return Err(corrupt(format!("its slice {ranges:?} is stored with another shape or dtype")));
    }
    check_size(&sizes, dtype, record.size)?;
    Ok(Part { ranges, record })
}

/// Turns a row-major position within a part into one within the whole.
fn position_in_whole(mut position: usize, ranges: &[Range<usize>], shape: &[usize]) -> usize {
    let (mut offset, mut stride) = (0, 1);
    for (range, size) in ranges.iter().zip(shape).rev() {
        offset += (range.start + position % range.len()) * stride;
        position /= range.len();
        stride *= size;
    }
    offset
}

/// A slice's key: 0, the name, the rank, and each start and length, in TensorFlow's order-preserving code.
fn key(name: &[u8], slice: &Slice) -> Vec<u8> {
    let mut key = vec![0];
    for &byte in name {
        key.push(byte);
        if byte == 0 || byte == 0xff {
            key.push(!byte);
        }
    }
    key.extend([0, 1]);
    // An unsigned number is its count of bytes, then those. A rank is at most 64.
    match slice.extents.len() {
        0 => key.push(0),
        rank => key.extend([1, rank as u8]),
    }
    for extent in &slice.extents {
        push_signed(&mut key, extent.start);
        push_signed(&mut key, extent.length.unwrap_or(-1));
    }
    key
}

/// A signed number takes the fewest bytes that hold it at 7 bits each, with as many leading bits inverted.
fn push_signed(key: &mut Vec<u8>, value: i64) {
    let bits = 65 - (if value < 0 { !value } else { value }).leading_zeros() as usize;
    let len = bits.div_ceil(7);
    let marker = ((1i128 << len) - 1) << (7 * len);
    key.extend_from_slice(&(i128::from(value) ^ marker).to_be_bytes()[16 - len..]);
}
