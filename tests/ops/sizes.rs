//! Graphs that are traced at two sizes differ only in shapes.

use gradtape::function::{Function, Graph, OpenAxis, Value};
use gradtape::prelude::*;
use gradtape::{Attr, Spec};

use crate::results::{assert_close, results};
use crate::table::{Case, Round, for_each_case};

/// Longer than any other axis in the table.
const LENGTH: usize = 11;

/// Each node with its constants, and its attributes but for the integers, which hold shapes and positions.
fn outline(graph: &Graph) -> Vec<String> {
    let operand = |&value: &Value| match graph.as_constant(value) {
        Some(constant) => {
            let mut values = constant.cast(DType::C128).to_vec::<gradtape::Complex<f64>>();
            values.dedup();
            format!("{values:?}")
        }
        None => "_".to_owned(),
    };
    let is_setting = |attr: &(&str, &Attr)| matches!(attr.1, Attr::Float(_) | Attr::Bool(_) | Attr::String(_));
    let nodes = graph.nodes().iter().map(|node| {
        let settings = Vec::from_iter(node.attrs().iter().filter(is_setting));
        format!("{:?}{:?} {settings:?}", node.op(), Vec::from_iter(node.inputs().iter().map(operand)))
    });
    nodes.collect()
}

/// With its gradients, and every axis that is at least `LENGTH` long made three times as long as that.
fn assert_differs_only_in_shapes(case: &Case) {
    let [short, long] = [0, 2 * LENGTH].map(|more| {
        let sizes = |x: &Tensor| Vec::from_iter(x.shape().iter().map(|&it| if it >= LENGTH { it + more } else { it }));
        let specs: Vec<_> = case.inputs.iter().map(|x| Spec::new(sizes(x), x.dtype())).collect();
        outline(Function::trace(&specs, |inputs| results(case, inputs, 1, &mut Tensor::ones_like)).unwrap().graph())
    });
    short.iter().zip(&long).for_each(|(short, long)| assert_eq!(short, long));
    assert_eq!(short.len(), long.len());
}

#[test]
fn in_every_row() {
    for_each_case(&[Round::Long(LENGTH)], |row, case, _| {
        if !row.counts_results_by_size {
            assert_differs_only_in_shapes(case);
        }
    });
}

#[test]
fn every_row_can_leave_its_long_axis_open() {
    for_each_case(&[Round::Long(LENGTH)], |row, case, _| {
        let specs: Vec<_> = case.inputs.iter().map(|x| x.spec().clone()).collect();
        let places = specs.iter().enumerate().flat_map(|(at, spec)| (0..spec.rank()).map(move |axis| (at, axis)));
        let long = Vec::from_iter(places.filter(|&(at, axis)| specs[at].shape()[axis] >= LENGTH));
        let is_one_size = !long.is_empty() && long.iter().all(|&(at, axis)| specs[at].shape()[axis] == LENGTH);
        if is_one_size && !row.counts_results_by_size && !row.name.starts_with("device") {
            let axis = OpenAxis::new("long", LENGTH..=LENGTH + 3);
            let axis = long.iter().fold(axis, |open, &(at, axis)| open.at(at, axis));
            let all = |inputs: &[Tensor]| results(case, inputs, 1, &mut Tensor::cos);
            let open = Function::trace_open(&specs, &[axis], all).unwrap();
            assert_close(&open.call(&Vec::from_iter(&case.inputs)).unwrap(), &all(&case.inputs), 1e-9);
        }
    });
}

#[cfg(feature = "train")]
#[test]
fn in_the_layers() {
    use gradtape::nn::{BatchNorm, LayerNorm, Linear, TransformerBlock};

    let (rng, x) = (Rng::new(0), Tensor::zeros([LENGTH, 4, LENGTH + 1], DType::F32));
    let (batch_norm, layer_norm, linear) = (BatchNorm::new(4), LayerNorm::new(4), Linear::new(4, 4, &rng));
    let block = TransformerBlock::new(4, 2, 8, &rng);
    assert_differs_only_in_shapes(&crate::table::case([x], move |[x]| {
        let h = linear.forward(&batch_norm.forward(x, Mode::Train(&rng)).t()).dropout(0.1, &rng);
        let h = layer_norm.forward(&h);
        block.forward(&h, Mode::Train(&rng)).mean(..)
    }));
}
