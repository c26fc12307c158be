//! The derivative of a function as one op. Traces do not make it, but stored graphs may hold it.

use crate::eager::{AttrType, Attrs, Composite, Flow, Op, define_ops};
use crate::error::{Result, ensure};
use crate::function::bodies::{body, infer_body};
use crate::function::prune::marked;
use crate::tape::{ForwardAccumulator, GradientTape, OrZeros, Seeded};
use crate::tensor::{Spec, Tensor};

define_ops!(
    /// `inputs` and `outputs` mark those of the function's that take part. The op takes the arguments and then a seed
    /// for each marked output, and gives a gradient for each marked input; with `forward`, it takes and gives tangents
    /// the other way round.
    static DERIVATIVE: Op = Op::new("Derivative", 0..=usize::MAX, infer, |call| {
        differentiate(&Vec::from_iter(call.inputs().cloned()), call.attrs)
    })
    .with_attrs(&[
        ("function", AttrType::Object),
        ("inputs", AttrType::Bools),
        ("outputs", AttrType::Bools),
        ("forward", AttrType::Bool),
    ])
    .with_decomposition(differentiate)
    .holding_functions(&Composite {
        flow: Flow::Derivative,
        call: |_, inputs, attrs, _| differentiate(&inputs, attrs),
        derivatives: &(),
    });
);

fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let (arguments, vectors) = inputs.split_at(attrs.bools("inputs").len().min(inputs.len()));
    let results = Vec::from_iter(marked(infer_body(attrs, "function", arguments)?, attrs.bools("outputs")));
    let arguments = Vec::from_iter(marked(arguments.iter().copied().cloned(), attrs.bools("inputs")));
    let (taken, made) = if attrs.bool("forward") { (arguments, results) } else { (results, arguments) };
    ensure!(taken.iter().eq(vectors.iter().copied()), "the inputs after the arguments must be {taken:?}");
    ensure!(taken.iter().chain(&made).all(|spec| spec.dtype().is_differentiable()), "only floats have derivatives");
    Ok(made)
}

fn differentiate(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (graph, chosen) = (body(attrs, "function")?.graph(), attrs.bools("inputs"));
    let (arguments, vectors) = inputs.split_at(graph.parameters.len());
    // Two arguments may be one tensor.
    let distinct =
        |(argument, &chosen): (&Tensor, &bool)| if chosen { argument.cast(argument.dtype()) } else { argument.clone() };
    let arguments: Vec<_> = arguments.iter().zip(chosen).map(distinct).collect();
    let sources = Vec::from_iter(marked(arguments.iter().cloned(), chosen));
    let results = || Result::<_>::Ok(Vec::from_iter(marked(graph.replay(arguments.clone())?, attrs.bools("outputs"))));
    if attrs.bool("forward") {
        let accumulator = ForwardAccumulator::new();
        accumulator.watch(&sources, vectors.to_vec());
        return accumulator.jvp(OrZeros(&results()?));
    }
    let tape = GradientTape::options().watch_variables(false).start();
    tape.watch(&sources);
    let results = results()?;
    tape.gradient(Vec::from_iter(results.iter().zip(vectors).map(|(y, seed)| Seeded(y, seed))), OrZeros(&sources))
}
