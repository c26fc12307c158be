use super::scans::previous;
use super::{Backward, Rules, Saves};
use crate::error::Result;
use crate::ops::Keep;
use crate::ops::reduce::*;
use crate::tensor::Tensor;

pub(super) fn register(rules: &mut Rules) {
    rules.add(&SUM, Saves::NOTHING, |b| Ok([spread(b, b.upstream(0))?]));
    // The output only shows whether the call was traced. With no elements, the share goes to none.
    rules.add(&MEAN, Saves::OUTPUTS, |b| {
        let (g, sizes) = (b.upstream(0), reduced_sizes(b.input_spec(0).shape(), b.attrs().ints("axes"))?);
        let count = b.output(0).count_of(if sizes.contains(&0) { &[] } else { &sizes }, g.dtype().widened());
        Ok([spread(b, &(g.widened() / count).into_dtype(g.dtype()))?])
    });
    for op in [&MAX, &MIN] {
        rules.add(op, Saves::INPUTS | Saves::OUTPUTS, |b| {
            let chosen = b.input(0).eq(with_reduced_axes(b, b.output(0))?);
            Ok([shared_among(b, &chosen, &with_reduced_axes(b, b.upstream(0))?)])
        });
    }
    rules.add(&PROD, Saves::INPUTS, |b| {
        // In f64, since a partial product may lie far outside the range of the result.
        let [g, x] = [b.upstream(0).clone(), b.input(0).conj()].map(Tensor::into_widest);
        Ok([(spread(b, &g)? * product_of_others(&x, b.attrs().ints("axes"))).into_dtype(b.input(0).dtype())])
    });
}

/// `g` in equal shares for the chosen elements of a reduction's input.
pub(super) fn shared_among(b: &Backward, chosen: &Tensor, g: &Tensor) -> Tensor {
    let ties = chosen.sum(Keep(b.attrs().ints("axes"))).cast(g.dtype().widened());
    // A NaN is equal to nothing, and then a share among none passes it on, unless `g` is a strong zero.
    let share = g.widened() / &ties;
    let [rest, share] = [ties.eq(0.0).select(&share, 0.0) * 0.0, share].map(|it| it.into_dtype(g.dtype()));
    chosen.select(share, rest)
}

/// For each element, the product of the others that it is reduced with. With no division, zeros are no special case.
fn product_of_others(x: &Tensor, axes: &[i64]) -> Tensor {
    let Some((&axis, rest)) = axes.split_first() else { return x.ones_like() };
    let before = |x: &Tensor| previous(x, 1.0, axis as isize).cumprod(axis as isize);
    let within_line = before(x) * before(&x.flip(axis)).flip(axis);
    if rest.is_empty() { within_line } else { within_line * product_of_others(&x.prod(Keep(axis)), rest) }
}

/// A tensor shaped like a reduction's output, made to broadcast against its input.
pub(super) fn with_reduced_axes(b: &Backward, reduced: &Tensor) -> Result<Tensor> {
    if b.attrs().bool("keep") || reduced.rank() == 0 {
        return Ok(reduced.clone());
    }
    Ok(reduced.reshape(&*reduced_shape(b.input_spec(0).shape(), b.attrs().ints("axes"), true)?))
}

fn spread(b: &Backward, reduced: &Tensor) -> Result<Tensor> {
    Ok(with_reduced_axes(b, reduced)?.broadcast_to(b.input_spec(0).shape()))
}
