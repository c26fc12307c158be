//! Products of vectors, and other small functions of linear algebra. All are composed.

use super::{Operand, or_refuse, same_dtype};
use crate::error::{Result, ensure};
use crate::tensor::{Tensor, layout};

impl Tensor {
    /// The sum of the products of two vectors' elements. For a batch of them, use `(a * b).sum(-1)`.
    #[track_caller]
    pub fn dot(&self, other: impl Operand) -> Tensor {
        let is_pair = |a: &[usize], b: &[usize]| a.len() == 1 && a == b;
        self.matmul(self.partner("Dot", other, is_pair, "it takes two vectors of one length"))
    }

    /// The matrix of the products of each element of one vector with each of another. Leading axes are a batch.
    #[track_caller]
    pub fn outer(&self, other: impl Operand) -> Tensor {
        let fit = |a: &[usize], b: &[usize]| match (a, b) {
            ([a @ .., _], [b @ .., _]) => layout::broadcast_shapes(a, b).is_ok(),
            _ => false,
        };
        let other = self.partner("Outer", other, fit, "it takes vectors, whose batches broadcast");
        self.unsqueeze(-1) * other.unsqueeze(-2)
    }

    /// The cross product of vectors of three elements, along the last axis. The other axes broadcast.
    #[track_caller]
    pub fn cross(&self, other: impl Operand) -> Tensor {
        let fit =
            |a: &[usize], b: &[usize]| a.ends_with(&[3]) && b.ends_with(&[3]) && layout::broadcast_shapes(a, b).is_ok();
        let other = self.partner("Cross", other, fit, "it takes vectors of 3 elements, whose batches broadcast");
        let (a, b) = (self.widened(), other.widened());
        (&a * b.roll(-1, -1) - a.roll(-1, -1) * b).roll(-1, -1).into_dtype(self.dtype())
    }

    /// The Kronecker product: a block for each element of this tensor, which is `other` times that element. As in
    /// NumPy it spans every axis, and the tensor of lower rank gains leading ones.
    #[track_caller]
    pub fn kron(&self, other: impl Operand) -> Tensor {
        let other = self.partner("Kron", other, |_, _| true, "");
        let rank = self.rank().max(other.rank());
        let [blocks, within] = [self, &other].map(|x| [&vec![1; rank - x.rank()], x.shape()].concat());
        let left = self.reshape(Vec::from_iter(blocks.iter().flat_map(|&size| [size, 1])));
        let right = other.reshape(Vec::from_iter(within.iter().flat_map(|&size| [1, size])));
        (left * right).reshape(Vec::from_iter(blocks.iter().zip(within).map(|(blocks, within)| blocks * within)))
    }

    /// The sum of the diagonal of the last two axes.
    #[track_caller]
    pub fn trace(&self) -> Tensor {
        self.diagonal(0).sum(-1)
    }

    /// Each element along an axis less the one before it, which leaves one fewer.
    #[track_caller]
    pub fn diff(&self, axis: isize) -> Tensor {
        let len = self.shape()[self.axis_for("Diff", axis)];
        self.narrow(axis, len.min(1), len.saturating_sub(1)) - self.narrow(axis, 0, len.saturating_sub(1))
    }

    /// The second operand of the function `name`, whose shape must `fit` or else break the `rule`.
    #[track_caller]
    pub(super) fn partner(
        &self,
        name: &str,
        other: impl Operand,
        fit: fn(&[usize], &[usize]) -> bool,
        rule: &str,
    ) -> Tensor {
        let other = other.into_input(self.dtype()).into_owned();
        let check = || -> Result<()> {
            ensure!(fit(self.shape(), other.shape()), "{rule}");
            same_dtype(&[self.spec(), other.spec()])
        };
        or_refuse(name, &[self, &other], check());
        other
    }
}
