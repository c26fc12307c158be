//! What a user's op can state in its definition, and the names that it may take.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gradtape::device::{Device, DeviceCall, register_kernel};
use gradtape::function::{Function, Graph, scan};
use gradtape::prelude::*;
use gradtape::{AttrType, Attrs, Op, Result, Saves, Spec, find_op, list_ops, register_gradient, register_op, run_op};

use crate::{assert_all_close, assert_close, assert_mentions, line_at, normal, op_names};

const fn cube(name: &'static str) -> Op {
    Op::new(name, 1..=1, |inputs, _| Ok(vec![inputs[0].clone()]), |call| Ok(vec![call.input(0).pow(3.0)]))
}

#[track_caller]
fn run(op: &'static Op, inputs: &[&Tensor]) -> Result<Tensor> {
    Ok(op.run(inputs, &Attrs::new())?.remove(0))
}

#[test]
fn a_batching_rule_takes_the_place_of_the_loop_unless_it_declines() -> Result<()> {
    static TIMES: Op =
        Op::new("Times", 2..=2, |x, _| Ok(vec![x[0].clone()]), |call| Ok(vec![call.input(0) * call.input(1)]))
            .with_batching(|batch| match batch.is_shared(0) {
                true => Ok(None),
                false => TIMES.run(&Vec::from_iter(batch.inputs()), batch.attrs()).map(Some),
            });
    register_gradient(&TIMES, Saves::INPUTS, |b| {
        [b.upstream(0) * b.input(1), (b.upstream(0) * b.input(0)).sum_to(b.input(1).shape())]
    })?;
    let (xs, w) = (normal(0, [4, 3]), normal(1, [3]));
    let ruled = function(|[xs, w]| vmap(xs.clone(), |x| run(&TIMES, &[&x, w])));
    let declined = function(|[xs, w]| vmap(xs.clone(), |x| run(&TIMES, &[w, &x])));
    assert_eq!(op_names(ruled.trace([&xs, &w])?.graph()), ["Times"]);
    assert!(op_names(declined.trace([&xs, &w])?.graph()).contains(&"Scan"));
    assert_all_close(&[ruled.call([&xs, &w])?, declined.call([&xs, &w])?], &[&xs * &w, &xs * &w]);
    gradcheck([&xs, &w], |[xs, w]| vmap(xs.clone(), |x| run(&TIMES, &[&x, w])))
}

#[test]
fn a_tangent_rule_serves_every_order_with_no_gradient() -> Result<()> {
    static CUBE: Op = cube("CubeWithTangent")
        .with_tangent(|call| Ok(vec![call.tangents()[0].as_ref().map(|t| t * call.input(0).square() * 3.0)]));
    let slope = |x: &Tensor| {
        let forward = ForwardAccumulator::new();
        forward.watch(x, x.ones_like());
        forward.jvp(&run(&CUBE, &[x])?)
    };
    let x = Tensor::new([1.0, 2.0]);
    for got in [slope(&x)?, function(|[x]| slope(x)).call([&x])?, vmap(x.clone(), |x| slope(&x))?] {
        assert_eq!(got, Tensor::new([3.0, 12.0]));
    }
    let outer = ForwardAccumulator::new();
    outer.watch(&x, x.ones_like());
    assert_eq!(outer.jvp(&slope(&x)?)?, Tensor::new([6.0, 12.0]));
    Ok(())
}

#[test]
fn a_rule_that_returns_the_wrong_shape_is_named() {
    static WRONG: Op = cube("Wrong")
        .with_batching(|batch| Ok(Some(vec![batch.inputs()[0].sum(0)])))
        .with_tangent(|call| Ok(vec![Some(call.input(0).sum(..))]));
    let x = normal(0, [2, 3]);
    assert_mentions(vmap(x.clone(), |x| run(&WRONG, &[&x])).unwrap_err(), &["batching rule of Wrong", &line_at!(0)]);
    let forward = ForwardAccumulator::new();
    forward.watch(&x, x.ones_like());
    let error = run(&WRONG, &[&x]).and_then(|y| forward.jvp(&y)).unwrap_err();
    assert_mentions(error, &["tangent of Wrong", "f64[2, 3]", "f64[]"]);
}

#[test]
fn an_attribute_that_is_left_out_takes_its_default() -> Result<()> {
    static SHIFT: Op = Op::new(
        "ScaleAndShift",
        1..=1,
        |inputs, _| Ok(vec![inputs[0].clone()]),
        |call| Ok(vec![call.input(0) * call.attrs().float("scale") + call.attrs().float("shift")]),
    )
    .with_attrs(&[("scale", AttrType::Float), ("shift", AttrType::Float)])
    .with_defaults(|| Attrs::new().with("shift", 10.0));
    register_op(&SHIFT)?;
    let (x, scale) = (Tensor::new(1.0), Attrs::new().with("scale", 2.0));
    assert_eq!(run_op("ScaleAndShift", &[&x], &scale)?, [Tensor::new(12.0)]);
    assert_eq!(run_op("ScaleAndShift", &[&x], &scale.clone().with("shift", 0.0))?, [Tensor::new(2.0)]);
    assert_eq!(SHIFT.infer(&[x.spec()], &scale)?, [x.spec().clone()]);
    assert_mentions(SHIFT.run(&[&x], &Attrs::new()).unwrap_err(), &["`scale`", "missing"]);

    let mut graph = Graph::new();
    let parameter = graph.parameter([0usize; 0], DType::F64);
    let y = graph.add("ScaleAndShift", &[parameter], &scale)?;
    assert_eq!(graph.finish(&y)?.call(&[&x])?, [Tensor::new(12.0)]);

    // A function saved when the op had one attribute.
    #[cfg(feature = "io")]
    {
        static OLDER: Op = cube("ScaleAndShift").with_attrs(&[("scale", AttrType::Float)]);
        let path = crate::files::path("older");
        Function::trace(&[x.spec().clone()], |x| OLDER.run(&[&x[0]], &scale))?.save(&path)?;
        assert_eq!(Function::load(&path)?.call(&[&x])?, [Tensor::new(12.0)]);
    }
    Ok(())
}

#[test]
fn an_op_whose_shape_depends_on_data_runs_eagerly_and_is_refused_in_a_graph() -> Result<()> {
    fn positions(x: &Tensor) -> Tensor {
        Tensor::from(Vec::from_iter((0i64..).zip(x.to_vec::<f64>()).filter(|it| it.1 > 0.0).map(|it| it.0)))
    }
    static POSITIVES: Op = Op::new(
        "Positives",
        1..=1,
        |inputs, _| Ok(vec![inputs[0].clone()]),
        |call| Ok(vec![call.input(0).take(positions(call.input(0)), 0)]),
    )
    .with_data_dependent_shapes();
    register_op(&POSITIVES)?;
    register_gradient(&POSITIVES, Saves::INPUTS, |b| {
        [b.input(0).zeros_like().scatter_add(positions(b.input(0)), b.upstream(0), 0)]
    })?;
    let (x, want) = (Tensor::new([2.0, -1.0, 3.0]), Tensor::new([2.0, 3.0]));
    assert_eq!(run(&POSITIVES, &[&x])?, want);
    gradcheck([&x], |[x]| run(&POSITIVES, &[x]).map(|y| y.square()))?;
    let elsewhere = run(&POSITIVES, &[&x.to_device(&Device::cpu(1))])?;
    assert_eq!((elsewhere.device(), elsewhere.to_vec::<f64>()), (Device::cpu(1), vec![2.0, 3.0]));

    let refusal = function(|[x]| run(&POSITIVES, &[x])).call([&x]).unwrap_err();
    assert_mentions(&refusal, &["Positives", "depends on values", &line_at!(-1)]);
    assert_eq!(refusal.code(), Code::FailedPrecondition);
    assert_mentions(vmap(x.unsqueeze(0), |x| run(&POSITIVES, &[&x])).unwrap_err(), &["depends on values"]);
    let mut graph = Graph::new();
    let parameter = graph.parameter([3], DType::F64);
    assert_mentions(graph.add("Positives", &[parameter], &Attrs::new()).unwrap_err(), &["depends on values"]);
    // A constant's values are known while tracing.
    assert_eq!(function(|[y]| run(&POSITIVES, &[&x]).map(|it| it * y)).call([&Tensor::new(1.0)])?, want);
    Ok(())
}

#[test]
fn a_registered_name_shadows_any_op_that_the_first_release_did_not_list() -> Result<()> {
    static SCAN: Op = cube("Scan");
    static TANH: Op = cube("Tanh");
    let built_in = find_op("Scan")?;
    assert!(list_ops().contains(&built_in));
    register_op(&SCAN)?;
    assert_eq!(register_op(&SCAN).unwrap_err().code(), Code::AlreadyExists);
    assert_eq!(register_op(&TANH).unwrap_err().code(), Code::AlreadyExists);
    assert_eq!(Vec::from_iter(list_ops().into_iter().filter(|op| op.name() == "Scan")), [&SCAN]);

    let x = Tensor::new([1.0, 2.0]);
    let both = Function::trace(&[x.spec().clone()], |x| {
        let cubes = run_op("Scan", &[&x[0]], &Attrs::new())?.remove(0);
        Result::Ok(scan(Tensor::new(0.0), cubes, |total, x| (total + x, ()))?.0)
    })?;
    let by_name =
        both.graph().rewrite(|new, node, inputs| new.add(node.op().name(), inputs, node.attrs()).map(Some))?;
    assert_eq!(Vec::from_iter(by_name.nodes().iter().map(|node| node.op())), [&SCAN, built_in]);
    #[cfg(feature = "io")]
    {
        let path = crate::files::path("shadowed");
        both.save(&path)?;
        assert_eq!(Function::load(&path)?.call(&[&x])?, [Tensor::new(9.0)]);
        Function::trace(&[x.spec().clone()], |x| run(&TANH, &[&x[0]]))?.save(&path)?;
        assert_mentions(Function::load(&path).unwrap_err(), &["`Tanh`", "register_op"]);
    }
    Ok(())
}

#[test]
fn a_registered_kernel_stops_fusion_only_at_its_own_nodes() -> Result<()> {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let (x, body) = (normal(0, [50]), |x: &[Tensor]| (x[0].sin().exp() + 1.0).acosh().cos().square());
    let specs = [x.spec().clone()];
    let (early, want) = (Function::trace(&specs, body)?, body(std::slice::from_ref(&x)));
    assert_eq!(op_names(&early.optimized(&specs)?), ["Fused"]);
    let counting = |_: &(), call: &DeviceCall<Tensor>| {
        CALLS.fetch_add(usize::from(call.input(0).shape() == [50]), Relaxed);
        vec![call.input(0).acosh()]
    };
    register_kernel(find_op("Acosh")?, "CPU", DType::F64, |_| Ok(()), counting)?;
    let late = Function::trace(&specs, body)?;
    assert_eq!(op_names(&late.optimized(&specs)?), ["Fused", "Acosh", "Fused"]);
    for (calls, function) in [(1, early), (2, late)] {
        assert_close(&function.call(&[&x])?[0], &want);
        assert_eq!(CALLS.load(Relaxed), calls);
    }
    Ok(())
}

#[test]
fn a_fused_node_refuses_the_attributes_of_another() -> Result<()> {
    let node_of = |name: &str, specs: &[Spec], body: fn(&[Tensor]) -> Tensor| {
        let graph = Function::trace(specs, body).and_then(|function| function.optimized(specs)).unwrap();
        graph.nodes().iter().find(|node| node.op().name() == name).expect("it is fused").clone()
    };
    let chain = |dtype| node_of("Fused", &[Spec::new([4096], dtype)], |x| (&x[0] * &x[0]).square());
    let stem = |rows| {
        let specs = [Spec::new([rows, 8], DType::F64), Spec::new([8, 8], DType::F64)];
        node_of("Striped", &specs, |x| (0..6).fold(x[0].clone(), |h, _| h.matmul(&x[1])))
    };
    let (bytes, rows) = (Tensor::ones([4096], DType::U8), [normal(0, [4096, 8]), normal(1, [8, 8])]);
    for (node, other, inputs) in [(chain(DType::F64), chain(DType::U8), &[bytes][..]), (stem(8192), stem(4096), &rows)]
    {
        let inputs = Vec::from_iter(inputs);
        let swapped = node.attrs().clone().with("body", other.attrs().get("body").unwrap().clone());
        assert_mentions(node.op().run(&inputs, &swapped).unwrap_err(), &["of one node"]);
        assert_eq!(node.op().run(&inputs, node.attrs()).unwrap_err().code(), Code::InvalidArgument);
        assert_eq!(other.op().run(&inputs, other.attrs())?[0].spec(), inputs[0].spec());
    }
    Ok(())
}
