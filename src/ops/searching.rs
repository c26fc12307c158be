//! Binary search, for all the values at once.

use super::Operand;
use crate::tensor::Tensor;

impl Tensor {
    /// For each of `values`, the i64 count of this tensor's elements that are less than it: the first place where it
    /// could be inserted. This tensor must be in the order that [`sort`](Self::sort) gives, along its last axis.
    ///
    /// A vector is searched for values of any shape. Otherwise the two share all their axes but the last.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let (edges, x) = (Tensor::new([1.0, 2.0, 2.0, 4.0]), Tensor::new([2.0, 9.0]));
    /// assert_eq!(edges.searchsorted(&x), Tensor::new([1i64, 4]));
    /// assert_eq!(edges.searchsorted_right(&x), Tensor::new([3i64, 4]));
    /// ```
    #[track_caller]
    pub fn searchsorted(&self, values: impl Operand) -> Tensor {
        self.count_leading(values, precedes)
    }

    /// The last place where each could be inserted: [`searchsorted`](Self::searchsorted), with equal elements counted.
    #[track_caller]
    pub fn searchsorted_right(&self, values: impl Operand) -> Tensor {
        self.count_leading(values, |element, value| precedes(value, element).logical_not())
    }

    /// How many elements pass a `test` against each value, given that those come first.
    #[track_caller]
    fn count_leading(&self, values: impl Operand, test: fn(&Tensor, &Tensor) -> Tensor) -> Tensor {
        let fit = |sorted: &[usize], values: &[usize]| match (sorted, values) {
            ([rows @ .., _], [others @ .., _]) if rows == others => true,
            _ => sorted.len() == 1,
        };
        let values =
            self.partner("SearchSorted", values, fit, "it searches a vector, or rows for as many rows of values");
        let (sorted, len) = (self.stop_gradient(), self.shape()[self.rank() - 1]);
        let mut count = Tensor::new(0i64).placed_like(self).broadcast_to(values.shape());
        for step in (0..usize::BITS - len.leading_zeros()).rev().map(|bit| 1usize << bit) {
            let further = (&count + step).minimum(len);
            let last = &further - 1;
            let element = if sorted.rank() == 1 { sorted.take(last, 0) } else { sorted.gather(last, -1) };
            count = test(&element, &values).select(further, count);
        }
        count
    }
}

/// NaN sorts as the largest value.
fn precedes(x: &Tensor, y: &Tensor) -> Tensor {
    x.ge(y).logical_or(x.is_nan()).logical_not()
}
