use super::{Backward, Rules, Saves};
use crate::eager::{Op, run_all};
use crate::error::Result;
use crate::ops::Keep;
use crate::ops::normalization::*;
use crate::tensor::Tensor;

pub(super) fn register(rules: &mut Rules) {
    let x_and_weight = Saves::input(0) | Saves::input(1);
    rules.add(&LAYER_NORM, x_and_weight, |b| fused(b, &LAYER_NORM_GRAD));
    rules.add(&RMS_NORM, x_and_weight, |b| fused(b, &RMS_NORM_GRAD));
    rules.add(&GROUP_NORM, x_and_weight, |b| fused(b, &GROUP_NORM_GRAD));
    rules.add(&BATCH_NORM, x_and_weight, batch_norm);
    for op in [&LAYER_NORM_GRAD, &RMS_NORM_GRAD, &GROUP_NORM_GRAD, &BATCH_NORM_GRAD] {
        rules.add(op, Saves::INPUTS, |b| second_order(b));
    }
}

fn fused(b: &Backward, op: &'static Op) -> Result<Vec<Tensor>> {
    let mut gradients =
        run_all(op, vec![b.upstream(0).into(), b.input(0).into(), b.input(1).into()], b.attrs().clone())?;
    gradients.truncate(b.input_count());
    Ok(gradients)
}

/// The mean and the variance seldom have gradients, and never pass any to the weight or the bias.
fn batch_norm(b: &mut Backward) -> Result<Vec<Option<Tensor>>> {
    let mut gradients = match b.try_upstream(0) {
        Some(_) => fused(b, &BATCH_NORM_GRAD)?.into_iter().map(Some).collect(),
        None => vec![None; 3],
    };
    if b.try_upstream(1).or(b.try_upstream(2)).is_some() {
        let (x, sets) = (b.input(0), Sets::of(&BATCH_NORM_GRAD, b, b.input(0).shape()));
        let (dmean, dvariance) = (sets.parameter(b.upstream(1)), sets.parameter(b.upstream(2)));
        let count = x.count_of(&[sets.shape[0], sets.shape[2]], dmean.dtype()).maximum(1.0);
        let mut dx = (dmean / &count).broadcast_to(&sets.shape);
        if b.try_upstream(2).is_some() {
            dx += dvariance * (4.0 / count) * sets.centre(&(sets.view(x) * 0.5));
        }
        let dx = dx.reshape(x.shape()).into_dtype(x.dtype());
        gradients[0] = Some(gradients[0].iter().fold(dx, |dx, through_y| dx + through_y));
    }
    Ok(gradients)
}

/// The fused op returns P(g w), Σ g x̂ and Σ g, where P, the Jacobian of x̂, is symmetric. Their gradients are u, v and c.
fn second_order(b: &Backward) -> [Option<Tensor>; 3] {
    let sets = Sets::of(b.op, b, b.input(1).shape());
    let [g, x, u] = [b.input(0), b.input(1), b.upstream(0)].map(|it| sets.view(it));
    let [w, v, c] = [b.input(2), b.upstream(1), b.upstream(2)].map(|it| sets.parameter(it));
    let (x_hat, scale) = sets.standardise(&x, b.attrs().float("eps"));
    let p = |h: &Tensor| (sets.centre(h) - &x_hat * sets.mean(h * &x_hat)) * &scale;
    let (h, pu) = (&g * &w, p(&u));

    let dg = || &w * &pu + &v * &x_hat + &c;
    let curvature = || &x_hat * sets.mean(&h * &pu) + &pu * sets.mean(&h * &x_hat) + p(&h) * sets.mean(&u * &x_hat);
    let dx = || p(&(&g * &v)) - curvature() * &scale;
    let dw = || (&g * &pu).sum_to(w.shape());
    let formulas: [&dyn Fn() -> Tensor; 3] = [&dg, &dx, &dw];
    [0, 1, 2].map(|i| b.if_wanted(i, || formulas[i]().reshape(b.input(i).shape()).into_dtype(b.input(i).dtype())))
}

/// A shape for the input in which each set that is normalised together spans `axes`, and one for the parameters.
struct Sets {
    shape: Vec<usize>,
    axes: &'static [i64],
    parameter_shape: Vec<usize>,
    centred: bool,
}

impl Sets {
    fn of(op: &Op, b: &Backward, shape: &[usize]) -> Self {
        let pixels = shape.iter().skip(2).product();
        let (shape, axes, parameter_shape): (_, &[i64], _) = if *op == BATCH_NORM_GRAD {
            (vec![shape[0], shape[1], pixels], &[0, 2], vec![shape[1], 1])
        } else if *op == GROUP_NORM_GRAD {
            let groups = b.attrs().int("groups") as usize;
            (vec![shape[0], groups, shape[1] / groups, pixels], &[2, 3], vec![groups, shape[1] / groups, 1])
        } else {
            (shape.to_vec(), &[-1], vec![shape[shape.len() - 1]])
        };
        Self { shape, axes, parameter_shape, centred: *op != RMS_NORM_GRAD }
    }

    fn view(&self, x: &Tensor) -> Tensor {
        x.widened().reshape(&self.shape)
    }

    fn parameter(&self, x: &Tensor) -> Tensor {
        x.widened().reshape(&self.parameter_shape)
    }

    fn mean(&self, x: Tensor) -> Tensor {
        x.mean(Keep(self.axes))
    }

    /// x̂, and what a deviation is multiplied by to give it.
    fn standardise(&self, x: &Tensor, eps: f64) -> (Tensor, Tensor) {
        let deviation = self.centre(x);
        let scale = (self.mean(deviation.square()) + eps).rsqrt();
        if x.numel() == 0 || scale.square().is_known_finite() && scale.recip().is_known_finite() {
            return (deviation * &scale, scale);
        }
        // A square may have overflowed or vanished, which it does not in units of the set's spread.
        let [high, low] = [x.stop_gradient().max(Keep(self.axes)), x.stop_gradient().min(Keep(self.axes))];
        let unit = if self.centred { high * 0.5 - low * 0.5 } else { high.maximum(-low) }.maximum(eps.sqrt());
        let deviation = self.centre(&(x * 0.5)) / &unit * 2.0;
        let scale = (self.mean(deviation.square()) + (eps.sqrt() / &unit).square()).rsqrt();
        (deviation * &scale, scale / unit)
    }

    /// The second subtraction removes the rounding of a mean that dwarfs the spread.
    fn centre(&self, x: &Tensor) -> Tensor {
        let once = |x: Tensor| &x - self.mean(x.clone());
        if self.centred { once(once(x.clone())) } else { x.clone() }
    }
}
