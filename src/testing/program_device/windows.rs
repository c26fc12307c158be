//! Sliding windows of any rank, as a table of the positions that they read. The results are in f32 for halves.

use crate::function::Stencil;
use crate::{DType, Tensor};

pub(super) struct Windows {
    /// `[places, taps]`: positions among the spatial axes, flattened. Padding is the position after the last.
    table: Tensor,
    axes: usize,
    area: usize,
}

impl Windows {
    /// For a tensor of shape `input`, whose windows have the places that end the shape `output`.
    pub(super) fn new(stencils: &[Stencil], input: &[usize], output: &[usize]) -> Self {
        let axes = stencils.len();
        let (sizes, places) = (&input[input.len() - axes..], &output[output.len() - axes..]);
        let mut rows = vec![vec![Some(0)]];
        for ((stencil, &size), &count) in stencils.iter().zip(sizes).zip(places) {
            let along = |place: usize, tap: usize| {
                let padded = place * stencil.stride + tap * stencil.dilation;
                padded.checked_add_signed(-stencil.padding[0]).filter(|&position| position < size)
            };
            let extended = |row: &[Option<usize>], place| {
                let taps =
                    |outer: Option<usize>| (0..stencil.size).map(move |tap| Some(outer? * size + along(place, tap)?));
                row.iter().copied().flat_map(taps).collect()
            };
            rows = rows.iter().flat_map(|row| (0..count).map(|place| extended(row, place))).collect();
        }
        let (area, taps) = (sizes.iter().product(), stencils.iter().map(|stencil| stencil.size).product());
        let positions: Vec<_> = rows.iter().flatten().map(|position| position.unwrap_or(area) as i64).collect();
        Self { table: Tensor::from(positions).reshape([rows.len(), taps]), axes, area }
    }

    /// `[leading axes.., places, taps]`.
    pub(super) fn taps(&self, x: &Tensor, padding: f64) -> Tensor {
        let leading = &x.shape()[..x.rank() - self.axes];
        let flat = widened(x).reshape([leading, &[self.area]].concat());
        let padding = Tensor::full([leading, &[1]].concat(), padding, flat.dtype());
        Tensor::concat(&[flat, padding], -1).take(&self.table, -1)
    }

    pub(super) fn convolve(&self, image: &Tensor, weight: &Tensor, groups: usize) -> Tensor {
        Tensor::einsum("ngcpt,gfct->ngfp", [self.grouped_taps(image, groups), grouped_weight(weight, groups)])
    }

    pub(super) fn weight_gradient(&self, image: &Tensor, result: &Tensor, groups: usize) -> Tensor {
        Tensor::einsum("ngcpt,ngfp->gfct", [self.grouped_taps(image, groups), grouped_result(result, groups)])
    }

    pub(super) fn transpose(&self, result: &Tensor, weight: &Tensor, groups: usize) -> Tensor {
        let taps = Tensor::einsum("ngfp,gfct->ngcpt", [grouped_result(result, groups), grouped_weight(weight, groups)]);
        let shape = [taps.shape()[..3].iter().product(), self.table.numel()];
        let positions = self.table.reshape([1, shape[1]]).broadcast_to(shape);
        let padded = Tensor::zeros([shape[0], self.area + 1], taps.dtype());
        padded.scatter_add(positions, taps.reshape(shape), 1).narrow(1, 0, self.area)
    }

    fn grouped_taps(&self, image: &Tensor, groups: usize) -> Tensor {
        let taps = self.taps(image, 0.0);
        let [batch, channels, places, count] = taps.dims();
        taps.reshape([batch, groups, channels / groups, places, count])
    }
}

fn grouped_weight(weight: &Tensor, groups: usize) -> Tensor {
    let shape = weight.shape();
    widened(weight).reshape([groups, shape[0] / groups, shape[1], shape[2..].iter().product()])
}

fn grouped_result(result: &Tensor, groups: usize) -> Tensor {
    let shape = result.shape();
    widened(result).reshape([shape[0], groups, shape[1] / groups, shape[2..].iter().product()])
}

fn widened(x: &Tensor) -> Tensor {
    x.cast(if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
}
