use super::{Addition, Backward, Contribution, Rules, Saves};
use crate::ops::matmul::*;
use crate::tensor::{Spec, Tensor};

pub(super) fn register(rules: &mut Rules) {
    // A right operand is often a transposed weight. It is kept for its own gradient too, which copies its layout.
    rules.add(&MATMUL, [Saves::input(1), Saves::INPUTS], product);
    rules.add(&LINEAR, [Saves::input(1), Saves::input(0), Saves::NOTHING], product);
    rules.add(&CONTRACT, [Saves::input(1), Saves::input(0), Saves::NOTHING], product);
}

/// The gradient for one factor is the same contraction, with `g` in that factor's place.
fn product(b: &mut Backward) -> Vec<Option<Contribution>> {
    let Equation { left, right, output } =
        Equation::of(b.op, b.input_spec(0).shape(), b.input_spec(1).shape(), b.attrs());
    let factor = |input: usize, own: &Labels, other: &Labels| {
        let equation = Equation { left: output.clone(), right: other.clone(), output: own.clone() };
        let is_transposed =
            b.inputs[input].held.value().is_some_and(|x| matches!(x.strides(), [.., 1, step] if *step > 1));
        contracted(equation, b.upstream(0).clone(), b.input(1 - input).conj(), is_transposed)
    };
    let mut gradients = vec![b.if_wanted(0, || factor(0, &left, &right)), b.if_wanted(1, || factor(1, &right, &left))];
    if b.input_count() == 3 {
        gradients.push(b.if_wanted(2, || b.upstream(0).clone().into_sum_to(b.input_spec(2).shape()).into()));
    }
    gradients
}

/// The contraction's kernel adds to the gradient so far as it goes, which saves a pass for each reuse of a weight.
fn contracted(mut equation: Equation, g: Tensor, other: Tensor, is_transposed: bool) -> Contribution {
    Contribution(Addition::Deferred(Box::new(move |total, spec: &Spec| {
        // An axis that only this factor has was summed away, and the gradient is the same all along it.
        let is_shared = |label| equation.left.contains(label) || equation.right.contains(label);
        if equation.output.iter().zip(spec.shape()).any(|(label, &size)| size != 1 && !is_shared(label)) {
            let gradient = equation.run(&g, &other, None)?.broadcast_to(spec.shape());
            return Ok(match total {
                Some(total) => total + gradient.widened(),
                None => gradient,
            });
        }
        if is_transposed && total.is_none() {
            equation.output.swap(spec.rank() - 2, spec.rank() - 1);
            return Ok(equation.run(&g, &other, None)?.t());
        }
        match total {
            Some(total) if total.dtype() != spec.dtype() => Ok(total + equation.run(&g, &other, None)?.widened()),
            total => equation.run(&g, &other, total),
        }
    })))
}
