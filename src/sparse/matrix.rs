//! A matrix in compressed rows.

use super::Pattern;
use super::colouring::indices;
use crate::error::OrPanic;
use crate::tensor::{Element, Tensor};

/// A [`Pattern`] and the value of each of its entries: a matrix in compressed sparse rows.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub(super) pattern: Pattern,
    pub(super) values: Tensor,
}

impl Matrix {
    /// Where its entries are.
    pub fn pattern(&self) -> &Pattern {
        &self.pattern
    }

    /// The entries, row after row.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// The pattern's [`row_starts`](Pattern::row_starts) and [`columns`](Pattern::columns), and the values. They are
    /// what sprs's `CsMat::new` takes, and faer's `SymbolicSparseRowMat::new_checked` and `SparseRowMat::new`.
    ///
    /// # Panics
    /// Unless `T` is the dtype of the values.
    #[track_caller]
    pub fn to_csr<T: Element>(&self) -> (Vec<usize>, Vec<usize>, Vec<T>) {
        (self.pattern.row_starts().to_vec(), self.pattern.columns().to_vec(), self.values.to_vec())
    }

    /// The same matrix with its zeros.
    #[track_caller]
    pub fn to_dense(&self) -> Tensor {
        let (shape, values) = (self.pattern.shape(), &self.values);
        let zeros = Tensor::zeros(shape, values.dtype()).placed_like(values).reshape(-1);
        zeros.scatter_add(self.for_each_entry(|(row, column)| row * shape[1] + column), values, 0).reshape(shape)
    }

    pub(super) fn transposed_times(&self, vector: &Tensor) -> Tensor {
        let terms = vector.take(self.for_each_entry(|(row, _)| row), 0) * &self.values;
        let zeros = Tensor::zeros([self.pattern.shape()[1]], terms.dtype()).placed_like(&terms);
        zeros.scatter_add(self.for_each_entry(|(_, column)| column), terms, 0)
    }

    #[track_caller]
    fn for_each_entry(&self, index: impl Fn((usize, usize)) -> usize) -> Tensor {
        indices(self.pattern.rows().entries().map(index)).or_panic().placed_like(&self.values)
    }
}
