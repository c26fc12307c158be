//! The rewriting of a graph before it runs.
//!
//! An optimised graph is never seen by a tape, so passes need keep only values and effects, and not cuts.

mod algebra;
mod branches;
pub(super) mod decompose;
mod narrowing;
mod simplify;

use std::sync::{Arc, PoisonError, RwLock};

use super::folding::Folding;
use super::graph::{Graph, Node};
use crate::error::{Result, ensure, error};

/// A rewriting of graphs, for [`register_pass`].
///
/// ```
/// use gradtape::function::{Graph, Pass, register_pass};
/// use gradtape::{Attrs, Result, prelude::*};
///
/// /// Turns `log(softmax(x))` into one op that cannot underflow.
/// struct StableLog;
///
/// impl Pass for StableLog {
///     fn name(&self) -> &str {
///         "stable log"
///     }
///
///     fn run(&self, graph: &Graph) -> Result<Graph> {
///         graph.rewrite(|new, node, inputs| {
///             let softmax = inputs.first().and_then(|&x| new.producer(x)).filter(|it| it.op().name() == "Softmax");
///             let logits = softmax.filter(|_| node.op().name() == "Log").map(|it| it.inputs()[0]);
///             logits.map(|x| new.add("LogSoftmax", &[x], &Attrs::new())).transpose()
///         })
///     }
/// }
///
/// register_pass("CPU", StableLog)?;
/// let y = function(|[x]| x.softmax(-1).log()).call([&Tensor::new([0.0, 1000.0])])?;
/// assert_eq!(y, Tensor::new([-1000.0, 0.0]));
/// # Ok::<(), gradtape::Error>(())
/// ```
pub trait Pass: Send + Sync + 'static {
    /// What errors call it.
    fn name(&self) -> &str;

    /// A graph with the same parameters, results and effects. Every shape in `graph` is known. Nodes that are left
    /// unused are dropped afterwards.
    ///
    /// # Errors
    /// Any error fails the call for which the graph was being optimised.
    fn run(&self, graph: &Graph) -> Result<Graph>;
}

/// Each with its device type.
static PASSES: RwLock<Vec<(String, Arc<dyn Pass>)>> = RwLock::new(Vec::new());

/// Runs `pass` on every graph that is optimised from now on for this type of device, such as `CPU`. Passes run in the
/// order of registration, after the built-in clean-up and before fusion, and each one's result is verified.
///
/// # Errors
/// `AlreadyExists` if the device type has a pass of this name.
pub fn register_pass(device_type: &str, pass: impl Pass) -> Result<()> {
    let (device_type, mut passes) =
        (device_type.to_uppercase(), PASSES.write().unwrap_or_else(PoisonError::into_inner));
    if passes.iter().any(|other| other.0 == device_type && other.1.name() == pass.name()) {
        return Err(error!(AlreadyExists, "there is already a pass `{}` for {device_type}", pass.name()));
    }
    passes.push((device_type, Arc::new(pass)));
    Ok(())
}

/// All the passes short of fusion. They expand each map, unless it `may_stay`.
pub(super) fn optimize(original: &Graph, device_type: &str, may_stay: &dyn Fn(&Node) -> bool) -> Result<Graph> {
    let mut graph =
        simplify::simplify(branches::expanded(original, may_stay)?.as_ref().unwrap_or(original), Folding::Always)?;
    if let Some(hoisted) = narrowing::hoisted(&graph)? {
        graph = simplify::simplify(&hoisted, Folding::Always)?;
    }
    if device_type == "CPU" {
        graph = branches::flattened(graph)?;
    }
    debug_assert_eq!(verify(&graph, original), Ok(()));
    let passes = PASSES.read().unwrap_or_else(PoisonError::into_inner).clone();
    for (_, pass) in passes.iter().filter(|pass| pass.0 == device_type) {
        let checked = pass.run(&graph).and_then(|new| verify(&new, original).map(|()| new));
        graph = checked.map_err(|error| error.context(format_args!("the pass `{}`", pass.name())))?.pruned()?;
    }
    Ok(graph)
}

/// Checks that a graph can stand in for `original`, and that every node has the outputs that its op would infer.
pub(super) fn verify(graph: &Graph, original: &Graph) -> Result<()> {
    let (now, was) = (graph.parameter_specs(), original.parameter_specs());
    ensure!(now == was, "it changed the parameters from {was:?} to {now:?}");
    let (now, was) = (graph.specs_of(&graph.outputs), original.specs_of(&original.outputs));
    ensure!(now == was, "it changed the results from {was:?} to {now:?}");
    for node in &graph.nodes {
        let (inferred, held) = (graph.infer(node)?, graph.output_specs_of(node));
        ensure!(inferred == held, "{} makes {inferred:?}, but the graph holds {held:?}", graph.name_of(node));
    }
    Ok(())
}
