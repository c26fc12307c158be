//! One array.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

use super::header::Header;
use crate::io::Entry;
use crate::io::bytes::{about_tensor, read_tensor, write_tensor};
use crate::io::fs::{Location, Source, read_error, write_atomic};
use crate::{DType, Result, Tensor};

/// Reads a `.npy` file, of either byte order, in C or Fortran order.
///
/// ```
/// use gradtape::Tensor;
/// use gradtape::io::{read_npy, write_npy};
///
/// write_npy("mem://x.npy", &Tensor::new([[1, 2], [3, 4]]))?;
/// assert_eq!(read_npy("mem://x.npy")?.to_vec::<i32>(), [1, 2, 3, 4]);
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// As [`TensorFile::open`](crate::io::TensorFile::open) and [`Entry::read`].
pub fn read_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    let source = Arc::new(Source::open(&Location::new(path.as_ref())?)?);
    list_npy(&source).map_err(|error| source.location().blame(error))?.read()
}

/// Writes a `.npy` file, [atomically](write_atomic).
///
/// # Errors
/// [`Code::InvalidArgument`](crate::Code::InvalidArgument) for bf16, which NumPy lacks, and those of the file system.
pub fn write_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    write_atomic(path, |out| write_array(out, tensor))
}

pub(in crate::io) fn list_npy(source: &Arc<Source>) -> Result<Entry> {
    let name = source.location().file_name();
    let name = name.strip_suffix(".npy").unwrap_or(&name);
    let list = || {
        let header = Header::read(&mut source.reader_at(0), source.len())?;
        let (shape, dtype, file) = (header.shape.clone(), header.dtype.clone(), source.clone());
        let load = move |_: &[usize], dtype| read_data(&mut file.reader_at(header.len), &header, dtype);
        Entry::new(source.location(), name, shape, dtype, Box::new(load))
    };
    list().map_err(|error| about_tensor(name, error))
}

/// Reads the data that follows `header`. Fortran order becomes a view with reversed strides.
pub(super) fn read_data(stream: &mut dyn Read, header: &Header, dtype: DType) -> Result<Tensor> {
    let mut read =
        |shape| read_tensor(shape, dtype, header.endian, &mut |bytes| stream.read_exact(bytes).map_err(read_error));
    if !header.fortran_order {
        return read(&header.shape);
    }
    let axes: Vec<_> = (0..header.shape.len()).rev().collect();
    let reversed: Vec<_> = header.shape.iter().rev().copied().collect();
    Ok(read(&reversed)?.permuted(&axes))
}

pub(super) fn write_array(out: &mut dyn Write, tensor: &Tensor) -> Result<()> {
    Header::write(out, tensor)?;
    write_tensor(out, tensor)
}
