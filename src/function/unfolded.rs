//! Steps towards primitives that do the same at every size, since they need compute nothing ahead of time but scalars.

use super::control::threading::{Gradients, threaded};
use super::folding::Folding;
use super::graph::{Graph, Node};
use super::tracer;
use crate::error::{Result, ensure};

impl Graph {
    /// The ops that one of its nodes decomposes into, with a parameter for each input. `None` if there are none.
    pub(crate) fn steps_of(&self, node: &Node) -> Result<Option<Graph>> {
        let Some(decomposition) = node.op.decomposition() else { return Ok(None) };
        let trace = || {
            let specs = self.specs_of(&node.inputs);
            let steps = tracer::trace_folding(Folding::OfScalars, specs, node.line, &mut |inputs| {
                decomposition(&inputs, &node.attrs)
            })?;
            let (given, inferred) = (steps.specs_of(&steps.outputs), self.output_specs_of(node));
            ensure!(given == inferred, "it gives {given:?}, but the op gives {inferred:?}");
            Ok(Some(steps))
        };
        trace().map_err(|error| error.context(format_args!("the decomposition of {}", self.name_of(node))))
    }

    /// The same graph with plain values in place of the variables that last for one call. If it `folds`, what is
    /// drawn from a generator of that kind becomes a constant.
    pub(crate) fn without_local_variables(self, folds: bool) -> Result<Graph> {
        let Some(node) = self.nodes.iter().find(|node| node.makes_variables()) else {
            return Ok(self);
        };
        let folding = if folds { Folding::Always } else { Folding::OfScalars };
        tracer::trace_folding(folding, self.parameter_specs(), node.line, &mut |arguments| {
            Ok(threaded(&self, arguments, &[], Gradients::Dropped)?.0)
        })
    }
}
