//! Checks the fields `vjp`, `jvp` and `hvp`.

use gradtape::Result;
use gradtape::prelude::*;

use crate::Outcome;
use crate::case::{Case, Tensors};
use crate::ways::Way;

pub type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>;
type Mode = fn(&Tensors, &Tensors, &dyn Fn() -> Result<Tensors>) -> Result<Tensors>;

pub fn check(case: &Case, way: Way, inputs: &[Tensor], function: Function) -> Outcome {
    let prepared = |name| -> Outcome<Tensors> {
        Ok(case.field(name)?.iter().map(|x| x.as_ref().map(|x| way.prepare(x))).collect())
    };
    let compare = |name: &str, derivative: &dyn Fn(&[Tensor]) -> Result<Tensors>| {
        let got = way.evaluate(derivative, inputs).map_err(|error| format!("{name}: {error}"))?;
        way.compare(name, &got, case.field(name)?)
    };
    let sources =
        |inputs: &[Tensor]| inputs.iter().map(|x| x.dtype().is_float().then(|| x.clone())).collect::<Tensors>();
    let outputs = |inputs: &[Tensor]| Ok(function(inputs)?.into_iter().map(Some).collect());
    let vjp = |inputs: &[Tensor], seeds: &Tensors| pull(&sources(inputs), seeds, &|| outputs(inputs));
    if case.has("vjp") {
        let seeds = prepared("seeds")?;
        compare("vjp", &|inputs| vjp(inputs, &seeds))?;
    }
    if case.has("jvp") {
        let tangents = prepared("tangents")?;
        compare("jvp", &|inputs| push(&sources(inputs), &tangents, &|| outputs(inputs)))?;
    }
    if case.has("hvp") {
        let (seeds, tangents) = (prepared("seeds")?, prepared("tangents")?);
        for (mode, over_reverse) in [("reverse", pull as Mode), ("forward", push)] {
            compare("hvp", &|inputs| over_reverse(&sources(inputs), &tangents, &|| vjp(inputs, &seeds)))
                .map_err(|failure| format!("{mode} over reverse, {failure}"))?;
        }
    }
    Ok(())
}

/// The gradient for each source of what `function` returns, weighted by `seeds`.
pub fn pull(sources: &Tensors, seeds: &Tensors, function: &dyn Fn() -> Result<Tensors>) -> Result<Tensors> {
    let (tape, watched) = (GradientTape::new(), sources.iter().flatten().collect::<Vec<_>>());
    tape.watch(&watched);
    let outputs = function()?;
    let targets: Vec<_> =
        outputs.iter().zip(seeds).filter_map(|(y, g)| Some(Seeded(y.as_ref()?, g.as_ref()?))).collect();
    let mut gradients = tape.gradient(targets, OrZeros(&watched))?.into_iter();
    Ok(sources.iter().map(|source| source.as_ref().and_then(|_| gradients.next())).collect())
}

/// The tangent of each float that `function` returns.
pub fn push(sources: &Tensors, tangents: &Tensors, function: &dyn Fn() -> Result<Tensors>) -> Result<Tensors> {
    let forward = ForwardAccumulator::new();
    for (source, tangent) in sources.iter().zip(tangents).filter_map(|(x, t)| x.as_ref().zip(t.as_ref())) {
        forward.watch(source, tangent);
    }
    let tangent = |y: Option<Tensor>| y.filter(|y| y.dtype().is_float()).map(|y| forward.jvp(OrZeros(&y))).transpose();
    function()?.into_iter().map(tangent).collect()
}
