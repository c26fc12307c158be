//! Reading and adding at indices along one axis.

use super::syntax::{array, list};
use super::value::Value;
use crate::tensor::Spec;

/// How indices pick from a tensor, in the terms that StableHLO's `gather` and `scatter` share.
pub(super) struct Lookup<'w> {
    x: Value<'w>,
    indices: Value<'w>,
    axis: usize,
    /// The axes of what is picked that run over whole axes of `x`.
    whole: Vec<usize>,
    /// The axes along which `x` and the indices go together.
    paired: Vec<usize>,
    /// What one index picks.
    slice: Vec<usize>,
}

impl<'w> Lookup<'w> {
    /// NumPy's `take`.
    pub(super) fn of_slices(x: Value<'w>, indices: Value<'w>, axis: usize) -> Self {
        let (mut slice, rank) = (x.shape(), indices.spec().rank());
        slice[axis] = 1;
        let whole = (0..axis).chain(axis + rank..slice.len() + rank - 1).collect();
        Self { x, indices, axis, whole, paired: Vec::new(), slice }
    }

    /// NumPy's `take_along_axis`.
    pub(super) fn of_elements(x: Value<'w>, indices: Value<'w>, axis: usize) -> Self {
        let rank = x.spec().rank();
        let paired = (0..rank).filter(|&other| other != axis).collect();
        Self { x, indices, axis, whole: Vec::new(), paired, slice: vec![1; rank] }
    }

    pub(super) fn read(self, result: &Spec) -> Value<'w> {
        let numbers = self.numbers([
            "offset_dims",
            "collapsed_slice_dims",
            "operand_batching_dims",
            "start_indices_batching_dims",
            "start_index_map",
        ]);
        let attributes =
            format!("dimension_numbers = #stablehlo.gather<{numbers}>, slice_sizes = {}", array(&self.slice));
        self.x.op("gather", &[self.indices], &attributes).result(result.clone())
    }

    pub(super) fn add(self, values: Value<'w>) -> Value<'w> {
        if values.spec().numel() == 0 {
            return self.x;
        }
        let numbers = self.numbers([
            "update_window_dims",
            "inserted_window_dims",
            "input_batching_dims",
            "scatter_indices_batching_dims",
            "scatter_dims_to_operand_dims",
        ]);
        let attributes = format!("scatter_dimension_numbers = #stablehlo.scatter<{numbers}>");
        self.x.op("scatter", &[self.indices, values], &attributes).region(self.x.combiner("add")).like(self.x)
    }

    /// The dimension numbers, under the names that one of the two ops gives them.
    fn numbers(&self, names: [&str; 5]) -> String {
        let lists: [&[usize]; 5] = [&self.whole, &[self.axis], &self.paired, &self.paired, &[self.axis]];
        let fields = names.iter().zip(lists).map(|(name, axes)| format!("{name} = {axes:?}"));
        format!("{}, index_vector_dim = {}", list(fields), self.indices.spec().rank())
    }
}
