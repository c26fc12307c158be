//! Functions that take a range of sizes.
//!
//! A closure reads shapes as plain numbers, so it is traced at many sizes. Whatever differs between the traces gets a
//! formula, and the result is checked against each trace that the formulas were not made from.

pub(crate) mod axes;
pub(crate) mod constants;
mod equivalence;
pub(crate) mod formula;
pub(crate) mod pattern;

use std::panic::Location;

use self::axes::OpenAxis;
use self::formula::Measures;
use self::pattern::Pattern;
use super::graph::Origin;
use super::skeleton::take_apart;
use super::tensors::Returned;
use super::tracer::{self, Body};
use super::{Function, Graph};
use crate::eager::observers::{self, Audience};
use crate::eager::{Line, Op, Scope, autocast};
use crate::error::{Result, ensure, error};
use crate::tensor::{Spec, Tensor};

/// How a function's graph, which is that of the smallest sizes, becomes that of any others.
pub(crate) struct Opening {
    pub(crate) axes: Vec<OpenAxis>,
    pub(crate) pattern: Pattern,
}

impl Function {
    /// As [`trace`](Self::trace), with some sizes of the parameters left open. The sizes that `parameters` has there
    /// do not matter. See [`Traced::trace_open`](super::Traced::trace_open).
    ///
    /// # Errors
    /// As for that.
    #[track_caller]
    pub fn trace_open<R: Returned>(
        parameters: &[Spec],
        axes: &[OpenAxis],
        mut body: impl FnMut(&[Tensor]) -> R,
    ) -> Result<Self> {
        trace_open(parameters, axes, Location::caller(), &mut |arguments| take_apart(body(&arguments), &mut None))
    }

    /// The same function with its sizes open.
    pub(crate) fn opened(self, opening: Opening) -> Result<Self> {
        axes::check(&opening.axes, &self.graph().parameter_specs())?;
        let graph = opening.graph_at(self.graph(), &opening.smallest())?;
        Ok(self.with_graph(graph).with_opening(opening))
    }

    /// Fails if something could differentiate a closure that was made for other sizes than those of this call.
    pub(super) fn check_closures(&self) -> Result<()> {
        let is_closure = |op: &&&Op| op.holds_rust_values() && op.composite().is_none() && op.facts.crossing.is_none();
        let is_heard = || (Audience::with_listeners().is_some() || tracer::is_tracing()) && !observers::in_no_grad();
        match self.opening().and_then(|_| self.ops().iter().find(is_closure)).filter(|_| is_heard()) {
            None => Ok(()),
            Some(op) => Err(error!(
                FailedPrecondition,
                "a function with open sizes holds the closure of a {op:?}, which may have read the sizes of one trace. \
                 Take the gradient within the function, or call it in `no_grad`"
            )),
        }
    }
}

impl Opening {
    fn smallest(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| *axis.range.start()).collect()
    }

    pub(crate) fn graph_at(&self, graph: &Graph, sizes: &[usize]) -> Result<Graph> {
        self.pattern.apply(graph, &mut sizes.iter().map(|&size| size as i64).collect())
    }

    pub(super) fn graph_for(&self, graph: &Graph, arguments: &[&Spec]) -> Result<Graph> {
        let count = graph.parameters.len();
        ensure!(arguments.len() == count, "the function takes {count} arguments, but got {}", arguments.len());
        let graph = self.graph_at(graph, &axes::sizes_of(&self.axes, arguments)?)?;
        graph.check_arguments(arguments).map(|()| graph)
    }
}

/// One trace, and the size of each open axis in it.
struct Sample {
    sizes: Vec<usize>,
    graph: Graph,
}

fn trace_open(parameters: &[Spec], axes: &[OpenAxis], line: Line, body: Body) -> Result<Function> {
    axes::check(axes, parameters)?;
    let (mut largest, mut samples) = (None, Vec::<Sample>::new());
    for sizes in axes::samples(axes) {
        let specs = axes::resized(parameters, axes, &sizes);
        let traced = specs
            .iter()
            .try_for_each(|it| it.byte_size().map(drop))
            .and_then(|()| Function::from_body(specs, line, body));
        let (function, _) =
            traced.map_err(|error| error.context(format_args!("with {}", axes::describe(axes, &sizes))))?;
        let mut graph = function.graph().clone();
        share_constants(&mut graph, largest.get_or_insert(function).graph());
        samples.push(Sample { sizes, graph });
    }
    let _unseen = (observers::mute(), Scope::enter(None), autocast::suspend());
    let is_alike = Vec::from_iter(samples.iter().map(|it| pattern::difference(&samples[0].graph, &it.graph).is_none()));
    let is_roomy =
        |(sample, &is_alike): (&Sample, _)| is_alike && !pattern::is_degenerate(&sample.graph, &samples[0].graph);
    let is_roomy = Vec::from_iter(samples.iter().zip(&is_alike).map(is_roomy));
    // A short range may have too few sizes without those at which an axis has one element.
    let opening = fit(axes, &samples, &is_roomy).or_else(|error| fit(axes, &samples, &is_alike).map_err(|_| error));
    let opening = opening.map_err(|error| error.context(format_args!("the closure traced at {line}")))?;
    largest.expect("there is a sample").opened(opening)
}

/// What a closure computes from its weights alone is kept once, and not for each trace.
fn share_constants(graph: &mut Graph, earlier: &Graph) {
    for pair in graph.origins.iter_mut().zip(&earlier.origins) {
        if let (Origin::Constant(own), Origin::Constant(known)) = pair
            && constants::is_identical(own, known)
        {
            *own = known.clone();
        }
    }
}

/// Fits the chosen samples, the first among them, and checks the rest.
fn fit(axes: &[OpenAxis], samples: &[Sample], is_chosen: &[bool]) -> Result<Opening> {
    let with_choice = |wanted| samples.iter().zip(is_chosen).filter(move |(_, is)| **is == wanted).map(|it| it.0);
    let (sizes, graphs): (Vec<_>, Vec<_>) = with_choice(true).map(|it| (&it.sizes[..], &it.graph)).unzip();
    let opening = Opening { axes: axes.to_vec(), pattern: Pattern::fit(&graphs, &mut Measures::new(&sizes))? };
    for Sample { sizes, graph } in with_choice(false) {
        let difference = match opening.graph_at(graphs[0], sizes) {
            Ok(fitted) if fitted.parameter_specs() == graph.parameter_specs() => {
                equivalence::difference(&fitted, graph)
            }
            Ok(_) => pattern::difference(graphs[0], graph).or(Some([graphs[0], graph].map(pattern::results_of))),
            Err(error) => Some(pattern::difference(graphs[0], graph).ok_or(error)?),
        };
        if let Some([expected, found]) = difference {
            return Err(error!(
                FailedPrecondition,
                "what it does depends on an open size. With {} it has {found}, where larger sizes have {expected}. \
                 Leave such sizes out of the range, and use `scan` in place of a Rust loop along an open axis",
                axes::describe(axes, sizes)
            ));
        }
    }
    Ok(opening)
}
