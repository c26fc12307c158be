//! A program, with what the host needs to call it and to read its results.

use super::Program;
use crate::eager::{Attrs, Line};
use crate::error::{Error, Result};
use crate::ops::assertion;
use crate::tensor::{DType, Tensor};

/// The program's parameters are the routine's arguments, and then its constants.
pub(crate) struct Routine {
    pub(crate) program: Program,
    /// Those that are too large to be part of the program.
    pub(crate) constants: Vec<Tensor>,
    pub(crate) results: Vec<Source>,
    /// If there are any, one more result is the status: i64s that start with 0, or with the number of the first check
    /// that failed, from 1, and go on with its witnesses.
    pub(crate) checks: Vec<Check>,
}

/// Where a result is found. A device would have to copy what a program returns twice, or returns as it came.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    Argument(usize),
    Output(usize),
}

/// An `Assert` that became part of a status.
pub(crate) struct Check {
    pub(crate) attrs: Attrs,
    pub(crate) line: Line,
    pub(crate) witnesses: Vec<DType>,
}

impl Check {
    /// A witness as an i64 of the status. Only an f64 needs a device that has f64.
    pub(crate) fn encoded(witness: &Tensor) -> Tensor {
        if witness.dtype().is_float() { witness.widened().float_bits() } else { witness.clone() }.cast(DType::I64)
    }

    /// The error that the op's kernel would have given, if it was called at `line`.
    pub(crate) fn error(&self, encoded: &[i64], line: Line) -> Result<Error> {
        let decoded = |(&dtype, &word): (&DType, &i64)| match dtype.widened() {
            DType::F64 => Ok(Tensor::new(f64::from_bits(word as u64))),
            DType::F32 => Tensor::new(f32::from_bits(word as u32)).converted(dtype),
            _ => Tensor::new(word).converted(dtype),
        };
        let witnesses = self.witnesses.iter().zip(encoded).map(decoded).collect::<Result<Vec<_>>>()?;
        Ok(assertion::failure(&self.attrs, &witnesses, line))
    }
}
