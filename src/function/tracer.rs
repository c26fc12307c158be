//! Runs a closure on symbolic tensors, and writes down the ops that reach the executor.

use std::any::Any;
use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use hashbrown::HashMap;

use super::access::Access;
use super::definition::Frozen;
use super::folding::Folding;
use super::graph::{Graph, Node, Origin, Value, Values};
use crate::device::Device;
use crate::eager::backend::{Backend, Remote};
use crate::eager::context::{Differentiated, Stage};
use crate::eager::observers::{self, Audience, Role};
use crate::eager::{Attrs, Call, Input, Line, Scope, autocast};
use crate::error::{Error, Result, error};
use crate::state::Variable;
use crate::state::variable::NEW_VARIABLE;
use crate::tensor::{Header, Spec, Tensor, TensorId, thread_number};

/// A closure from tensors to tensors, with its types erased.
pub(crate) type Body<'a> = &'a mut dyn FnMut(Vec<Tensor>) -> Result<Vec<Tensor>>;

/// What becomes of the variables and tracked tensors that a closure captures.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Captures {
    /// They are constants of the graph, which can then be kept and called again.
    Kept,
    /// They are further parameters, for a graph that is used once, where it stands.
    Lifted,
}

pub(super) struct Trace {
    pub(super) graph: Graph,
    /// The arguments for the parameters that were lifted.
    pub(super) lifted: Vec<Tensor>,
    pub(super) frozen: Vec<Frozen>,
    /// Each variable from outside that the closure used, even if no result depends on it.
    pub(super) variables: Vec<Variable>,
    /// Whether the closure made a variable that outlived it.
    has_survivors: bool,
}

/// What becomes of a variable that the closure makes, and that outlives it.
#[derive(Clone, Copy, PartialEq)]
enum Survivors {
    /// It was made once, for all calls.
    Shared,
    /// Each call makes its own.
    Local,
}

struct Tracer {
    captures: Captures,
    folding: Folding,
    line: Line,
    thread: u32,
    /// Ids rise on each thread, so what the closure makes comes after this one.
    start: TensorId,
    /// Observers with a lower epoch are outside the trace.
    epoch: u64,
    outside_pauses: u32,
    /// Whether a tape or an accumulator will see the ops of the graph, as soon as it is finished.
    is_observed: bool,
    /// `None` once the trace has ended.
    recording: Mutex<Option<Recording>>,
}

#[derive(Default)]
struct Recording {
    graph: Graph,
    /// The tensors from outside that have a value in the graph.
    known: HashMap<TensorId, Value>,
    /// Each is taken for a variable of the closure's own, until the end shows that it lives on.
    variables: Vec<(Variable, Value)>,
    lifted: Vec<Tensor>,
    frozen: Vec<Frozen>,
    /// The tensors of which the graph's constants are aliases.
    originals: Vec<(Tensor, Value)>,
}

struct Symbol {
    value: Value,
    /// The device that it will be on.
    destination: Option<Arc<dyn Backend>>,
    /// For a gradient that may be absent, whether it is there.
    flag: OnceLock<Tensor>,
}

/// Ends the trace, even if the closure panics.
struct Session(Arc<Tracer>);

impl Drop for Session {
    fn drop(&mut self) {
        let recording = self.0.lock().take();
        drop(recording);
    }
}

/// A variable that the closure makes and that outlives it may be one that it makes only once. A second run tells.
pub(super) fn trace(parameters: Vec<Spec>, captures: Captures, line: Line, body: Body) -> Result<Trace> {
    let mut trace = record(parameters.clone(), captures, Folding::Always, Survivors::Shared, line, body)?;
    if trace.has_survivors {
        let second = record(parameters, captures, Folding::Always, Survivors::Local, line, body)?;
        if second.has_survivors {
            trace = second;
        }
    }
    if captures == Captures::Lifted {
        refuse_tracked_captures(&trace.frozen)?;
    }
    Ok(Trace { graph: trace.graph.pruned()?, ..trace })
}

/// The graph of a closure that touches no variable but by its arguments, with nothing pruned.
pub(super) fn trace_whole(parameters: Vec<Spec>, line: Line, body: Body) -> Result<Graph> {
    let _own_ops = (Stage::FORWARD.enter(), autocast::suspend());
    let graph = record(parameters, Captures::Kept, Folding::Always, Survivors::Shared, line, body)?.graph;
    let outputs = graph.outputs.clone();
    Ok(graph.returning(outputs))
}

pub(super) fn trace_decomposition(parameters: Vec<Spec>, line: Line, body: Body) -> Result<Graph> {
    let _as_written = autocast::suspend();
    record(parameters, Captures::Kept, Folding::WithoutGrowth, Survivors::Shared, line, body)?.graph.pruned()
}

#[cfg(feature = "io")]
pub(super) fn trace_folding(folding: Folding, parameters: Vec<Spec>, line: Line, body: Body) -> Result<Graph> {
    record(parameters, Captures::Kept, folding, Survivors::Shared, line, body)?.graph.pruned()
}

fn record(
    parameters: Vec<Spec>,
    captures: Captures,
    folding: Folding,
    survivors: Survivors,
    line: Line,
    body: Body,
) -> Result<Trace> {
    let epoch = observers::next_epoch();
    let outside_pauses = observers::pauses_before(epoch);
    let mut recording = Recording::default();
    let values: Vec<_> = parameters.iter().map(|spec| recording.graph.push_parameter(spec.clone())).collect();
    let recording = Mutex::new(Some(recording));
    let (thread, is_observed) = (thread_number(), captures == Captures::Lifted && is_observed());
    let start = Tensor::new(false).id();
    let session = Session(Arc::new(Tracer {
        captures,
        folding,
        line,
        thread,
        start,
        epoch,
        outside_pauses,
        is_observed,
        recording,
    }));
    let tracer = &session.0;
    let arguments =
        values.into_iter().zip(parameters).map(|(value, spec)| tracer.symbolic(value, None, spec)).collect();
    let results = {
        let _isolated = (observers::isolate(), Scope::enter(Some(tracer.clone())));
        body(arguments)?
    };
    let mut recording = tracer.lock().take().expect("only the session ends a trace");
    let outputs = results.iter().map(|result| {
        recording.note_use(tracer, result, line);
        recording.value_of(tracer, result, line)
    });
    let outputs = outputs.collect::<Result<_>>()?;
    recording.finish(tracer, outputs, survivors)
}

/// Whether this thread's ops are being written down rather than run.
pub(crate) fn is_tracing() -> bool {
    Scope::current().is_some_and(|backend| as_tracer(&backend).is_some())
}

pub(super) fn is_symbolic(tensor: &Tensor) -> bool {
    symbol(tensor).is_some()
}

fn is_observed() -> bool {
    Audience::current().iter().flat_map(Audience::listening).any(|entry| entry.role != Role::Checker)
        || Scope::current().is_some_and(|backend| as_tracer(&backend).is_some_and(|outer| outer.is_observed))
}

/// The epoch of the newest observer, on any thread, that could be tracking a tensor, or 0.
pub(super) fn lineage(tensor: &Header) -> u64 {
    tensor.inherited_epoch.max(tensor.watched_epoch.load(Relaxed))
}

/// Fails if one of these captures is tracked here, and has the enclosing trace, if any, check them at each of its calls too.
pub(super) fn refuse_tracked_captures(frozen: &[Frozen]) -> Result<()> {
    let audience = Audience::current();
    for (identity, line) in frozen.iter().filter(|(identity, _)| identity.is_alive()) {
        if audience.iter().flat_map(Audience::listening).any(|entry| entry.observer.tracks(identity)) {
            return Err(captured_while_tracked(&identity.spec, line));
        }
    }
    if let Some(backend) = Scope::current().filter(|_| !observers::is_hiding())
        && let Some(tracer) = as_tracer(&backend)
        && let Some(recording) = &mut *tracer.lock()
    {
        recording.frozen.extend_from_slice(frozen);
    }
    Ok(())
}

fn captured_while_tracked(spec: &Spec, line: Line) -> Error {
    error!(
        FailedPrecondition,
        "a traced closure captures a tracked tensor ({spec}), and uses it at {line}. The trace holds it as a constant, \
         so its gradient would be lost: pass it as an argument, or use `stop_gradient` if it is meant as a constant"
    )
}

fn as_tracer(backend: &Arc<dyn Backend>) -> Option<&Tracer> {
    (&**backend as &dyn Any).downcast_ref()
}

fn symbol(tensor: &Tensor) -> Option<(&Tracer, Value)> {
    let remote = tensor.handle::<Remote>()?;
    Some((as_tracer(&remote.backend)?, remote.value.downcast_ref::<Symbol>()?.value))
}

impl Tracer {
    fn lock(&self) -> MutexGuard<'_, Option<Recording>> {
        self.recording.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn symbolic(self: &Arc<Self>, value: Value, destination: Option<Arc<dyn Backend>>, spec: Spec) -> Tensor {
        let symbol = Symbol { value, destination, flag: OnceLock::new() };
        Remote { value: Box::new(symbol), backend: self.clone() }.into_tensor(spec)
    }

    /// Whether the tensor has values that every call of the graph may rely on.
    fn is_constant(&self, tensor: &Tensor) -> bool {
        // Lineage counts too, since within `recompute` and `par_map` the tapes learn of a tensor only afterwards.
        let may_be_tracked = || {
            (self.is_observed && lineage(tensor.header()) > 0) || observers::tracked_before(self.epoch, tensor.header())
        };
        !(tensor.is_opaque()
            || self.is_from_another_thread(tensor)
            || (self.captures == Captures::Lifted && may_be_tracked()))
    }

    fn is_from_another_thread(&self, tensor: &Tensor) -> bool {
        tensor.header().inherited_epoch >= self.epoch && tensor.header().thread != self.thread
    }

    fn used_too_late(&self, line: Line) -> Error {
        error!(
            FailedPrecondition,
            "a symbolic tensor is used at {line}, after the end of its trace, which began at {}. \
             Return it from the closure, or assign it to a variable",
            self.line
        )
    }

    fn used_on_another_thread(&self, line: Line) -> Error {
        error!(
            FailedPrecondition,
            "the op at {line} involves work on another thread, which the trace that began at {} cannot follow",
            self.line
        )
    }
}

impl Backend for Tracer {
    fn execute(self: Arc<Self>, call: &mut Call) -> Result<Vec<Tensor>> {
        let (line, hidden) = (call.line, observers::is_hiding());
        let mut guard = self.lock();
        let Some(recording) = &mut *guard else { return Err(self.used_too_late(line)) };
        if thread_number() != self.thread {
            return Err(self.used_on_another_thread(line));
        }
        if observers::pauses_before(self.epoch) > self.outside_pauses {
            return Err(error!(
                FailedPrecondition,
                "at {line}, a traced closure has paused a tape from outside, which a trace cannot keep: use `no_grad`"
            ));
        }
        if !hidden && !call.op.makes_constants() && call.outputs.iter().any(|spec| spec.dtype().is_differentiable()) {
            call.inputs().for_each(|input| recording.note_use(&self, input, line));
        }
        // Work on constants is done now, so that the closure can read the results and make variables from them.
        let step_of = Differentiated::current();
        let mut node = Node { hidden, step_of, ..Node::new(call.op, &[], call.attrs.clone(), line) };
        let may_fold = || self.folding.allows(&call.inputs().map(Tensor::spec).collect::<Vec<_>>(), call.outputs);
        if call.inputs().all(|input| self.is_constant(input)) && node.is_pure() && may_fold() {
            drop(guard);
            if self.captures == Captures::Kept {
                return call.run_kernel();
            }
            // A branch may never be taken, so an op that fails in one is left to do so when it runs.
            let inputs = &mut Vec::from_iter(call.inputs().map(Input::Borrowed));
            if let Ok(outputs) = (Call { inputs, audience: None, ..*call }).run_kernel() {
                return Ok(outputs);
            }
            guard = self.lock();
        }
        let Some(recording) = &mut *guard else { return Err(self.used_too_late(line)) };
        call.op.check_traceable(line)?;
        node.inputs = call.inputs().map(|input| recording.value_of(&self, input, line)).collect::<Result<Values>>()?;
        let outputs = recording.graph.push_inferred(node, call.outputs).into_iter().zip(call.outputs).enumerate();
        Ok(outputs
            .map(|(index, (value, spec))| self.symbolic(value, Device::of_output(call, index), spec.clone()))
            .collect())
    }

    fn flag_cell<'a>(&self, tensor: &'a Tensor) -> Option<&'a OnceLock<Tensor>> {
        Some(&tensor.handle::<Remote>()?.value.downcast_ref::<Symbol>()?.flag)
    }

    fn note_watched(&self, tensor: &Tensor, line: Line) {
        if let Some(recording) = &mut *self.lock() {
            recording.note_use(self, tensor, line);
        }
    }

    fn is_tracer(&self) -> bool {
        true
    }

    fn symbol_for(self: Arc<Self>, constant: &Tensor, line: Line) -> Result<Option<Tensor>> {
        let Some(recording) = &mut *self.lock() else { return Err(self.used_too_late(line)) };
        let value = recording.graph.constant(constant);
        Ok(Some(self.symbolic(value, None, constant.spec().clone())))
    }

    fn destination(&self, tensor: &Tensor) -> Option<Arc<dyn Backend>> {
        tensor.handle::<Remote>()?.value.downcast_ref::<Symbol>()?.destination.clone()
    }

    fn fetch(&self, tensor: &Tensor) -> Result<Tensor> {
        let line = Location::caller();
        if self.lock().is_none() {
            return Err(self.used_too_late(line));
        }
        Err(error!(
            FailedPrecondition,
            "the value of a symbolic tensor ({}) is read at {line}, but it has none until the function runs. \
             Return the tensor, or branch on it with `cond`, `while_loop` or `select`",
            tensor.spec()
        ))
    }

    fn device(&self) -> String {
        Device::cpu(0).name()
    }

    fn summary(&self, tensor: &Tensor) -> Option<String> {
        Some(format!("<symbolic {}>", tensor.spec()))
    }
}

impl Recording {
    /// A tape may track a constant at some later call, which must then fail.
    fn note_use(&mut self, tracer: &Tracer, tensor: &Tensor, line: Line) {
        let is_plain = !is_symbolic(tensor) && Variable::from_handle(tensor).is_none();
        if is_plain
            && tensor.dtype().is_differentiable()
            && (tracer.captures == Captures::Kept || tracer.is_constant(tensor))
        {
            self.frozen.push((tensor.identity(), line));
        }
    }

    fn value_of(&mut self, tracer: &Tracer, tensor: &Tensor, line: Line) -> Result<Value> {
        match symbol(tensor) {
            Some((owner, value)) if std::ptr::eq(owner, tracer) => return Ok(value),
            Some((owner, _)) if owner.lock().is_none() => return Err(owner.used_too_late(line)),
            None if tracer.is_from_another_thread(tensor) => return Err(tracer.used_on_another_thread(line)),
            _ => {}
        }
        if let Some(&value) = self.known.get(&tensor.id()) {
            return Ok(value);
        }
        let value = match Variable::from_handle(tensor) {
            Some(variable) => {
                // What it starts from is filled in at the end, if it turns out to be local.
                let node = Node { hidden: true, ..Node::new(&NEW_VARIABLE, &[], Attrs::new(), line) };
                let value = self.graph.push_inferred(node, std::slice::from_ref(tensor.spec()))[0];
                self.variables.push((variable, value));
                value
            }
            // A tape on another thread must see the lineage in the results.
            None if tracer.captures == Captures::Lifted
                && (lineage(tensor.header()) > 0 || !tracer.is_constant(tensor)) =>
            {
                self.lifted.push(tensor.clone());
                self.graph.push_parameter(tensor.spec().clone())
            }
            None if is_symbolic(tensor) => {
                return Err(error!(
                    FailedPrecondition,
                    "a traced closure captures a symbolic tensor of an outer trace, and uses it at {line}: \
                     pass it as an argument"
                ));
            }
            None => {
                let value = self.graph.constant(tensor);
                self.originals.push((tensor.clone(), value));
                value
            }
        };
        self.known.insert(tensor.id(), value);
        Ok(value)
    }

    fn is_written(&self, handle: Value) -> bool {
        let writes = |node: &Node| node.inputs.iter().zip(node.accesses()).any(|it| it == (&handle, Access::Write));
        self.graph.nodes.iter().filter(|node| node.inputs.contains(&handle)).any(writes)
    }

    fn finish(mut self, tracer: &Arc<Tracer>, outputs: Vec<Value>, survivors: Survivors) -> Result<Trace> {
        let (mut variables, mut has_survivors) = (Vec::new(), false);
        for (variable, value) in std::mem::take(&mut self.variables) {
            let Origin::Node(index) = self.graph.origins[value.index()] else { unreachable!("it is made by a node") };
            let (start, line) = (variable.cell().get(), self.graph.nodes[index].line);
            let is_own = variable.id() > tracer.start && variable.handle().header().thread == tracer.thread;
            let survives = variable.handle().clone_count() > 1;
            has_survivors |= is_own && survives;
            if !survives || (is_own && survivors == Survivors::Local) {
                let start = self.value_of(tracer, &start, line)?;
                self.graph.nodes[index].inputs.push(start);
                if survives && self.is_written(value) {
                    // What the program still holds has missed those writes, so any use of it must fail.
                    *variable.cell().lock() = tracer.symbolic(value, None, variable.spec().clone());
                }
                continue;
            }
            if symbol(&start).is_some_and(|(owner, _)| std::ptr::eq(owner, &**tracer)) {
                return Err(error!(
                    FailedPrecondition,
                    "the variable used at {line} was made from a symbolic tensor, and outlives the trace: \
                     make it outside, and `assign` to it"
                ));
            }
            // Without an output, the node is pruned.
            self.graph.nodes[index].outputs = 0..0;
            self.graph.origins[value.index()] = match tracer.captures {
                Captures::Kept => Origin::Constant(variable.handle().clone()),
                Captures::Lifted => {
                    self.lifted.push(variable.handle().clone());
                    self.graph.parameters.push(value);
                    Origin::Parameter
                }
            };
            variables.push(variable);
        }
        // The program may watch what it still holds, and a tape must then know that the graph took it earlier.
        for (tensor, value) in self.originals.drain(..).filter(|(tensor, _)| tensor.clone_count() > 1) {
            self.graph.origins[value.index()] = Origin::Constant(tensor);
        }
        self.frozen.retain(|(identity, _)| identity.is_alive());
        self.frozen.sort_by_key(|(identity, _)| identity.id);
        self.frozen.dedup_by_key(|(identity, _)| identity.id);
        self.graph.outputs = outputs;
        Ok(Trace { graph: self.graph, lifted: self.lifted, frozen: self.frozen, variables, has_survivors })
    }
}
