//! What the op table lacks: control flow, lasting state, and a user's ops.

use gradtape::function::{cond, scan, while_loop};
use gradtape::prelude::*;
use gradtape::{Attrs, Result, run_op};

use crate::outcome::Body;
use crate::own_ops;

pub fn uniform<const N: usize>(seed: u64, shape: [usize; N]) -> Tensor {
    Rng::new(seed).uniform(shape, DType::F64) * 2.0 - 1.0
}

/// Each has a name, a maker of the program with fresh state, and the arguments of each call.
pub fn all() -> Vec<(&'static str, fn() -> Body, Vec<Vec<Tensor>>)> {
    let pairs = |points: &[[f64; 2]]| points.iter().map(|point| point.map(Tensor::new).to_vec()).collect::<Vec<_>>();
    let series = |steps| vec![vec![uniform(0, [steps, 2]), uniform(1, [2, 2])]];
    vec![
        ("cond", || Box::new(branches), pairs(&[[2.0, 0.5], [-2.0, 0.5], [1.0, -0.5]])),
        ("while_loop", || Box::new(growth), pairs(&[[0.1, 0.4], [3.0, 0.5]])),
        ("scan", || Box::new(network), series(3)),
        ("scan of no steps", || Box::new(network), series(0)),
        ("scan of scalars", || Box::new(swapping), vec![vec![uniform(2, [5]), Tensor::new(0.6)]]),
        ("nested control flow", || Box::new(nested), vec![vec![uniform(3, [2, 2]), Tensor::new(0.8)]]),
        ("mapped control flow", || Box::new(mapped), vec![vec![uniform(4, [3]), Tensor::new(0.7)]]),
        ("control flow with state", stateful, [5, 6].map(|seed| vec![uniform(seed, [4, 2])]).into()),
        ("a user's ops", || Box::new(own), vec![vec![uniform(7, [2])]]),
    ]
}

fn branches(arguments: &[Tensor]) -> Result<Vec<Tensor>> {
    let [x, y] = arguments else { unreachable!() };
    Ok(vec![cond(&y.gt(0.0), || cond(&x.gt(0.0), || x.sqrt() * y, || x.square()), || Ok(x.exp() * y.sin()))?])
}

fn growth(arguments: &[Tensor]) -> Result<Vec<Tensor>> {
    let [x, y] = arguments else { unreachable!() };
    let (x, count) =
        while_loop((x.clone(), Tensor::new(0)), |(x, _)| x.lt(2.0), |(x, n)| (x.square() * 0.1 + x + y, n + 1))?;
    Ok(vec![x.sin(), count])
}

fn network(arguments: &[Tensor]) -> Result<Vec<Tensor>> {
    let [xs, w] = arguments else { unreachable!() };
    let ((h, _), ys) = scan((w.sum(0), w.sum(1)), xs.clone(), |(h, old), x| (((h.matmul(w) + &x).tanh(), h), old * x))?;
    Ok(vec![h, ys])
}

fn swapping(arguments: &[Tensor]) -> Result<Vec<Tensor>> {
    let [xs, a] = arguments else { unreachable!() };
    let ((p, q), ps) =
        scan((a.clone(), a.cos()), xs.clone(), |(p, q), x| ((q, x.gt(0.0).select(p.sin() * a, &p * &x)), p))?;
    Ok(vec![p * q, ps])
}

fn nested(arguments: &[Tensor]) -> Result<Vec<Tensor>> {
    let [xs, a] = arguments else { unreachable!() };
    let step = |h: Tensor, x: Tensor| {
        let h = cond(&x.gt(0.0), || Ok((&h * &x).cos()), || while_loop(h.clone(), |h| h.gt(0.5), |h| h * a))?;
        Result::Ok((h, ()))
    };
    Ok(vec![scan(a.clone(), xs.clone(), |h, row| scan(h, row, step))?.0])
}

fn mapped(arguments: &[Tensor]) -> Result<Vec<Tensor>> {
    let [xs, a] = arguments else { unreachable!() };
    Ok(vec![vmap(xs.clone(), |x| cond(&x.gt(0.0), || x.sin() * a, || x.square()))?])
}

/// Its bodies read and change variables, and draw from a lasting generator and from one of their own.
fn stateful() -> Body {
    let (rng, w) = (Rng::new(5), Variable::new(uniform(0, [2])).named("w"));
    let count = Variable::buffer(Tensor::new(0)).named("count");
    let shift = Variable::new(Tensor::new(0.25)).frozen();
    Box::new(move |arguments| {
        let (h, ()) = scan(w.read(), arguments[0].clone(), |h, x| {
            cond(&x.sum(..).gt(0.0), || count.assign_add(1), || shift.assign(&shift * 0.5))?;
            let noise = Rng::new(1).uniform([2], DType::F64) + &shift;
            Result::Ok((((h + x) * &w).dropout(0.3, &rng).tanh() + noise, ()))
        })?;
        Ok(vec![while_loop(h, |_| rng.uniform([], DType::F64).lt(0.7), |h| (h * &w).sin())?])
    })
}

fn own(arguments: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut results = run_op("ScaleByAttributes", &[&arguments[0]], &own_ops::attributes())?;
    for op in &own_ops::CUBES {
        results.extend(op.run(&[&(&arguments[0] + results.len() as f64)], &Attrs::new())?);
    }
    Ok(results)
}
