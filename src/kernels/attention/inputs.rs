//! What attention is given, and which keys each query has.

use crate::kernels::contraction::{Matrix, StridedArray};

pub(crate) type Heads<'a, T> = StridedArray<'a, T, 4>;

pub(crate) struct Attention<'a, T> {
    pub(crate) query: Heads<'a, T>,
    /// The number of its heads divides the query's, and neighbouring query heads share one.
    pub(crate) key: Heads<'a, T>,
    pub(crate) value: Heads<'a, T>,
    /// `[batch, heads, queries, keys]`, added to the scores.
    pub(crate) mask: Option<Heads<'a, T>>,
    /// Query `i` sees only the keys up to `i` plus this.
    pub(crate) causal_offset: Option<usize>,
    pub(crate) scale: T,
}

impl<T: Copy> Attention<'_, T> {
    /// All the keys or values that a query head uses.
    pub(super) fn shared_by<'a>(&self, heads: Heads<'a, T>, item: usize, head: usize) -> Matrix<'a, T> {
        heads.matrix(item, head * heads.shape[1] / self.query.shape[1])
    }

    /// How many keys the queries before a position can see.
    pub(super) fn keys_before(&self, position: usize) -> usize {
        self.key.shape[2].min(position.saturating_add(self.causal_offset.unwrap_or(usize::MAX)))
    }
}
