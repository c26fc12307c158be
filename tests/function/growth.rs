//! The work of control flow, and of its derivatives, grows no faster than the job.

use gradtape::function::{Function, Graph, cond, scan, while_loop};
use gradtape::prelude::*;
use gradtape::{Profiler, Result};

use crate::{assert_close, normal};

/// The ops in the bodies of a graph's loops and branches, at any depth, that make a tensor of this shape.
fn makers_within(graph: &Graph, shape: &[Option<usize>], is_within: bool) -> Vec<&'static str> {
    let mut found = Vec::new();
    for node in graph.nodes() {
        let bodies: Vec<&Function> = node.attrs().iter().filter_map(|(name, _)| node.attrs().object(name)).collect();
        if is_within
            && bodies.is_empty()
            && node.op().name() != "Cast"
            && node.outputs().any(|value| graph.shape(value) == shape)
        {
            found.push(node.op().name());
        }
        found.extend(bodies.iter().flat_map(|body| makers_within(body.graph(), shape, true)));
    }
    found
}

#[test]
fn lookups_in_a_loop_add_their_rows_to_one_table() -> Result<()> {
    let (table, ids) = (normal(0, [50, 3]), Tensor::new([4i64, 9, 4, 30]));
    type Way = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let ways: [Way; 3] = [
        |table, ids| Ok(scan((), ids.clone(), |(), id| ((), table.take(id, 0).sin()))?.1),
        |table, ids| {
            let row = |id: Tensor| cond(&id.lt(20), || table.take(&id, 0).sin(), || Tensor::zeros([3], DType::F64));
            Ok(scan((), ids.clone(), |(), id| row(id).map(|row| ((), row)))?.1)
        },
        |table, ids| {
            let step = |(at, sum): (Tensor, Tensor)| (&at + 1, sum + table.take(ids.take(at, 0), 0).sin());
            Ok(while_loop((Tensor::new(0i64), table.at(0)), |(at, _)| at.lt(4), step)?.1)
        },
    ];
    for way in ways {
        let slope = function(|[table, ids]| grad(table, |table| way(table, ids)));
        assert_close(&slope.call([&table, &ids])?, &grad(&table, |table| way(table, &ids))?);
        assert_eq!(makers_within(slope.trace([&table, &ids])?.graph(), &[Some(50), Some(3)], false), ["TakeAdd"]);
    }
    Ok(())
}

#[test]
fn a_loop_keeps_no_copies_of_what_does_not_change() -> Result<()> {
    let (w, xs) = (Variable::new(normal(0, [5, 5])), normal(1, [7, 5]));
    let step = |h: Tensor, x: Tensor| ((h.matmul(w.read().t().tanh()) + x).tanh(), ());
    let slope = function(|[xs]| grad(&w, |_| Ok(scan(xs.at(0), xs.clone(), step)?.0)));
    assert!(!slope.trace([&xs])?.to_string().contains("[7, 5, 5]"));
    Ok(())
}

#[test]
fn a_mapped_branch_or_loop_runs_once_for_the_whole_batch() -> Result<()> {
    let each = |x: Tensor| {
        let x = cond(&x.gt(0.5), || x.sqrt(), || &x + 0.5)?;
        while_loop(x, |x| x.lt(4.0), |x| x.exp())
    };
    let count_ops = |size: usize, with_gradient: bool| {
        let (xs, profiler) = (Tensor::linspace(0.0, 1.0, size, DType::F64), Profiler::new());
        vmap(xs, |x| if with_gradient { grad(&x, |x| each(x.clone())) } else { each(x) })?;
        Result::<_>::Ok(profiler.finish().rows().iter().map(|row| row.kernels).sum::<usize>())
    };
    for with_gradient in [false, true] {
        assert_eq!(count_ops(8, with_gradient)?, count_ops(800, with_gradient)?);
    }
    Ok(())
}

#[test]
fn the_derivatives_of_a_while_loop_are_built_when_tracing() -> Result<()> {
    let grown = |x: &Tensor| while_loop(x.clone(), |x| x.lt(1000.0), |x| x.sin() * 0.01 + x + 1.0);
    let (slope, x) = (function(|[x]| hvp(x, x.ones_like(), grown)), Tensor::new(0.5));
    assert_close(&slope.call([&x])?, &hvp(&x, x.ones_like(), grown)?);
    let text = slope.trace([&x])?.to_string();
    assert!(text.contains("Cos") && !text.contains("Derivative"), "{text}");
    Ok(())
}

#[test]
fn a_loop_that_draws_has_a_gradient_that_needs_no_host() -> Result<()> {
    let slope = |rng: &Rng, x: &Tensor| {
        let step = |(at, y): (Tensor, Tensor)| (at + 1, y * (rng.uniform([], DType::F64) * 0.1 + 0.95));
        grad(x, |x| Ok(while_loop((Tensor::new(0), x.clone()), |(at, _)| at.lt(70), step)?.1))
    };
    let (rng, x) = (Rng::new(0), Tensor::new(0.5));
    let decomposed = function(|[x]| slope(&rng, x)).trace([&x])?.decomposed()?;
    assert_close(&decomposed.call(&[&x])?[0], &slope(&Rng::new(0), &x)?);
    let text = decomposed.to_string();
    assert!(!["Note", "Recall", "Sweeps"].iter().any(|name| text.contains(name)), "{text}");
    Ok(())
}
