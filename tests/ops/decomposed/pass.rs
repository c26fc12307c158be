//! The pass itself: users' ops, lines, constants and refusals.

use gradtape::function::{Function, Graph, Primitive, cond, scan, while_loop};
use gradtape::prelude::*;
use gradtape::{Attrs, Op, Result, Spec};

use super::{assert_same, decomposed};

/// An op that triples its input.
const fn triple(name: &'static str) -> Op {
    Op::new(name, 1..=1, |x, _| Ok(vec![x[0].clone()]), |call| Ok(vec![call.input(0) * 3.0]))
}

fn calling(op: &'static Op) -> Result<Function> {
    Function::trace(&[Spec::new([2], DType::F64)], |x| op.run(&[&x[0]], &Attrs::new()))?.decomposed()
}

fn names(function: &Function) -> Vec<&str> {
    function.graph().nodes().iter().map(|node| node.op().name()).collect()
}

#[test]
fn an_op_of_the_users_is_decomposed_or_left_to_the_host() {
    static OPAQUE: Op = triple("Opaque");
    static OPEN: Op = triple("Open").with_decomposition(|x, _| Ok(vec![x[0].square() / &x[0] * 3.0]));
    assert_eq!(names(&calling(&OPAQUE).unwrap()), ["Opaque", "Decomposed"]);
    let function = calling(&OPEN).unwrap();
    assert_eq!(names(&function), ["Mul", "Div", "Mul", "Decomposed"]);
    assert_eq!(function.call(&[&Tensor::new([1.0, 2.0])]).unwrap(), [Tensor::new([3.0, 6.0])]);
}

#[test]
fn a_faulty_decomposition_is_an_error_that_names_its_op() {
    static ENDLESS: Op = triple("Endless").with_decomposition(|x, attrs| ENDLESS.run(&[&x[0].sin()], attrs));
    static MISSHAPEN: Op = triple("Misshapen").with_decomposition(|x, _| Ok(vec![x[0].sum(..)]));
    static CURIOUS: Op = triple("Curious").with_decomposition(|x, _| Ok(vec![&x[0] * x[0].sum(..).try_item::<f64>()?]));
    for (op, cause) in [(&ENDLESS, "never ends"), (&MISSHAPEN, "but the op gives"), (&CURIOUS, "symbolic")] {
        let error = calling(op).map(drop).unwrap_err();
        assert!(error.message().contains(op.name()) && error.message().contains(cause), "{error}");
    }
}

#[test]
fn bodies_are_decomposed_and_their_checks_fail_only_if_they_run() {
    for (x, index) in [(0.5, 1), (0.5, 7), (-0.5, 7)] {
        assert_same(&[Tensor::new([[x, 2.0], [x, 3.0]]), Tensor::new(index)], &|inputs| {
            let step = |total: Tensor, row: Tensor| {
                let term = cond(&row.at(0).gt(0.0), || row.take(&inputs[1], 0), || row.softmax(0).max(..)).unwrap();
                (while_loop(total + term, |it| it.lt(9.0), |it| it.softplus() * 2.0).unwrap(), row.gelu())
            };
            <[Tensor; 2]>::from(scan(Tensor::new(0.0), inputs[0].clone(), step).unwrap()).into()
        });
    }
}

#[test]
fn open_sizes_are_refused() {
    let mut graph = Graph::new();
    let x = graph.parameter([None], DType::F32);
    assert!(graph.finish(&[x]).unwrap().decomposed().map(drop).unwrap_err().message().contains("open sizes"));
}

#[test]
fn a_decomposed_function_refuses_derivatives_as_it_has_lost_its_cuts() {
    let x = Tensor::new(2.0);
    let function = decomposed(std::slice::from_ref(&x), &|x| vec![&x[0] * x[0].stop_gradient()]);
    let call = |x: &Tensor| Ok(function.call(&[x])?.remove(0) + x);
    for error in [grad(&x, call).map(drop), jvp(&x, &x, call).map(drop)].map(Result::unwrap_err) {
        assert!(error.message().contains("trace them first"), "{error}");
    }
}

#[cfg(feature = "io")]
#[test]
fn a_decomposed_function_is_not_saved_as_it_has_lost_its_cuts() {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("decomposed.safetensors");
    let error = decomposed(&[Tensor::new(2.0)], &|x| vec![x[0].sin()]).save(&path).unwrap_err();
    assert!(error.message().contains("save the one that it came from") && !path.exists(), "{error}");
}

/// A step with most kinds of layer, for inputs whose every size grows with `n`.
fn training_step(n: usize) -> Function {
    let inputs = [Tensor::ones([n, n], DType::F32), Tensor::zeros([n, n], DType::I64)];
    decomposed(&inputs, &|x| {
        let loss = |table: &Tensor| {
            let embedded = table.take(&x[1], 0).layer_norm(1.0, 0.0, 0.1).dropout(0.1, &Rng::new(0));
            let mixed = embedded.attention(&embedded, &embedded, AttentionOptions::new().causal(true));
            mixed.max_pool2d(gradtape::Pool::new(3).stride(1).padding(1)).cross_entropy(&x[1])
        };
        vec![grad(&x[0], loss).unwrap()]
    })
}

#[test]
fn a_graph_does_not_grow_with_its_sizes() {
    let [small, large] = [20, 40].map(training_step);
    assert_eq!(names(&small), names(&large));
    let graph = large.graph();
    for node in graph.nodes() {
        let largest = node.inputs().iter().filter_map(|&it| graph.as_constant(it)).map(Tensor::numel).max();
        assert!(largest <= Some(16), "{:?} takes a constant of {largest:?} elements", node.op());
    }
    let count =
        |test: fn(&Primitive) -> bool| graph.nodes().iter().filter_map(|it| graph.primitive(it)).filter(test).count();
    assert_eq!(count(|it| matches!(it, Primitive::TakeAdd { .. } | Primitive::ScatterAdd { .. })), 1);
    assert_eq!(count(|it| matches!(it, Primitive::Contract { .. })), 6, "the scores are computed once");
}

#[test]
fn indices_that_are_known_to_be_in_range_need_no_check() {
    let function = decomposed(&[Tensor::zeros([100], DType::F32)], &|x| vec![x[0].take(Tensor::new([0i64, 99, 3]), 0)]);
    assert_eq!(names(&function), ["TakeInRange", "Decomposed"]);
}
