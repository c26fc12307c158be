//! Identities that hold for every value. So `x * 0`, `x - x` and `log(exp(x))` stay, for NaN and infinity, and
//! `x + 0` stays, since it turns -0 into 0 and so decides the sign of a later infinity.

use crate::eager::facts::Identity;
use crate::function::graph::{Graph, Node, Value};
use crate::tensor::{Spec, Tensor};

/// The values that a pure node's outputs equal, if there are any already. Otherwise it may make the node cheaper.
pub(super) fn reduce(graph: &mut Graph, node: &mut Node, specs: &[Spec]) -> Option<Vec<Value>> {
    if node.op.as_pointwise().is_some() {
        leave_broadcasting_to_op(graph, node, &specs[0]);
    }
    let are_alike = |values: &Vec<Value>| values.iter().map(|&value| graph.spec_of(value)).eq(specs);
    let identities = node.op.facts.identities.iter();
    identities.filter_map(|&identity| apply(graph, node, identity, specs.len())).find(are_alike)
}

/// The values that the outputs equal by one identity, provided that their specs do.
fn apply(graph: &Graph, node: &mut Node, identity: Identity, outputs: usize) -> Option<Vec<Value>> {
    let (op, &first) = (node.op, node.inputs.first()?);
    let call_before = || graph.producer(first).filter(|before| before.op == op);
    match identity {
        Identity::SameIfAlike => Some(node.inputs[..outputs].to_vec()),
        Identity::SameIf(holds) => holds(&node.attrs).then(|| vec![first]),
        Identity::Neutral { input, value } => {
            let constant = graph.as_constant(node.inputs[input]).and_then(uniform).filter(|it| it.dtype().is_real())?;
            (constant.to_f64s()[0].to_bits() == value.to_bits()).then(|| vec![node.inputs[1 - input]])
        }
        Identity::Involution => Some(vec![call_before()?.inputs[0]]),
        Identity::TakesBack(maker, input) => {
            Some(vec![graph.producer(first).filter(|it| it.op == maker)?.inputs[input]])
        }
        Identity::Composes(compose) => {
            let before = call_before()?;
            (node.inputs[0], node.attrs) = (before.inputs[0], compose(&before.attrs, &node.attrs));
            None
        }
        Identity::Broadcasts => None,
    }
}

/// Gives an elementwise op its inputs as they were before they were broadcast, as long as another has the full shape.
fn leave_broadcasting_to_op(graph: &mut Graph, node: &mut Node, output: &Spec) {
    let broadcasts = |node: &&Node| node.op.facts.identities.iter().any(|it| matches!(it, Identity::Broadcasts));
    for index in 0..node.inputs.len() {
        let (input, inputs) = (node.inputs[index], &node.inputs);
        if !(0..inputs.len()).any(|other| other != index && graph.spec_of(inputs[other]).shape() == output.shape()) {
            continue;
        }
        if let Some(broadcast) = graph.producer(input).filter(broadcasts) {
            node.inputs[index] = broadcast.inputs[0];
        } else if let Some(scalar) = graph.as_constant(input).filter(|it| it.rank() > 0).and_then(uniform) {
            node.inputs[index] = graph.constant(&scalar);
        }
    }
}

/// The scalar that a tensor repeats, if its strides show that it does.
fn uniform(tensor: &Tensor) -> Option<Tensor> {
    let repeats = tensor.shape().iter().zip(tensor.strides()).all(|(&size, &stride)| size == 1 || stride == 0);
    (repeats && tensor.numel() > 0 && !tensor.is_opaque()).then(|| tensor.view(&[], Default::default(), 0))
}
