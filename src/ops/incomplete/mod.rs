//! The regularised incomplete gamma and beta functions.
//!
//! The usual series and continued fractions take more steps the larger a parameter is. These integrate the smaller
//! tail of the density over a fixed number of points instead. So one formula in plain ops serves the kernel, devices,
//! and derivatives of every order by the parameters.

pub(crate) mod beta;
pub(crate) mod gamma;
mod quadrature;

use self::beta::Beta;
use self::gamma::Gamma;
pub(crate) use self::quadrature::{exp_excess, log_peak, log_peak_slope};
use super::{Operand, identity, same_float};
use crate::eager::facts::{Autocast, AxisMap, View};
use crate::eager::{Attrs, Op, attrs, define_ops, run};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Spec, Tensor, layout};

/// So many elements, with all their points, fit in a cache.
const PIECE: usize = 512;

macro_rules! incomplete {
    ($name:literal, $arity:literal, $formula:expr) => {
        Op::new($name, $arity..=$arity, infer, |call| {
            Ok(vec![in_pieces(&Vec::from_iter(call.inputs()), $formula).into_dtype(call.outputs[0].dtype())])
        })
        .with_axes(AxisMap::Broadcasting(0))
        .with_symmetric_jacobian()
        .with_autocast(Autocast::Full)
        .with_decomposition(|x, _| Ok(vec![in_pieces(&Vec::from_iter(x), $formula).into_dtype(x[0].dtype())]))
    };
}

define_ops!(
    pub(crate) static GAMMAINC: Op = incomplete!("GammaInc", 2, |x| Gamma::new(&x[0], &x[1]).lower());
    pub(crate) static GAMMAINCC: Op = incomplete!("GammaIncC", 2, |x| Gamma::new(&x[0], &x[1]).upper());
    pub(crate) static BETAINC: Op = incomplete!("BetaInc", 3, |x| Beta::new(&x[0], &x[1], &x[2]).lower());

    /// Passes on the logarithm of a gamma variable, which moves with the second input, its concentration, so as to
    /// stay at the same quantile.
    pub(crate) static LOG_GAMMA_DRAW: Op = Op::new("LogGammaDraw", 2..=2, infer_draw, identity)
        .with_axes(AxisMap::Leading(0))
        .with_symmetric_jacobian()
        .with_view(View::WHOLE)
        .with_decomposition(|x, _| Ok(vec![x[0].clone()]));
);

impl Tensor {
    /// The regularised lower incomplete gamma function `P(a, x)`, where `a` is this tensor. It is NaN if either is
    /// negative, and has every derivative by both.
    ///
    /// ```
    /// # use gradtape::prelude::*;
    /// let p = Tensor::new(1.0).gammainc(2.0).item::<f64>();
    /// assert!((p - (1.0 - (-2f64).exp())).abs() < 1e-14);
    /// ```
    #[track_caller]
    pub fn gammainc(&self, x: impl Operand) -> Tensor {
        run(&GAMMAINC, [self.into(), x.into_input(self.dtype())], attrs!())
    }

    /// One less [`gammainc`](Self::gammainc), accurate far into the tail.
    #[track_caller]
    pub fn gammaincc(&self, x: impl Operand) -> Tensor {
        run(&GAMMAINCC, [self.into(), x.into_input(self.dtype())], attrs!())
    }

    /// The regularised incomplete beta function `Iₓ(a, b)`, where `a` is this tensor. It is NaN if `a` or `b` is
    /// negative or `x` is outside 0 to 1, and has every derivative by all three.
    #[track_caller]
    pub fn betainc(&self, b: impl Operand, x: impl Operand) -> Tensor {
        run(&BETAINC, [self.into(), b.into_input(self.dtype()), x.into_input(self.dtype())], attrs!())
    }
}

fn common_spec(inputs: &[&Spec]) -> Result<Spec> {
    let widen = |spec: Spec, other: &&Spec| Ok(spec.with_shape(layout::broadcast_shapes(spec.shape(), other.shape())?));
    inputs.iter().try_fold(inputs[0].clone(), widen)
}

fn infer(inputs: &[&Spec], _: &Attrs) -> Result<Vec<Spec>> {
    same_float(inputs)?;
    Ok(vec![common_spec(inputs)?])
}

fn infer_draw(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    ensure!(inputs[0].shape() == inputs[1].shape(), "the shapes differ");
    infer(inputs, attrs)
}

/// An elementwise `formula` of inputs that broadcast. It is given them in f64, with a last axis of size 1 along which
/// to spread its points, and keeps that axis. In main memory it runs on a few elements at a time.
pub(crate) fn in_pieces(inputs: &[&Tensor], formula: fn(&[Tensor]) -> Tensor) -> Tensor {
    let spec = common_spec(&Vec::from_iter(inputs.iter().map(|x| x.spec()))).expect("inference accepted the shapes");
    let whole = |x: &&Tensor| x.cast(DType::F64).broadcast_to(spec.shape()).unsqueeze(-1);
    let (inputs, count) = (Vec::from_iter(inputs.iter().map(whole)), spec.numel().div_ceil(PIECE));
    if count <= 1 || inputs.iter().any(Tensor::is_opaque) {
        return formula(&inputs).squeeze(-1);
    }
    let pieces = Vec::from_iter(inputs.iter().map(|x| x.reshape([-1, 1]).chunk(count, 0)));
    let results = (0..count).map(|at| formula(&Vec::from_iter(pieces.iter().map(|of_input| of_input[at].clone()))));
    Tensor::concat(&Vec::from_iter(results), 0).reshape(spec.shape())
}
