//! One stored tensor, before its data is read.

use std::fmt;

use super::bytes::{about_tensor, element_count};
use super::fs::Location;
use super::widen::Integer;
use crate::error::error;
use crate::{DType, Result, Tensor};

/// One of our dtypes, or the format's name for one that we lack.
pub(super) type StoredType = std::result::Result<DType, String>;

type Loader = Box<dyn Fn(&[usize], DType) -> Result<Tensor> + Send + Sync>;

/// The name, shape and dtype of a tensor in a [`TensorFile`](super::TensorFile).
///
/// It prints as `dense/kernel f32 [3, 4]`, with the dtype that is stored, and with any control character escaped.
pub struct Entry {
    name: String,
    shape: Vec<usize>,
    dtype: StoredType,
    file: Location,
    load: Loader,
    /// Whether it is the format's own record rather than the user's data.
    pub(super) is_note: bool,
    pub(super) widens: bool,
}

impl Entry {
    pub(super) fn new(file: &Location, name: &str, shape: Vec<usize>, dtype: StoredType, load: Loader) -> Result<Self> {
        element_count(&shape)?;
        Ok(Self { name: name.to_owned(), shape, dtype, file: file.clone(), load, is_note: false, widens: false })
    }

    /// The name under which the tensor is stored.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The tensor's shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The dtype that the tensor is read in, or `None` for one that gradtape lacks, such as a string.
    pub fn dtype(&self) -> Option<DType> {
        self.dtype.as_ref().ok().copied().or(self.integer().filter(|_| self.widens).map(Integer::widened))
    }

    /// What it is stored as, if that is an integer that we lack.
    fn integer(&self) -> Option<Integer> {
        Integer::named(self.dtype.as_ref().err()?)
    }

    /// What to add when its dtype is refused.
    pub(super) fn cure(&self) -> String {
        let cure = |it: Integer| format!("; to read it as {}, set `TensorFile::widen_integers`", it.widened());
        self.integer().map(cure).unwrap_or_default()
    }

    pub(super) fn dtype_name(&self) -> String {
        self.dtype.as_ref().map_or_else(String::clone, DType::to_string)
    }

    /// Reads the tensor, and verifies its checksum if it has one.
    ///
    /// # Errors
    /// [`Code::DataLoss`](crate::Code::DataLoss) if its data is damaged or gone, and [`Code::Unimplemented`](crate::Code::Unimplemented) for a dtype that gradtape lacks.
    pub fn read(&self) -> Result<Tensor> {
        let tensor = match (&self.dtype, self.integer().filter(|_| self.widens)) {
            (Ok(dtype), _) => (self.load)(&self.shape, *dtype),
            (_, Some(integer)) => (self.load)(&self.shape, integer.carrier()).and_then(|bits| integer.widen(&bits)),
            (Err(lacking), None) => Err(error!(Unimplemented, "gradtape has no dtype for {lacking:?}{}", self.cure())),
        };
        tensor.map_err(|error| self.file.blame(about_tensor(&self.name, error)))
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for c in format!("{} {} {:?}", self.name, self.dtype_name(), self.shape).chars() {
            if c.is_control() { write!(f, "{}", c.escape_default()) } else { write!(f, "{c}") }?;
        }
        Ok(())
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Entry({self})")
    }
}
