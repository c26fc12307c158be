//! Softmax and its logarithm. The ops work on the last axis, to which the methods move theirs.

use super::decomposing::formula;
use super::{Keep, same_float};
use crate::eager::facts::{Autocast, AxisMap, Linearity};
use crate::eager::{Attrs, Call, Op, attrs, by_float, define_ops, run};
use crate::error::{Result, ensure};
use crate::kernels::math::Real;
use crate::kernels::rows::softmax as kernel;
use crate::tensor::{Element, Spec, Tensor};

define_ops!(
    pub(crate) static SOFTMAX: Op = Op::new("Softmax", 1..=1, infer, by_float!(forward))
        .with_axes(AxisMap::Leading(1))
        .with_symmetric_jacobian()
        .with_autocast(Autocast::Full)
        .with_decomposition(formula!(|x| shares(shifted(x).exp())));

    pub(crate) static LOG_SOFTMAX: Op = Op::new("LogSoftmax", 1..=1, infer, by_float!(forward))
        .with_axes(AxisMap::Leading(1))
        .with_autocast(Autocast::Full)
        .with_decomposition(formula!(|x| log_shares(shifted(x))));

    // These take the gradient of the output, and the output.
    pub(crate) static SOFTMAX_GRAD: Op = Op::new("SoftmaxGrad", 2..=2, infer, by_float!(backward))
        .with_axes(AxisMap::Leading(1))
        .linear(Linearity::In(0))
        .with_autocast(Autocast::Full)
        .with_decomposition(formula!(|g, y| (g - (g * y).sum(Keep(-1))) * y));

    pub(crate) static LOG_SOFTMAX_GRAD: Op = Op::new("LogSoftmaxGrad", 2..=2, infer, by_float!(backward))
        .with_axes(AxisMap::Leading(1))
        .linear(Linearity::In(0))
        .with_autocast(Autocast::Full)
        .with_decomposition(formula!(|g, y| g - g.sum(Keep(-1)) * y.exp()));
);

impl Tensor {
    /// `exp(x) / exp(x).sum(Keep(axis))`, without overflow. An element of -∞ gets 0, unless all are -∞: that is NaN.
    /// Elements of +∞ share all the weight.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// assert_eq!(Tensor::new([900.0, f64::NEG_INFINITY, 900.0]).softmax(-1), Tensor::new([0.5, 0.0, 0.5]));
    /// ```
    ///
    /// # Panics
    /// If the dtype is not a float, or the axis is out of range.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Tensor {
        self.along_last_axis(&SOFTMAX, axis)
    }

    /// The logarithm of [`softmax`](Self::softmax), which stays finite where that rounds to 0.
    ///
    /// # Panics
    /// If the dtype is not a float, or the axis is out of range.
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Tensor {
        self.along_last_axis(&LOG_SOFTMAX, axis)
    }

    #[track_caller]
    fn along_last_axis(&self, op: &'static Op, axis: isize) -> Tensor {
        let is_last =
            axis == -1 || (self.rank() == 0 && axis == 0) || self.axis_for(op.name(), axis) + 1 == self.rank();
        if is_last {
            return run(op, [self.into()], attrs!());
        }
        run(op, [self.transpose(axis, -1).into()], attrs!()).transpose(axis, -1)
    }
}

fn infer(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    same_float(inputs)?;
    ensure!(inputs.iter().all(|spec| spec.shape() == inputs[0].shape()), "the shapes differ");
    Ok(vec![inputs[0].clone()])
}

fn row_len(x: &Tensor) -> usize {
    x.shape().last().copied().unwrap_or(1)
}

fn forward<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let x = call.input(0).row_major()?;
    let kernel = if *call.op() == SOFTMAX { kernel::softmax::<T> } else { kernel::log_softmax };
    Ok(vec![Tensor::build(x.shape(), |out| kernel(x.values(), row_len(&x), out))?])
}

fn backward<T: Real + Element>(call: &mut Call) -> Result<Vec<Tensor>> {
    let (g, y) = (call.input(0).row_major()?, call.input(1).row_major()?);
    let kernel = if *call.op() == SOFTMAX_GRAD { kernel::softmax_backward::<T> } else { kernel::log_softmax_backward };
    Ok(vec![Tensor::build(y.shape(), |out| kernel(g.values(), y.values(), row_len(&y), out))?])
}

/// Each row less its largest element.
fn shifted(x: &Tensor) -> Tensor {
    if x.numel() == 0 { x.clone() } else { x.below(&x.max(Keep(-1))) }
}

fn shares(x: Tensor) -> Tensor {
    &x / x.sum(Keep(-1))
}

fn log_shares(logs: Tensor) -> Tensor {
    &logs - logs.exp().sum(Keep(-1)).log()
}
