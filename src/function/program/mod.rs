//! Turns graphs into pure programs, and runs them on the devices that compile. `docs/programs.md` is the guide.
//!
//! | file | its step |
//! |---|---|
//! | `target.rs` | decomposes a graph to what the device takes |
//! | `split.rs` | cuts it into pieces around what only the host can run |
//! | `pure.rs` | makes a piece's variables into parameters and results, and its checks into a status |
//! | `lower.rs` | writes that down as a `Program` |
//! | `piece.rs` | calls the program, and gives the variables their new values |
//! | `eager.rs` | does the same for a single op |

mod eager;
mod lower;
mod piece;
mod pure;
mod split;
mod target;

use std::sync::{Arc, OnceLock};

use super::Function;
use super::cache::Cache;
use super::graph::{Graph, Node};
use crate::device::{Device, Program};
use crate::eager::backend::owner;
use crate::eager::context::Stage;
use crate::eager::{Attrs, Input, Line, Scope, observers};
use crate::error::Result;
use crate::tensor::{Spec, Tensor};
use piece::Piece;
use target::Target;

/// What one function has been compiled to.
#[derive(Default)]
pub(super) struct Programs {
    /// For each device, a graph of pieces and of the nodes that the host runs.
    graphs: Cache<Device, Arc<Graph>>,
    /// The line to name if it keeps being compiled. A body of control flow has none.
    pub(super) line: OnceLock<Option<Line>>,
}

impl Programs {
    /// Runs the function's optimised `graph` on a device that compiles.
    pub(super) fn run(&self, graph: &Graph, device: &Device, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let make = || Ok((device.clone(), Arc::new(self.compile(graph, device)?)));
        self.graphs.get_or_make(|known| known == device, make)?.evaluate(
            arguments,
            &mut |node, inputs| match Piece::of(node) {
                Some(piece) => piece.run(inputs),
                None => run_on_host(node, inputs),
            },
        )
    }

    fn compile(&self, graph: &Graph, device: &Device) -> Result<Graph> {
        let _unseen = (observers::mute(), Scope::enter(None), Stage::FORWARD.enter());
        let (target, mut is_new) = (Target::for_graphs(device), false);
        let mut pieces = split::split(&target.decomposed(graph)?, &target, &mut |cut| {
            let piece = Piece::new(cut, &target, device)?;
            is_new |= piece.is_new();
            Ok(piece.into_attrs())
        })?;
        if let Some(line) = self.line.get().copied().flatten().filter(|_| is_new) {
            device.note_compilation(line);
        }
        // A result that tracing could work out, such as a gradient of zeros, belongs on the device like any other.
        let mut outputs = pieces.outputs.clone();
        for output in &mut outputs {
            if let Some(constant) = pieces.as_constant(*output).filter(|constant| !constant.is_opaque()) {
                *output = pieces.constant(&device.import(constant)?);
            }
        }
        Ok(pieces.returning(outputs))
    }
}

impl Function {
    /// What a device that lowers every primitive, and no fused op, would compile for arguments of these specs. There is
    /// one program unless something must run on the host. See `docs/programs.md`.
    ///
    /// ```
    /// use gradtape::prelude::*;
    ///
    /// let (total, x) = (Variable::new(Tensor::new(0.0)), Tensor::new([1.0, 2.0]));
    /// let add = function(|[x]| total.assign_add(x.mean(..)));
    /// let programs = add.trace([&x])?.programs(&[x.spec().clone()])?;
    /// println!("{}", programs[0]);
    /// assert_eq!(programs[0].donations(), [(1, 0)]); // the total's new value may take the place of its old one
    /// # Ok::<(), gradtape::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`call`](Self::call), and those of a decomposition.
    pub fn programs(&self, arguments: &[Spec]) -> Result<Vec<Program>> {
        let _unseen = (observers::mute(), Scope::enter(None), Stage::FORWARD.enter());
        let function = self.specialised(&arguments.iter().collect::<Vec<_>>())?;
        let mut programs = Vec::new();
        collect_programs(function.graph(), &mut programs)?;
        Ok(programs)
    }
}

/// Adds the programs of a graph, and then those of the bodies that the host runs.
fn collect_programs(graph: &Graph, programs: &mut Vec<Program>) -> Result<()> {
    let target = Target::PRIMITIVES;
    let pieces = split::split(&target.decomposed(graph)?, &target, &mut |cut| {
        let program = pure::routine(&cut.graph, &target)?.program;
        programs.extend(Some(program).filter(|program| !program.outputs().is_empty()));
        Ok(Attrs::new())
    })?;
    pieces.nodes.iter().flat_map(Node::bodies).try_for_each(|body| collect_programs(body.graph(), programs))
}

/// As for a piece, inputs in main memory join those that are on a device.
fn run_on_host(node: &Node, inputs: &mut [Input]) -> Result<Vec<Tensor>> {
    if let Some(device) = inputs.iter().find_map(|input| owner(input)).filter(|_| !node.op.is_portable()) {
        for input in inputs.iter_mut().filter(|input| !input.is_opaque()) {
            *input = Input::Owned(device.clone().adopt(Tensor::clone(input), node.line)?);
        }
    }
    node.replay(inputs)
}
