//! Functions that have no eager twin to be compared with: graphs built by hand, and whole training steps.

use gradtape::function::{Function, Graph, cond, scan, while_loop};
use gradtape::nn::{BatchNorm, Linear, Sequential};
use gradtape::optim::{Adam, AdamW, Optimizer, RmsProp, Schedule, Sgd};
use gradtape::prelude::*;
use gradtape::{Attrs, Result};

use crate::programs::uniform;

type Case = (&'static str, Function, Vec<Vec<Tensor>>);

pub fn all() -> Result<Vec<Case>> {
    Ok(vec![
        open_sizes()?,
        every_dtype()?,
        loop_step()?,
        step("a step of Sgd", |model| Sgd::new(model, 0.1).nesterov(0.9).weight_decay(0.01))?,
        step("a step of Adam", |model| Adam::new(model, 0.1).schedule(Schedule::cosine(9, 0.1).after_warm_up(2)))?,
        step("a step of AdamW", |model| AdamW::new(model, 0.1))?,
        step("a step of RmsProp", |model| RmsProp::new(model, 0.01).momentum(0.5))?,
    ])
}

fn open_sizes() -> Result<Case> {
    let (mut graph, none) = (Graph::new(), Attrs::new());
    let x = graph.parameter([None, Some(3)], DType::F64);
    let scale = graph.parameter([None, None], DType::F64);
    let handle = graph.variable(&Variable::new(uniform(0, [3, 2])).named("w"));
    let w = graph.add("ReadVariable", &[handle], &none)?[0];
    let product = graph.add("MatMul", &[x, w], &none)?;
    let hidden = graph.add("Tanh", &product, &none)?[0];
    let scaled = graph.add("Mul", &[hidden, scale], &none)?;
    let sums = graph.add("Sum", &scaled, &none.with("axes", [1]).with("keep", false))?;
    let calls = [(4, 2), (1, 1), (0, 2), (37, 1)]
        .map(|(rows, columns)| vec![uniform(1, [rows, 3]), uniform(2, [rows, columns])]);
    Ok(("open sizes", graph.finish(&sums)?, calls.into()))
}

/// Every dtype as an argument, a constant and an attribute, on numbers that all hold exactly; and a `no_grad`.
fn every_dtype() -> Result<Case> {
    let dtypes = [DType::Bool, DType::U8, DType::I32, DType::I64, DType::F16, DType::BF16, DType::F32, DType::F64];
    let arguments = dtypes.map(|dtype| Tensor::new([0.0, 1.0, 3.0]).cast(dtype)).to_vec();
    let function = Function::trace(&arguments.iter().map(|x| x.spec().clone()).collect::<Vec<_>>(), |xs| {
        let joined = xs.iter().map(|x| Tensor::concat(&[x, &Tensor::new([2.0]).cast(x.dtype())], 0));
        let cast = dtypes.map(|dtype| xs[2].cast(dtype));
        joined.chain(cast).chain([&xs[7] * no_grad(|| xs[7].square())]).collect::<Vec<_>>()
    })?;
    Ok(("every dtype", function, vec![arguments]))
}

/// A step that descends the gradient of control flow for a variable that its bodies read.
fn loop_step() -> Result<Case> {
    let (w, rng) = (Variable::new(uniform(0, [3])).named("w"), Rng::new(1));
    let step = function(|[xs]| {
        let tape = GradientTape::new();
        let (h, ()) = scan(uniform(2, [3]), xs.clone(), |h, x| ((h * &w + x.dropout(0.2, &rng)).tanh(), ()))?;
        let h = while_loop(h, |h| h.abs().sum(..).lt(5.0), |h| h * (w.read().square() + 1.5))?;
        let loss = cond(&h.sum(..).gt(0.0), || h.pad([[1, 0]], f64::NEG_INFINITY).max(..), || (&h * &w).sum(..))?;
        w.assign_sub(tape.gradient(&loss, &w)? * 0.01);
        Result::Ok(loss)
    });
    let calls: Vec<_> = (0..4).map(|seed| vec![uniform(seed, [4, 3])]).collect();
    Ok(("a step through control flow", step.trace([&calls[0][0]])?, calls))
}

/// It is saved after one step, so that the optimizer has state.
fn step<O: Optimizer>(name: &'static str, optimizer: fn(&Sequential) -> O) -> Result<Case> {
    let rng = Rng::new(0);
    let hidden = Sequential::new().layer(Linear::new(2, 2, &rng).without_bias()).layer(BatchNorm::new(2));
    let model = hidden.function(Tensor::tanh).layer(Linear::new(2, 1, &rng));
    let optimizer = optimizer(&model);
    let step = function(|[x]| {
        let tape = GradientTape::new();
        let loss = model.forward(x, Mode::Train(&rng)).mse(x.sum(Keep(1)));
        optimizer.step(&tape.gradient(&loss, &model)?);
        Result::Ok(loss)
    });
    let calls: Vec<_> = (0..3).map(|seed| vec![uniform(seed, [5, 2]).cast(DType::F32)]).collect();
    step.call([&calls[2][0]])?;
    Ok((name, step.trace([&calls[0][0]])?, calls))
}
