//! Tracing a function, and the choice of how to run it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::cache::Cache;
use super::definition::{CPU, Function};
use super::fusion;
use super::graph::{Graph, Node};
use super::program::Programs;
use super::skeleton::take_apart;
use super::tensors::Returned;
use super::tracer::{self, Body, Captures, lineage};
use super::{inference, passes, small_loops};
use crate::device::Device;
use crate::eager::backend::owner;
use crate::eager::context::{Modes, Stage};
use crate::eager::facts::CallSpec;
use crate::eager::observers::{self, Audience};
use crate::eager::{Line, Scope, autocast};
use crate::error::{Result, error};
use crate::state::Variable;
use crate::state::notes::Keeping;
use crate::tensor::{Spec, Tensor};

/// What a function has been made ready to run as.
#[derive(Default)]
struct Prepared {
    /// For a graph with open sizes, by the specs of the arguments.
    specialised: Cache<Vec<Spec>, Function>,
    /// By device type.
    plans: Cache<String, Arc<Plan>>,
    programs: Programs,
}

/// A function made ready for one type of device.
pub(super) struct Plan {
    pub(super) graph: Graph,
    /// The same, fused for the built-in kernels.
    fused: OnceLock<Result<Graph>>,
    /// For each output: whether a gradient could pass to it from an argument, and from a variable.
    descent: Vec<[bool; 2]>,
}

impl Plan {
    fn fused(&self) -> Result<&Graph> {
        self.fused.get_or_init(|| fusion::fuse(&self.graph)).as_ref().map_err(Clone::clone)
    }
}

impl Function {
    /// Traces a closure once, for arguments of these specs. [`function`](super::function) does so on demand.
    ///
    /// # Errors
    /// The closure's, and `FailedPrecondition` if it leaves a symbolic tensor in a new variable.
    #[track_caller]
    pub fn trace<R: Returned>(parameters: &[Spec], mut body: impl FnMut(&[Tensor]) -> R) -> Result<Self> {
        let line = std::panic::Location::caller();
        Ok(Self::from_body(parameters.to_vec(), line, &mut |arguments| take_apart(body(&arguments), &mut None))?.0)
    }

    /// Also gives the variables that the closure used.
    pub(super) fn from_body(parameters: Vec<Spec>, line: Line, body: Body) -> Result<(Self, Vec<Variable>)> {
        let _own_lines = Stage::FORWARD.enter();
        let trace = tracer::trace(parameters, Captures::Kept, line, body)?;
        Ok((Self::new(trace.graph, trace.frozen).made_at(Some(line)), trace.variables))
    }

    fn made_at(self, line: Option<Line>) -> Self {
        self.derived::<Prepared>().programs.line.get_or_init(|| line);
        self
    }

    /// For a closure of the crate's own, which captures nothing that could be tracked.
    pub(super) fn of_body(parameters: Vec<Spec>, line: Line, body: Body) -> Result<Self> {
        let _as_written = autocast::suspend();
        Ok(Self::new(Self::from_body(parameters, line, body)?.0.graph().clone(), Vec::new()))
    }

    /// Runs the function. Within [`autocast`](crate::autocast) its ops keep the dtypes that they were traced with, and the
    /// arguments are converted to fit.
    ///
    /// # Errors
    /// - `InvalidArgument` if the arguments do not fit the parameters or, naming the node, conflict within the graph.
    /// - `FailedPrecondition`, with the line, if a tensor that the closure captured is now tracked.
    /// - Any error of an op, such as a failed `check_numerics` or an index out of range. Assignments before it stand.
    pub fn call(&self, arguments: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.check_closures()?;
        let (graph, mut arguments) = (self.graph(), Vec::from_iter(arguments.iter().copied().cloned()));
        for (argument, &parameter) in arguments.iter_mut().zip(&graph.parameters) {
            if autocast::are_alike(argument.dtype(), graph.dtype(parameter)) {
                *argument = argument.clone().into_dtype(graph.dtype(parameter));
            }
        }
        self.specialised(&Vec::from_iter(arguments.iter().map(Tensor::spec)))?.run(arguments)
    }

    /// The graph that runs on the CPU for arguments of these specs, after every pass. It is for looking at:
    /// its cuts are gone, so its gradients are not the function's.
    ///
    /// # Errors
    /// As for [`call`](Self::call), and those of a [`Pass`](super::Pass).
    pub fn optimized(&self, arguments: &[Spec]) -> Result<Graph> {
        Ok(self.specialised(&arguments.iter().collect::<Vec<_>>())?.plan(CPU)?.fused()?.clone())
    }

    pub(super) fn specialised(&self, arguments: &[&Spec]) -> Result<Self> {
        let graph = self.graph();
        if self.opening().is_none() {
            graph.check_arguments(arguments)?;
            if !graph.parameters.iter().any(|&parameter| inference::is_open(graph.spec_of(parameter))) {
                return Ok(self.clone());
            }
        }
        let make = || {
            let specs: Vec<Spec> = arguments.iter().copied().cloned().collect();
            let graph = match self.opening() {
                Some(opening) => opening.graph_for(graph, arguments),
                None => graph.rebuilt(specs.clone(), &mut |graph, node, inputs| {
                    Ok(Some(graph.push(node.with_inputs(inputs))?.into_vec()))
                }),
            };
            Ok((specs, self.with_graph(graph?).made_at(self.graph().nodes.first().map(|node| node.line))))
        };
        self.derived::<Prepared>().specialised.get_or_make(|specs| specs.iter().eq(arguments.iter().copied()), make)
    }

    pub(super) fn plan(&self, device_type: &str) -> Result<Arc<Plan>> {
        let make = || {
            let _unseen = (observers::mute(), Scope::enter(None), autocast::suspend());
            let is_a_small_loop = |node: &Node| {
                let takes =
                    |call: &CallSpec| small_loops::takes(node.op, call.attrs, call.inputs, call.outputs, node.line);
                device_type == CPU && self.graph().with_call_spec(node, takes)
            };
            let graph = passes::optimize(self.graph(), device_type, &is_a_small_loop)?;
            let plan = Plan { graph, fused: OnceLock::new(), descent: self.graph().descent() };
            Ok((device_type.to_owned(), Arc::new(plan)))
        };
        self.derived::<Prepared>().plans.get_or_make(|known| known == device_type, make)
    }

    /// Whether a call on these tensors, here and now, would go straight to the kernels.
    pub(super) fn runs_on_kernels(&self, arguments: &[Tensor]) -> bool {
        let is_elsewhere = Scope::is_active() || arguments.iter().chain(self.residents()).any(|it| owner(it).is_some());
        !is_elsewhere && Audience::with_listeners().is_none() && self.stays_in_main_memory()
    }

    /// [`run`](Self::run) for the body of a loop that starts from these tensors, with its choices made once.
    pub(super) fn runner(&self, start: &[Tensor]) -> Result<impl Fn(Vec<Tensor>) -> Result<Vec<Tensor>> + use<'_>> {
        let plan = self.runs_on_kernels(start).then(|| self.plan(CPU)).transpose()?;
        Ok(move |arguments: Vec<Tensor>| match &plan {
            Some(plan) => plan.fused()?.run_kernels(arguments),
            None => self.run(arguments),
        })
    }

    /// Whether this call is on a parallel device, and may take a gradient by a tensor that is not. That gradient is a
    /// sum over the components, which the graph does not hold, since the copy is made only when it runs.
    pub(super) fn may_miss_sum_over_replicas(&self, arguments: &[&Tensor], variables: &[Variable]) -> bool {
        let is_parallel = |backend| Device::of_backend(backend).is_some_and(|device| device.components().is_some());
        let is_there = |tensor: &Tensor| owner(tensor).is_some_and(is_parallel);
        let mut given = arguments.iter().copied().chain(self.residents());
        if Modes::current().per_replica || !(Scope::current().is_some_and(is_parallel) || given.any(is_there)) {
            return false;
        }
        let watched = variables.iter().map(Variable::handle).filter(|handle| lineage(handle.header()) > 0);
        let is_source = arguments.iter().copied().chain(watched).any(|x| x.dtype().is_differentiable() && !is_there(x))
            || self.frozen().iter().any(|(captured, _)| captured.watched_epoch.load(Relaxed) > 0);
        is_source && !Scope::is_tracing() && self.graph().nodes.iter().any(|node| node.step_of.is_some())
    }

    /// Whether none of its ops moves a tensor to another device.
    pub(super) fn stays_in_main_memory(&self) -> bool {
        !self.ops().iter().any(|op| op.facts.crossing.is_some())
    }

    /// Runs on arguments that are known to fit.
    pub(super) fn run(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (graph, frozen, variables, _journals) = (self.graph(), self.frozen(), self.variables(), Keeping::start());
        let _as_traced = autocast::suspend();
        // `Some(None)` is a tracer.
        let device = Scope::current()
            .or_else(|| arguments.iter().chain(self.residents()).find_map(owner))
            .map(Device::of_backend);
        if Audience::with_listeners().is_some() || matches!(device, Some(None)) {
            tracer::refuse_tracked_captures(frozen)?;
            return graph.replay(arguments);
        }

        let captured = frozen.iter().map(|(identity, _)| lineage(identity)).max().unwrap_or(0);
        let given = arguments.iter().map(|x| lineage(x.header())).max().unwrap_or(0);
        let read = match variables.iter().any(Variable::is_trainable) {
            true => observers::current_epoch(),
            false => variables.iter().map(|variable| lineage(variable.handle().header())).max().unwrap_or(0),
        };
        let plan = self.plan(device.iter().flatten().next().map_or(CPU, Device::device_type))?;
        let results = match device.flatten() {
            Some(device) if device.compiles() => {
                self.derived::<Prepared>().programs.run(&plan.graph, &device, arguments)?
            }
            None if self.stays_in_main_memory() => plan.fused()?.run_kernels(arguments)?,
            _ => plan.graph.replay(arguments)?,
        };
        // Passes merge values that tapes must tell apart, so each result gets an id of its own. Its lineage lets a tape
        // on another thread notice that this call went unrecorded.
        let stamped = results.into_iter().zip(&plan.descent).map(|(result, &[from_argument, from_variable])| {
            let mut result = result.alias();
            if result.dtype().is_differentiable() && !observers::in_no_grad() {
                let epochs = [captured, given * u64::from(from_argument), read * u64::from(from_variable)];
                result.header_mut().expect("an alias is fresh").inherited_epoch = epochs.into_iter().fold(0, u64::max);
            }
            result
        });
        Ok(stamped.collect())
    }
}

impl Node {
    /// The trace of its op's decomposition, for inputs of these specs.
    pub(super) fn expansion(&self, inputs: Vec<Spec>) -> Result<Function> {
        let decomposition = self.op.decomposition().ok_or_else(|| error!(Internal, "{self:?} has no decomposition"))?;
        Function::of_body(inputs, self.line, &mut |inputs| decomposition(&inputs, &self.attrs))
    }
}

impl Graph {
    fn descent(&self) -> Vec<[bool; 2]> {
        let mut descent = vec![[false; 2]; self.specs.len()];
        self.parameters.iter().for_each(|value| descent[value.index()] = [true, false]);
        self.constants().for_each(|(value, _)| descent[value.index()] = [false, self.as_constant(value).is_none()]);
        for node in self.nodes.iter().filter(|node| !node.hidden && !node.op.makes_constants()) {
            let any = [0, 1].map(|kind| node.inputs.iter().any(|input| descent[input.index()][kind]));
            node.outputs()
                .filter(|&value| self.dtype(value).is_differentiable())
                .for_each(|value| descent[value.index()] = any);
        }
        self.outputs.iter().map(|value| descent[value.index()]).collect()
    }
}
