//! What each kind of step gives with strong zeros.
//!
//! Only a NaN is ever replaced. Where the slope is finite, a result still depends on the zero that it came from, as
//! higher derivatives need. The masks are constants to every tape, so that a mended rule is still seen to be linear.

use crate::eager::facts::{AxisMap, Linearity};
use crate::eager::observers::Event;
use crate::eager::{Input, Op, execute, no_grad};
use crate::error::Result;
use crate::ops::Keep;
use crate::tensor::Tensor;

/// Takes the positions of the inputs that are derivatives.
type Way = fn(&Event, &[usize]) -> Result<Tensor>;

/// Whether the op multiplies this input by something that its other inputs decide.
pub(in crate::tape) fn applies_slope(op: &Op, input: usize) -> bool {
    match op.facts.linearity {
        Linearity::Product => input < 2,
        Linearity::In(linear) => input == linear,
        Linearity::None | Linearity::Joint | Linearity::AddsToFirst => false,
    }
}

pub(super) fn direct_way(op: &Op) -> Option<Way> {
    if op.as_pointwise().is_some() {
        Some(by_element)
    } else if op.facts.linearity == Linearity::Product {
        Some(by_term)
    } else if matches!(op.facts.axes, Some(AxisMap::Broadcasting(2))) {
        Some(by_matrix)
    } else {
        None
    }
}

fn by_element(event: &Event, derivatives: &[usize]) -> Result<Tensor> {
    let result = &event.outputs[0];
    let are_zero = derivatives.iter().map(|&at| Tensor::eq(&event.inputs[at], 0.0));
    let is_lost = no_grad(|| are_zero.reduce(|a, b| a.logical_or(b)).map(|zero| zero.logical_and(result.is_nan())));
    Ok(is_lost.map_or_else(|| result.clone(), |is_lost| is_lost.select(0.0, result)))
}

fn by_matrix(event: &Event, derivatives: &[usize]) -> Result<Tensor> {
    let (given, result) = (&event.inputs[derivatives[0]], &event.outputs[0]);
    let is_lost = no_grad(|| given.abs().sum(Keep([-2, -1])).eq(0.0).logical_and(result.is_nan()));
    Ok(is_lost.select(0.0, result))
}

/// A sum of products. The same op on indicators counts the terms in which a derivative that is not zero meets a factor
/// that is not finite. Where there is none, such factors can be left out.
fn by_term(event: &Event, derivatives: &[usize]) -> Result<Tensor> {
    let product = |mut inputs: Vec<Input>| -> Result<Tensor> {
        Ok(execute(event.op, &mut inputs, event.attrs, event.line)?.remove(0))
    };
    let (plain, mut finite) = (&event.outputs[0], event.inputs.iter().map(|x| Input::from(&**x)).collect::<Vec<_>>());
    for &at in derivatives {
        let factor = &*event.inputs[1 - at];
        finite[1 - at] = no_grad(|| factor.is_finite()).select(factor, 0.0).into();
    }
    let without = product(finite)?;
    let is_real = plain.dtype().is_real();

    let (is_spared, is_infinite, infinity) = no_grad(|| -> Result<_> {
        let (mut counts, mut signs) = (Vec::new(), Vec::new());
        for &at in derivatives {
            let (derivative, factor) = (event.inputs[at].widened(), event.inputs[1 - at].widened());
            let in_order =
                |a: Tensor, b: Tensor| if at == 0 { vec![a.into(), b.into()] } else { vec![b.into(), a.into()] };
            let indicator = |holds: Tensor| holds.cast(factor.dtype());
            counts.push(product(in_order(indicator(derivative.ne(0.0)), indicator(factor.is_finite().logical_not())))?);
            let sign_if_infinite = factor.abs().eq(f64::INFINITY).logical_and(is_real).select(factor.sign(), 0.0);
            signs.push(product(in_order(derivative.sign(), sign_if_infinite))?);
        }
        let (count, sign): (Tensor, Tensor) = (counts.iter().sum(), signs.iter().sum());
        let (count, sign) = (count.real(), sign.real());
        // Real, infinite terms of one sign give that infinity.
        let is_infinite = sign.abs().eq(&count).logical_and(plain.is_nan()).logical_and(without.is_finite());
        let infinity = sign.gt(0.0).select(f64::INFINITY, Tensor::scalar(f64::NEG_INFINITY, plain.dtype()));
        Ok((count.eq(0.0), is_infinite, infinity))
    })?;
    Ok(is_spared.select(without, is_infinite.select(infinity, plain)))
}

/// A fused op is worked out again in plain ops, which are mended in turn.
pub(super) fn by_decomposition(event: &Event) -> Result<Vec<Tensor>> {
    let on_complex = event.op.complex_formula(Some(event.inputs[0].dtype()));
    let Some(decomposition) = on_complex.or(event.op.decomposition()) else { return Ok(event.outputs.to_vec()) };
    let inputs: Vec<_> = event.inputs.iter().map(|x| (**x).clone()).collect();
    let pairs = event.outputs.iter().zip(decomposition(&inputs, event.attrs)?);
    Ok(pairs.map(|(fused, mended)| no_grad(|| fused.is_nan()).select(mended, fused)).collect())
}
