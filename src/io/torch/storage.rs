//! The bytes behind tensors, and reading one tensor's part of them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::value::View;
use crate::io::bytes::{Endian, read_tensor};
use crate::io::fs::{Location, Source, read_error};
use crate::io::zip::{Member, skip};
use crate::io::{Entry, corrupt};
use crate::{DType, Result, Tensor};

/// How many elements a view may have beyond those that it reads. A few bytes could otherwise stand for a tensor that
/// fills the memory when it is used.
const MAX_REPEATS: usize = 1 << 26;

pub(super) type Storages = HashMap<String, Arc<Storage>>;

pub(super) struct Storage {
    source: Arc<Source>,
    len: u64,
    endian: Endian,
    /// Where it starts in the file, unless it is compressed.
    offset: Option<u64>,
    member: Option<Member>,
    /// A checksum covers all of it, so the first view to be read pays for that, and the others read only their parts.
    verified: AtomicBool,
}

impl Storage {
    pub fn in_archive(source: &Arc<Source>, member: Member, endian: Endian) -> Result<Self> {
        member.check().map_err(|error| error.context(format_args!("member {:?}", member.path)))?;
        let (len, offset, verified) = (member.len, member.plain_offset()?, AtomicBool::new(!member.checked));
        Ok(Self { source: source.clone(), len, endian, offset, member: Some(member), verified })
    }

    pub fn in_stream(source: &Arc<Source>, offset: u64, len: u64) -> Self {
        let verified = AtomicBool::new(true);
        Self { source: source.clone(), len, endian: Endian::Little, offset: Some(offset), member: None, verified }
    }

    fn read(&self, start: u64, bytes: &mut [u8]) -> Result<()> {
        if let Some(offset) = self.offset.filter(|_| self.verified.load(Relaxed)) {
            return self.source.read_exact_at(offset + start, bytes);
        }
        let mut stream = self.member.as_ref().expect("only a member is compressed or unverified").open()?;
        skip(&mut stream, start)?;
        stream.read_exact(bytes).map_err(read_error)?;
        skip(&mut stream, self.len - start - bytes.len() as u64)?;
        self.verified.store(true, Relaxed);
        Ok(())
    }
}

pub(super) fn entry(file: &Location, name: &str, view: &View, storages: &Storages) -> Result<Entry> {
    let key = &view.storage.key;
    let storage = storages.get(&key[..]).ok_or_else(|| corrupt(format!("its storage, {key:?}, is missing")))?.clone();
    let due = view.storage.len as u128 * view.storage.element.size as u128;
    if due != u128::from(storage.len) {
        return Err(corrupt(format!("its storage takes {due} bytes, but has {}", storage.len)));
    }
    let room = usize::try_from(storage.len).unwrap_or(usize::MAX) / view.element.size;
    let span = span(view).filter(|&span| span == 0 || span.checked_add(view.offset).is_some_and(|end| end <= room));
    let span = span.ok_or_else(|| corrupt("it reaches outside its storage"))?;

    let (offset, strides) = (view.offset as u64, view.strides.clone());
    let load = move |shape: &[usize], dtype: DType| {
        if span == 0 {
            return Tensor::from_reader(shape, dtype, |_| Ok(()));
        }
        if shape.iter().product::<usize>().saturating_sub(span) > MAX_REPEATS {
            return Err(corrupt(format!("it is expanded by more than {MAX_REPEATS} elements, which is the limit")));
        }
        let start = offset * dtype.size() as u64;
        let elements = read_tensor(&[span], dtype, storage.endian, &mut |bytes| storage.read(start, bytes))?;
        let strides = shape.iter().zip(&strides).map(|(&size, &stride)| if size > 1 { stride as isize } else { 0 });
        let tensor = elements.view(shape, strides.collect(), 0);
        // A narrow slice would keep all that lies between its elements.
        if tensor.numel() < span { tensor.copied() } else { Ok(tensor) }
    };
    Entry::new(file, name, view.shape.clone(), view.element.dtype.clone(), Box::new(load))
}

/// How many elements there are from a view's first to its last.
fn span(view: &View) -> Option<usize> {
    if view.shape.contains(&0) {
        return Some(0);
    }
    let mut reaches = view.shape.iter().zip(&view.strides).map(|(size, &stride)| (size - 1).checked_mul(stride));
    reaches.try_fold(1usize, |span, reach| span.checked_add(reach?))
}
