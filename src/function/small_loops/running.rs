//! Keeps the register program of each loop with its body, and runs it on tensors.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::arrays::{Array, Place, address_of, format_of, in_rows};
use super::control::{Course, form_of};
use super::lowering::Lowering;
use crate::eager::context::Stage;
use crate::eager::observers::{self, Audience};
use crate::eager::{Attrs, Call, Flow, Line, Op, Scope, autocast};
use crate::function::access::Access;
use crate::function::bodies::{ScanForm, body};
use crate::function::cache::Cache;
use crate::function::definition::Function;
use crate::function::graph::{Graph, Node};
use crate::kernels::registers::RegisterProgram;
use crate::kernels::threads::parallel_ranges;
use crate::state::variable::VariableCell;
use crate::tensor::{Spec, Tensor};

/// The fewest lanes of a map that are worth a thread.
const FEWEST_LANES: usize = 64;

/// The outputs of a `Scan`, `While`, `Sweeps` or `Map`. `None`, with nothing changed, leaves it to the kernels.
pub(in crate::function) fn run(call: &Call) -> Option<Vec<Tensor>> {
    if Scope::is_active() || Audience::with_listeners().is_some() {
        return None;
    }
    let inputs = Vec::from_iter(call.inputs().map(Tensor::spec));
    SmallLoop::of(call.op, call.attrs, &inputs, call.outputs, call.line)?.run(call)
}

/// Whether [`run`] has a program for calls of this op, with inputs and outputs of these specs.
pub(in crate::function) fn takes(
    op: &'static Op,
    attrs: &Attrs,
    inputs: &[&Spec],
    outputs: &[Spec],
    line: Line,
) -> bool {
    SmallLoop::of(op, attrs, inputs, outputs, line).is_some()
}

/// What tells apart the loops that share a body. It fixes all their shapes, but for the length of a scan.
struct Shell {
    flow: Flow,
    form: Option<ScanForm>,
    condition: Option<Function>,
}

#[derive(Default)]
struct Programs(Cache<Shell, Option<Arc<SmallLoop>>>);

struct SmallLoop {
    /// It takes the address of each input, with the stride of its rows if it is scanned; that of each output and of each
    /// assigned variable's new value; and last the first position of a scan and its end.
    program: RegisterProgram,
    /// By input.
    accesses: Vec<Access>,
    scanned: Range<usize>,
    /// Whether its steps may run on several threads.
    is_map: bool,
    ops: Vec<&'static Op>,
    _tables: Vec<Tensor>,
}

impl SmallLoop {
    fn of(op: &'static Op, attrs: &Attrs, inputs: &[&Spec], outputs: &[Spec], line: Line) -> Option<Arc<Self>> {
        let (flow, function) = (op.composite()?.flow, body(attrs, "body").ok()?);
        let (form, condition) = (form_of(flow, attrs), attrs.object::<Function>("condition"));
        let identity = |function: &Function| std::ptr::from_ref(function.graph());
        // Such a body would keep itself alive.
        if condition.map(identity) == Some(identity(function)) {
            return None;
        }
        let fits = |it: &Shell| {
            (it.flow, it.form) == (flow, form) && it.condition.as_ref().map(identity) == condition.map(identity)
        };
        let make = || {
            let _unseen = (observers::mute(), Scope::enter(None), Stage::FORWARD.enter(), autocast::suspend());
            let mut graph = Graph::new();
            let inputs = Vec::from_iter(inputs.iter().map(|&spec| graph.push_parameter(spec.clone())));
            graph.push_inferred(Node::new(op, &inputs, attrs.clone(), line), outputs);
            Ok((Shell { flow, form, condition: condition.cloned() }, Self::new(&graph, form).map(Arc::new)))
        };
        function.derived::<Programs>().0.get_or_make(fits, make).ok()?
    }

    /// From a graph whose one node is the loop.
    fn new(graph: &Graph, form: Option<ScanForm>) -> Option<Self> {
        let (node, mut lowering) = (&graph.nodes[0], Lowering::new());
        let (accesses, is_map) = (node.accesses(), node.flow() == Some(Flow::Map));
        let fits = graph.specs.iter().all(|spec| format_of(spec.dtype()).is_some()) && cfg!(target_endian = "little");
        if !fits || is_map && (accesses.contains(&Access::Write) || !node.bodies().any(has_loops_of_any_length)) {
            return None;
        }

        let scanned = form.map_or(0..0, |form| form.carried..form.carried + form.scanned);
        let (mut inputs, mut assigned) = (Vec::new(), Vec::new());
        for (at, (spec, access)) in graph.parameter_specs().iter().zip(&accesses).enumerate() {
            let start = lowering.code.argument();
            let place = match access {
                _ if scanned.contains(&at) => Place::Rows { start, stride: lowering.code.argument() },
                Access::None => Place::Memory(start),
                Access::Read | Access::Write => {
                    assigned.extend((*access == Access::Write).then_some(lowering.variables.len()));
                    lowering.variables.push(Array::new(spec, Place::Memory(start)));
                    Place::Variable(lowering.variables.len() - 1)
                }
            };
            inputs.push(Array::new(spec, place));
        }
        let outputs = Vec::from_iter(node.outputs().map(|_| lowering.code.argument()));
        let new_values = Vec::from_iter(assigned.iter().map(|_| lowering.code.argument()));
        let [first, end] = [(); 2].map(|()| lowering.code.argument());

        let results = match form {
            Some(form) => {
                lowering.scan(node, &inputs, &Course { first, end, stacks: outputs[form.carried..].to_vec() })?
            }
            None => lowering.node(graph, node, &inputs)?,
        };
        let Lowering { mut code, variables, tables, ops, .. } = lowering;
        let variables = assigned.iter().map(|&number| &variables[number]);
        for (array, address) in results.iter().zip(outputs).chain(variables.zip(new_values)) {
            array.store(&mut code, address)?;
        }
        Some(Self { program: code.finish(), accesses, scanned, is_map, ops, _tables: tables })
    }

    fn run(&self, call: &Call) -> Option<Vec<Tensor>> {
        // A kernel may have been registered since the program was made.
        if !self.ops.iter().all(|op| op.runs_as_a_plain_kernel()) {
            return None;
        }
        let with = |access| (0..self.accesses.len()).filter(move |&at| self.accesses[at] == access);
        let (mut values, cell) = (Vec::from_iter(call.inputs().cloned()), |at| VariableCell::of(call.input(at)).ok());
        let mut handles = Vec::from_iter(with(Access::Read).chain(with(Access::Write)));
        handles.sort_unstable_by_key(|&at| call.input(at).id());
        if handles.windows(2).any(|pair| call.input(pair[0]).id() == call.input(pair[1]).id()) {
            return None;
        }
        // No variable is read while another is locked, and all are locked in one order, so threads cannot deadlock.
        for at in with(Access::Read) {
            values[at] = cell(at)?.get();
        }
        handles.retain(|&at| self.accesses[at] == Access::Write);
        let mut locks = handles.into_iter().map(|at| Some((at, cell(at)?.lock()))).collect::<Option<Vec<_>>>()?;
        locks.sort_unstable_by_key(|(at, _)| *at);
        locks.iter().for_each(|(at, value)| values[*at] = Tensor::clone(value));

        let specs = call.outputs.iter().chain(locks.iter().map(|(_, value)| value.spec()));
        let mut outputs = self.compute(values, &Vec::from_iter(specs))?;
        locks.iter_mut().zip(outputs.split_off(call.outputs.len())).for_each(|((_, value), new)| **value = new);
        Some(outputs)
    }

    fn compute(&self, mut inputs: Vec<Tensor>, specs: &[&Spec]) -> Option<Vec<Tensor>> {
        if inputs.iter().any(Tensor::is_opaque) {
            return None;
        }
        let mut arguments = Vec::new();
        for (at, input) in inputs.iter_mut().enumerate() {
            let (laid_out, stride) = match self.scanned.contains(&at) {
                true => in_rows(input).map(|(rows, stride)| (rows, Some(stride as u64)))?,
                false => (input.row_major().ok()?.into_owned(), None),
            };
            *input = laid_out;
            arguments.extend([address_of(input.as_ptr())].into_iter().chain(stride));
        }
        let mut outputs = specs.iter().map(|spec| Tensor::allocate(spec).ok()).collect::<Option<Vec<_>>>()?;
        arguments.extend(outputs.iter_mut().map(|output| address_of(output.as_mut_ptr())));

        let has_failed = AtomicBool::new(false);
        let run = |steps: Range<usize>| {
            // SAFETY: inference has matched the inputs and outputs to the body that the program was made from, and they
            // are laid out as it expects. The outputs are new, and each lane of a map writes only its own rows.
            if !unsafe { self.program.run(&[&arguments[..], &[steps.start as u64, steps.end as u64]].concat()) } {
                has_failed.store(true, Relaxed);
            }
        };
        let length = inputs[self.scanned.clone()].first().map_or(0, |x| x.shape()[0]);
        if self.is_map {
            parallel_ranges(length, FEWEST_LANES, &run)
        } else {
            run(0..length)
        }
        (!has_failed.into_inner()).then_some(outputs)
    }
}

/// Without one, the lanes of a map all do the same work, and the kernels do that faster.
fn has_loops_of_any_length(function: &Function) -> bool {
    function.ops().iter().any(|op| op.composite().is_some_and(|it| matches!(it.flow, Flow::While | Flow::Sweeps)))
}
