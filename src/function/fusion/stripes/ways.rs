//! The ways in which a call's work divides into stripes.

use crate::eager::Op;
use crate::eager::facts::{CallSpec, Linearity, Share, Way};

/// Those that cut the outer axes come first.
pub(crate) fn stripe_ways(op: &Op, call: &CallSpec) -> Vec<Way> {
    let Some(axes) = op.facts.axes.filter(|_| op.runs_as_a_plain_kernel()) else { return Vec::new() };
    let mut ways = axes.ways(call);
    ways.retain(|way| !way.is_grouped);
    ways.extend(of_terms(op, call));
    ways
}

/// A linear op may take a sum term by term. Each stripe then runs it in full, so it must be cheap.
fn of_terms(op: &Op, call: &CallSpec) -> Option<Way> {
    let is_cheap = op.facts.view.is_the_rule() || op.as_pointwise().is_some();
    let keeps_size = matches!(call.outputs, [y] if call.inputs.iter().any(|x| x.numel() == y.numel()));
    (op.facts.linearity == Linearity::Joint && is_cheap && keeps_size)
        .then(|| Way::new(&vec![Share::Term; call.inputs.len()], &[Share::Term]))
}
