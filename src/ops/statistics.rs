//! Reductions that need more than one pass: spread, norms and `logsumexp`.

use super::args::listed_axes;
use super::decomposing::{filled, widened};
use super::reduce::{AXES, SUM, infer_float_reduction, reduced_count, reduced_shape, reduced_sizes};
use super::{Axes, Keep, or_refuse, same_differentiable};
use crate::eager::facts::{Autocast, AxisMap};
use crate::eager::{AttrType, Attrs, Call, Op, attrs, define_ops, run};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Spec, Tensor};

define_ops!(
    pub(crate) static LOGSUMEXP: Op =
        Op::new("LogSumExp", 1..=1, infer_float_reduction, |call| call.widened(logsumexp))
            .with_attrs(AXES)
            .with_axes(AxisMap::Along)
            .with_autocast(Autocast::Full)
            .with_decomposition(widened!(decompose_logsumexp));

    pub(crate) static NORM: Op = Op::new("Norm", 1..=1, infer_norm, |call| call.widened(norm))
        .with_attrs(&[("axes", AttrType::Ints), ("keep", AttrType::Bool), ("p", AttrType::Float)])
        .with_axes(AxisMap::Along)
        .with_autocast(Autocast::Full)
        .with_decomposition(widened!(decompose_norm));
);

impl Tensor {
    /// `log(sum(exp(self)))`, without overflow. That of no elements is -∞.
    #[track_caller]
    pub fn logsumexp(&self, axes: impl Axes) -> Tensor {
        self.reduce(&LOGSUMEXP, axes.to_axes(self.rank()))
    }

    /// The `p`-norm of the elements along some axes, without overflow. Its gradient at 0 is 0.
    ///
    /// A `p` of ±∞ gives the largest or smallest magnitude, and 0 the number of elements that are not zero.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// assert_eq!(Tensor::new([3.0, -4.0]).norm(2.0, ..), Tensor::new(5.0));
    /// ```
    #[track_caller]
    pub fn norm(&self, p: f64, axes: impl Axes) -> Tensor {
        let (axes, keep) = axes.to_axes(self.rank());
        let norm = |x: &Tensor, axes: &[i64]| run(&NORM, [x.into()], attrs!(axes = axes, keep = keep, p = p));
        if self.dtype().is_real() {
            return norm(self, &axes);
        }
        let shape = or_refuse("Norm", &[self], reduced_shape(self.shape(), &axes, keep));
        if p != 2.0 {
            return norm(&self.abs(), &axes);
        }
        // By its parts, since `abs` has a kink wherever one element is 0.
        let axes = listed_axes(&axes, self.rank()).into_iter().chain([self.rank()]).map(|axis| axis as i64);
        norm(&self.as_reals(), &Vec::from_iter(axes)).reshape(&*shape)
    }

    /// The sum of squared deviations from the mean, divided by `count - ddof`. NumPy's default `ddof` is 0, and
    /// PyTorch's is 1.
    #[track_caller]
    pub fn var(&self, axes: impl Axes, ddof: usize) -> Tensor {
        let (axes, keep) = axes.to_axes(self.rank());
        let (deviations, divisor) = self.deviations("Var", &axes, ddof);
        let squares = match deviations.dtype().is_complex() {
            true => deviations.real().square() + deviations.imag().square(),
            false => deviations.square(),
        };
        (squares.reduce(&SUM, (axes, keep)) / divisor).rounded_to(self.dtype().part())
    }

    /// The square root of [`var`](Self::var), even where that would overflow. Where it is 0, so is its gradient.
    #[track_caller]
    pub fn std(&self, axes: impl Axes, ddof: usize) -> Tensor {
        let (axes, keep) = axes.to_axes(self.rank());
        let (deviations, divisor) = self.deviations("Std", &axes, ddof);
        let norm = if keep { deviations.norm(2.0, Keep(axes)) } else { deviations.norm(2.0, axes) };
        (norm / divisor.sqrt()).rounded_to(self.dtype().part())
    }

    /// The elements less their mean, and what divides the sum of their squares to give the variance. Both are scaled
    /// down by a power of two, so that no step overflows unless the result does.
    #[track_caller]
    fn deviations(&self, name: &str, axes: &[i64], ddof: usize) -> (Tensor, Tensor) {
        let sizes = same_differentiable(&[self.spec()]).and_then(|()| reduced_sizes(self.shape(), axes));
        let (count, wide) =
            (self.count_of(&or_refuse(name, &[self], sizes), DType::I64), self.dtype().widened().part());
        // It is just below one over the square root of the count.
        let halvings = (count.maximum(1).cast(wide).log2() * 0.5).floor() + 1.0;
        let scale = Tensor::scalar(0.5, wide).pow(halvings);
        let x = self.widened() * scale.clone().into_dtype(self.dtype().widened());
        // The second mean removes the rounding error of the first, so equal values deviate by exactly 0.
        let shifted = &x - x.mean(Keep(axes)).stop_gradient();
        let error = shifted.mean(Keep(axes));
        (shifted - error, (count - ddof.min(i64::MAX as usize)).maximum(0).cast(wide) * scale.square())
    }
}

fn decompose_logsumexp(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (x, axes) = (&inputs[0], Keep(attrs.ints("axes")));
    let shape = reduced_shape(x.shape(), axes.0, attrs.bool("keep"))?;
    if x.numel() == 0 {
        return Ok(vec![filled(f64::NEG_INFINITY, &shape, x.dtype())]);
    }
    let largest = x.max(axes);
    let shift = largest.is_finite().select(&largest, 0.0);
    Ok(vec![((x - &shift).exp().sum(axes).log() + shift).reshape(&*shape)])
}

fn logsumexp(call: &mut Call) -> Result<Vec<Tensor>> {
    decompose_logsumexp(std::slice::from_ref(call.input(0)), call.attrs)
}

fn infer_norm(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (p, count) = (attrs.float("p"), reduced_count(inputs[0].shape(), attrs.ints("axes"))?);
    ensure!(!p.is_nan(), "p is NaN");
    ensure!(count > 0 || (0.0..f64::INFINITY).contains(&p), "no elements have no norm with p = {p}");
    infer_float_reduction(inputs, attrs)
}

fn norm(call: &mut Call) -> Result<Vec<Tensor>> {
    norm_of(call.input(0), call.attrs, |sums| sums.to_f64s().iter().all(|sum| (1e-25..1e35).contains(sum)))
}

fn decompose_norm(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    norm_of(&inputs[0], attrs, |_| false)
}

/// `is_safe` says whether sums of powers show that none has overflowed or vanished.
fn norm_of(x: &Tensor, attrs: &Attrs, is_safe: fn(&Tensor) -> bool) -> Result<Vec<Tensor>> {
    let (axes, p) = (Keep(attrs.ints("axes")), attrs.float("p"));
    let extreme = || if p > 0.0 { x.abs().max(axes) } else { x.abs().min(axes) };
    let powers = |x: &Tensor| if p == 2.0 { x.square() } else { x.abs().pow(p) }.sum(axes);
    let root = |sum: Tensor| if p == 2.0 { sum.sqrt() } else { sum.pow(1.0 / p) };
    let norm = match p {
        0.0 => x.ne(0.0).sum(axes).cast(x.dtype()),
        1.0 => x.abs().sum(axes),
        _ if p.is_infinite() => extreme(),
        _ => match powers(x) {
            sum if x.numel() == 0 || is_safe(&sum) => root(sum),
            _ => {
                let extreme = extreme();
                let scale = extreme.is_finite().logical_and(extreme.gt(0.0)).select(&extreme, 1.0);
                root(powers(&(x / &scale))) * scale
            }
        },
    };
    Ok(vec![norm.reshape(&*reduced_shape(x.shape(), axes.0, attrs.bool("keep"))?)])
}
