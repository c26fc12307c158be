//! Takes a tensor of any dtype and layout through the kernel of a reduction.

use super::args::axis_mask;
use crate::eager::Call;
use crate::error::Result;
use crate::tensor::{DType, Element, Shape, Spec, Tensor, layout};

/// How many elements of a narrow dtype are widened at a time.
const SLAB: usize = 1 << 18;
/// The most results that are worked on together, so that a slab holds several terms of each.
const RESULTS_PER_SLAB: usize = SLAB / 64;

/// Reduces the middle axis of `[outer, len, inner]`, given its last two sizes.
type Fold<T> = fn(&[T], [usize; 2], &mut [T]);

/// One reduction, in each type that it is carried out in.
pub(super) struct Folds {
    pub(super) f32: Fold<f32>,
    pub(super) f64: Fold<f64>,
    pub(super) i64: Fold<i64>,
}

impl Folds {
    /// Reduces `x`, which is shaped like the call's input. The result of half floats is left in f32.
    pub(super) fn apply(&self, x: &Tensor, call: &Call) -> Result<Tensor> {
        let reduced = axis_mask(call.attrs.ints("axes"), x.rank())?;
        let result = match x.dtype() {
            DType::F32 | DType::F16 | DType::BF16 => reduce(x, &reduced, self.f32, DType::F32),
            DType::F64 => reduce(x, &reduced, self.f64, DType::F64),
            DType::I32 | DType::I64 | DType::U8 | DType::Bool => reduce(x, &reduced, self.i64, call.outputs[0].dtype()),
            DType::C64 | DType::C128 => unreachable!("complex numbers go by their parts"),
        }?;
        let kept = (0..x.rank()).filter(|&axis| call.attrs.bool("keep") || !reduced[axis]);
        Ok(result.view(call.outputs[0].shape(), kept.map(|axis| result.strides()[axis]).collect(), 0))
    }
}

/// The result has this dtype, and keeps the reduced axes.
fn reduce<T: Element>(x: &Tensor, reduced: &[bool], fold: Fold<T>, dtype: DType) -> Result<Tensor> {
    let x = if x.is_dense() { x.clone() } else { x.copied()? };
    if x.dtype() == T::DTYPE {
        return fold_axes(x, reduced, fold);
    }
    let shape: Shape = x.shape().iter().zip(reduced).map(|(&size, &reduced)| if reduced { 1 } else { size }).collect();
    let mut out = Tensor::allocate(&Spec::new(shape, dtype))?;
    let slab = Tensor::allocate(&Spec::new([x.numel().min(SLAB)], T::DTYPE))?;
    Slabs { reduced, fold, slab }.write(&x, &mut out, 0)?;
    Ok(out)
}

/// Folds each run of reduced axes that are neighbours in a dense tensor's memory, innermost first.
fn fold_axes<T: Element>(mut current: Tensor, reduced: &[bool], fold: Fold<T>) -> Result<Tensor> {
    let order = layout::memory_order(current.strides());
    let mut shape = Shape::from_slice(current.shape());
    let (mut inner, mut folded) = (1, false);
    let significant: Shape = order.iter().copied().filter(|&axis| shape[axis] != 1).collect();
    for run in significant.chunk_by(|&a, &b| reduced[a] == reduced[b]).rev() {
        let len = run.iter().map(|&axis| shape[axis]).product();
        if reduced[run[0]] {
            run.iter().for_each(|&axis| shape[axis] = 1);
            let mut next = Tensor::allocate_in_order(&current.spec().with_shape(&shape), order.iter().copied())?;
            fold(current.values(), [len, inner], next.values_mut());
            (current, folded) = (next, true);
        } else {
            inner *= len;
        }
    }
    if folded { Ok(current) } else { current.copied() }
}

/// Reduces a narrow dtype by halving the tensor until a part fits one wide buffer.
struct Slabs<'a, T> {
    reduced: &'a [bool],
    fold: Fold<T>,
    slab: Tensor,
}

impl<T: Element> Slabs<'_, T> {
    /// Writes the results for `x` into `out`, from `offset` on.
    fn write(&mut self, x: &Tensor, out: &mut Tensor, offset: isize) -> Result<()> {
        let results: usize = x.shape().iter().zip(self.reduced).filter(|it| !it.1).map(|it| it.0).product();
        if results > RESULTS_PER_SLAB && x.numel() > SLAB {
            let (axis, [first, second]) = self.halves(x, false);
            self.write(&first, out, offset)?;
            return self.write(&second, out, offset + first.shape()[axis] as isize * out.strides()[axis]);
        }
        let results = self.results(x)?;
        out.write_view(results.shape(), out.strides().into(), offset, &results, None);
        Ok(())
    }

    fn results(&mut self, x: &Tensor) -> Result<Tensor> {
        if x.numel() > SLAB {
            let (axis, [first, second]) = self.halves(x, true);
            let both = Tensor::concat(&[self.results(&first)?, self.results(&second)?], axis as isize);
            return fold_axes(both, self.reduced, self.fold);
        }
        let strides = layout::row_major(x.shape());
        self.slab.write_view(x.shape(), strides.clone(), 0, x, None);
        fold_axes(self.slab.view(x.shape(), strides, 0), self.reduced, self.fold)
    }

    /// Cuts the axis that is outermost in memory among the reduced ones, or among the others.
    fn halves(&self, x: &Tensor, reduced: bool) -> (usize, [Tensor; 2]) {
        let is_fit = |&axis: &usize| self.reduced[axis] == reduced && x.shape()[axis] > 1;
        let axis = layout::memory_order(x.strides()).into_iter().find(is_fit).expect("there is more than a slab");
        let (size, half) = (x.shape()[axis], x.shape()[axis] / 2);
        (axis, [x.narrow(axis as isize, 0, half), x.narrow(axis as isize, half, size - half)])
    }
}
