//! A finished graph, and what is known about it.

use std::any::Any;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use hashbrown::HashSet;

use super::graph::{Graph, Value};
use super::open::Opening;
use crate::eager::{Line, Op};
use crate::error::Result;
use crate::state::Variable;
use crate::tensor::{Identity, Tensor};

/// The type of the device that runs the built-in kernels.
pub(super) const CPU: &str = "CPU";

/// A float tensor from outside that went into a graph's constants, and the line that took it.
pub(super) type Frozen = (Identity, Line);

/// A [`Graph`] that can be called: traced from a closure, built by hand, or loaded from a file. Clones are cheap.
///
/// Under a tape, an accumulator, a guard or another trace, a call runs the graph's ops one by one, as they were
/// written, so its derivatives of every order and its errors are those of eager code. Otherwise it runs an optimised
/// copy, which is made at the first such call.
#[derive(Clone)]
pub struct Function(Arc<Inner>);

struct Inner {
    graph: Graph,
    frozen: Vec<Frozen>,
    variables: Vec<Variable>,
    /// Each op that it calls, at any depth, once.
    ops: Vec<&'static Op>,
    has_effects: bool,
    is_pure: bool,
    /// For the body of a loop that a tape has heard of, what its derivatives run in its place.
    replay: OnceLock<Function>,
    opening: OnceLock<Opening>,
    residents: Vec<Tensor>,
    derived: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl Function {
    pub(crate) fn new(graph: Graph, frozen: Vec<Frozen>) -> Self {
        let residents: Vec<_> = graph.constants().map(|it| it.1).filter(|it| it.is_opaque()).cloned().collect();
        let mut seen = HashSet::new();
        let variables = residents.iter().filter(|it| seen.insert(it.id())).filter_map(Variable::from_handle).collect();
        let mut ops = Vec::new();
        for node in &graph.nodes {
            for op in node.bodies().flat_map(|body| &body.0.ops).chain([&node.op]) {
                if !ops.contains(op) {
                    ops.push(*op);
                }
            }
        }
        let (replay, opening, derived) = Default::default();
        let (has_effects, is_pure) = (graph.has_effects(), graph.is_pure());
        Self(Arc::new(Inner {
            graph,
            frozen,
            variables,
            ops,
            has_effects,
            is_pure,
            replay,
            opening,
            residents,
            derived,
        }))
    }

    /// Another graph that holds the same captures.
    pub(super) fn with_graph(&self, graph: Graph) -> Self {
        Self::new(graph, self.0.frozen.clone())
    }

    /// The graph as it was written. If axes were left [open](Self::trace_open), it is that of their smallest sizes.
    pub fn graph(&self) -> &Graph {
        &self.0.graph
    }

    /// The variables that it reads or assigns. Those of a loaded function are its own.
    pub fn variables(&self) -> &[Variable] {
        &self.0.variables
    }

    pub(super) fn ops(&self) -> &[&'static Op] {
        &self.0.ops
    }

    pub(super) fn has_effects(&self) -> bool {
        self.0.has_effects
    }

    pub(super) fn is_pure(&self) -> bool {
        self.0.is_pure
    }

    pub(super) fn frozen(&self) -> &[Frozen] {
        &self.0.frozen
    }

    pub(super) fn replay(&self) -> Option<&Function> {
        self.0.replay.get()
    }

    pub(super) fn replayed_by(self, replay: Function) -> Self {
        self.0.replay.get_or_init(|| replay);
        self
    }

    pub(crate) fn opening(&self) -> Option<&Opening> {
        self.0.opening.get()
    }

    pub(super) fn with_opening(self, opening: Opening) -> Self {
        self.0.opening.get_or_init(|| opening);
        self
    }

    /// The constants and variables that a device holds, or may come to.
    pub(super) fn residents(&self) -> &[Tensor] {
        &self.0.residents
    }

    /// The one `T` that this function keeps, for a module to remember what it has worked out.
    pub(super) fn derived<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let mut derived = self.0.derived.lock().unwrap_or_else(PoisonError::into_inner);
        let known = derived.iter().find(|it| it.is::<T>()).and_then(|it| it.clone().downcast().ok());
        known.unwrap_or_else(|| {
            let new = Arc::<T>::default();
            derived.push(new.clone());
            new
        })
    }
}

impl Graph {
    /// Adds the nodes of another function, and returns its outputs.
    ///
    /// # Errors
    /// `InvalidArgument` if the arguments do not fit its parameters.
    pub fn call(&mut self, function: &Function, arguments: &[Value]) -> Result<Vec<Value>> {
        self.check_values(arguments)?;
        let specs = Vec::from_iter(arguments.iter().map(|&value| self.spec_of(value)));
        let sized = function.opening().map(|opening| opening.graph_for(function.graph(), &specs)).transpose()?;
        let graph = sized.as_ref().unwrap_or(function.graph());
        graph.check_arguments(&specs)?;
        self.splice(graph, arguments, &mut |_, _, _| Ok(None))
    }

    /// Makes the function that returns these values.
    ///
    /// # Errors
    /// `InvalidArgument` if one is not of this graph.
    pub fn finish(self, outputs: &[Value]) -> Result<Function> {
        self.check_values(outputs)?;
        Ok(Function::new(self.returning(outputs.to_vec()), Vec::new()))
    }
}
