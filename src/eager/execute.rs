//! The one path that every op takes: infer, compute, tell the observers.

use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;

use super::autocast;
use super::context::{Modes, Stage};
use super::narrowed::{Narrowed, lock};
use super::observers::{self, Audience, Event, Role};
use super::scope::{Scope, backend_for};
use super::{Attrs, Call, Input, Line, Op};
use crate::error::{Error, OrPanic, Result, error};
use crate::tensor::{DType, Spec, Tensor};

impl Op {
    /// Runs the op, in full view of tapes and other observers.
    ///
    /// # Errors
    /// As for [`infer`](Self::infer), and whatever the kernel returns.
    #[track_caller]
    pub fn run(&'static self, inputs: &[&Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
        let (line, attrs) = (Location::caller(), &*self.completed(attrs));
        self.check_call(inputs.len(), attrs).map_err(|error| error.context(self.name()))?;
        if let Some(composite) = self.composite() {
            let _as_given = autocast::suspend();
            let specs: Vec<_> = inputs.iter().map(|input| input.spec()).collect();
            self.output_specs(&specs, attrs).map_err(|error| error.context(self.name()))?;
            return (composite.call)(self, inputs.iter().copied().cloned().collect(), attrs, line);
        }
        let mut inputs: Vec<_> = inputs.iter().map(|&input| Input::Borrowed(input)).collect();
        execute(self, &mut inputs, attrs, line)
    }
}

/// Runs an op whose arity and attributes fit its declaration. Inputs that came by value must not be read afterwards.
pub(crate) fn execute(op: &'static Op, inputs: &mut [Input], attrs: &Attrs, line: Line) -> Result<Vec<Tensor>> {
    debug_assert_eq!(op.check_call(inputs.len(), attrs), Ok(()), "{op:?}");
    if let Some(narrow) = Modes::current().autocast {
        return in_mixed_precision(op, inputs, attrs, line, narrow);
    }
    let mut outputs = match on_scalars(op, inputs) {
        Some(output) => vec![output],
        None => compute(op, inputs, attrs, users_line(line), Audience::current().as_ref())?,
    };
    announce(op, inputs, attrs, &mut outputs, line)?;
    Ok(outputs)
}

#[inline(never)]
fn in_mixed_precision<'i>(
    op: &'static Op,
    inputs: &mut [Input<'i>],
    attrs: &Attrs,
    line: Line,
    narrow: DType,
) -> Result<Vec<Tensor>> {
    let _as_converted = autocast::suspend();
    let (positions, dtype) = autocast::conversions(op, inputs, attrs, narrow);
    let converted = positions.iter().map(|&at| Ok(Input::Owned(convert(&inputs[at], dtype, line)?)));
    let mut others = converted.collect::<Result<Vec<_>>>()?;
    let mut swap = |inputs: &mut [Input<'i>]| {
        positions.iter().zip(&mut others).for_each(|(&at, other)| std::mem::swap(&mut inputs[at], other));
    };
    swap(inputs);
    let outputs = execute(op, inputs, attrs, line);
    // An op that fails leaves its inputs as they were.
    swap(inputs);
    outputs
}

fn convert(x: &Tensor, dtype: DType, line: Line) -> Result<Tensor> {
    let (cast, inputs, attrs) = (autocast::cast_op(), &mut [Input::Borrowed(x)], &Attrs::new().with("dtype", dtype));
    let Some(slot) = Narrowed::slot_for(x, dtype) else { return execute_for_one(cast, inputs, attrs, line) };
    let mut copy = lock(&slot);
    let Some(mut output) = copy.as_ref().map(Tensor::alias) else {
        return execute_for_one(cast, inputs, attrs, line).inspect(|output| *copy = Some(output.alias()));
    };
    drop(copy);
    // No kernel runs, so there is nothing to check or to time.
    let _checkers = observers::hide(|observer| observer.role == Role::Checker);
    announce(cast, inputs, attrs, std::slice::from_mut(&mut output), line)?;
    Ok(output)
}

/// [`execute`] for an op with one output. For scalars, a list of outputs would cost more than the op.
fn execute_for_one(op: &'static Op, inputs: &mut [Input], attrs: &Attrs, line: Line) -> Result<Tensor> {
    let Some(mut output) = on_scalars(op, inputs) else {
        return Ok(execute(op, inputs, attrs, line)?.remove(0));
    };
    announce(op, inputs, attrs, std::slice::from_mut(&mut output), line)?;
    Ok(output)
}

#[inline(always)]
fn on_scalars(op: &Op, inputs: &[Input]) -> Option<Tensor> {
    op.as_pointwise().filter(|_| !(Scope::is_active() || op.has_registered_kernel()))?.on_scalars(inputs)
}

#[inline(always)]
fn announce(op: &'static Op, inputs: &[Input], attrs: &Attrs, outputs: &mut [Tensor], line: Line) -> Result<()> {
    pass_on_lineage(op, inputs, outputs);
    let Some(audience) = Audience::current() else { return Ok(()) };
    let event = Event { op, inputs, attrs, outputs, line: users_line(line) };
    audience.tell(&event)?;
    if audience.may_amend()
        && let Some(amended) = audience.amend(&event)?
    {
        outputs.clone_from_slice(&amended);
    }
    Ok(())
}

/// The ops of a gradient function go by the line of the forward call.
#[inline(always)]
fn users_line(line: Line) -> Line {
    Stage::current().line.unwrap_or(line)
}

#[inline(never)]
fn compute(
    op: &'static Op,
    inputs: &mut [Input],
    attrs: &Attrs,
    line: Line,
    audience: Option<&Audience>,
) -> Result<Vec<Tensor>> {
    let specs = match &*inputs {
        [x] => op.output_specs(&[x.spec()], attrs),
        [x, y] => op.output_specs(&[x.spec(), y.spec()], attrs),
        [x, y, z] => op.output_specs(&[x.spec(), y.spec(), z.spec()], attrs),
        many => op.output_specs(&Vec::from_iter(many.iter().map(|x| x.spec())), attrs),
    };
    let outputs = specs.and_then(|specs| {
        let backend = backend_for(op, inputs, line)?;
        audience.into_iter().flat_map(Audience::checkers).for_each(|checker| checker.starting(op, inputs));
        let _muted = observers::mute();
        let call = &mut Call { op, inputs, attrs, outputs: &specs, line, audience: audience.map(|it| it as _) };
        let outputs = match backend {
            Some(backend) => {
                let _unscoped = Scope::enter(None);
                backend.execute(call)?
            }
            None => call.run_kernel()?,
        };
        let mut outputs = as_inferred(op, outputs, &specs)?;
        for output in &mut outputs {
            if output.header_mut().is_none() {
                *output = output.alias();
            }
        }
        Ok(outputs)
    });
    outputs.map_err(|error| of_call(op, inputs, error))
}

#[inline]
fn as_inferred(op: &Op, outputs: Vec<Tensor>, specs: &[Spec]) -> Result<Vec<Tensor>> {
    let fits = |(y, spec): (&Tensor, &Spec)| {
        y.spec().matches(spec)
            || op.facts.has_data_dependent_shapes && (y.dtype(), y.rank()) == (spec.dtype(), spec.rank())
    };
    if outputs.len() != specs.len() || !outputs.iter().zip(specs).all(fits) {
        let returned: Vec<_> = outputs.iter().map(Tensor::spec).collect();
        return Err(error!(Internal, "the kernel returned {returned:?}, but inference gave {specs:?}"));
    }
    Ok(outputs)
}

/// Runs nothing but the kernel, for a graph that knows the outputs' specs and that no one is observing.
pub(crate) fn run_inferred(
    op: &'static Op,
    inputs: &mut [Input],
    attrs: &Attrs,
    outputs: &[Spec],
    line: Line,
) -> Result<Vec<Tensor>> {
    let results = Call { op, inputs, attrs, outputs, line, audience: None }.run_kernel();
    let results = results.and_then(|results| as_inferred(op, results, outputs));
    // An error within a branch or a loop reads as it does in eager code.
    results.map_err(|error| if op.composite().is_some() { error } else { of_call(op, inputs, error) })
}

/// An elementwise op on half floats and f32 scalars, rounded to `dtype`, with no f32 copy of the whole. `None` if
/// anything would see its inputs converted, or the op refuses them.
#[track_caller]
pub(crate) fn run_beside_f32(op: &'static Op, inputs: &mut [Input], dtype: DType) -> Option<Tensor> {
    let is_seen = Audience::current().is_some() || Scope::is_active() || op.has_registered_kernel();
    if is_seen || inputs.iter().any(|input| input.is_opaque()) {
        return None;
    }
    let (attrs, line) = (&Attrs::new(), Location::caller());
    let specs = Vec::from_iter(inputs.iter().map(|input| input.spec().with_dtype(DType::F32)));
    let outputs = &[op.output_specs(&Vec::from_iter(&specs), attrs).ok()?[0].with_dtype(dtype)];
    let mut results =
        Call { op, inputs, attrs, outputs, line, audience: None }.widened(|call| call.run_kernel()).ok()?;
    pass_on_lineage(op, inputs, &mut results);
    results.pop()
}

/// Marks the outputs as descending from whatever the inputs do. A tape uses the mark to notice work that was done on
/// another thread, where it could not record.
#[inline(always)]
fn pass_on_lineage(op: &Op, inputs: &[Input], outputs: &mut [Tensor]) {
    let epochs = inputs.iter().map(|x| x.header().inherited_epoch.max(x.header().watched_epoch.load(Relaxed)));
    let epoch = epochs.max().unwrap_or(0);
    let constant = op.makes_constants() || observers::in_no_grad();
    for output in outputs {
        let header = output.header_mut().expect("outputs are fresh");
        // A kernel leaves a mark of its own when it reads a trainable variable.
        let inherits = header.spec.dtype().is_differentiable() && !constant;
        header.inherited_epoch = if inherits { header.inherited_epoch.max(epoch) } else { 0 };
    }
}

#[cold]
fn of_call(op: &Op, inputs: &[Input], error: Error) -> Error {
    if op.names_its_errors() { error } else { in_context(op.name(), &mut inputs.iter().map(|x| x.spec()), error) }
}

#[cold]
fn in_context(name: &str, inputs: &mut dyn Iterator<Item = &Spec>, error: Error) -> Error {
    error.context(format_args!("{name}({})", inputs.map(Spec::to_string).collect::<Vec<_>>().join(", ")))
}

/// Runs an op that has one output.
#[track_caller]
#[inline]
pub(crate) fn try_run<const N: usize>(op: &'static Op, mut inputs: [Input; N], attrs: Attrs) -> Result<Tensor> {
    execute_for_one(op, &mut inputs, &attrs, Location::caller())
}

/// The same, for a typed method: an error is a bug in its caller.
#[track_caller]
#[inline]
pub(crate) fn run<const N: usize>(op: &'static Op, inputs: [Input; N], attrs: Attrs) -> Tensor {
    try_run(op, inputs, attrs).or_panic()
}

/// Runs an op that has one output, two inputs, and perhaps a third.
#[track_caller]
pub(crate) fn run_with_optional(
    op: &'static Op,
    [first, second]: [Input; 2],
    third: Option<Input>,
    attrs: Attrs,
) -> Result<Tensor> {
    match third {
        Some(third) => try_run(op, [first, second, third], attrs),
        None => try_run(op, [first, second], attrs),
    }
}

/// Runs an op that has any number of inputs and outputs.
#[track_caller]
pub(crate) fn run_all(op: &'static Op, mut inputs: Vec<Input>, attrs: Attrs) -> Result<Vec<Tensor>> {
    execute(op, &mut inputs, &attrs, Location::caller())
}

/// Panics as an op called `name` would, for a function that is composed of other ops.
#[track_caller]
#[cold]
pub(crate) fn refuse(name: &str, inputs: &[&Tensor], error: Error) -> ! {
    panic!("{}", in_context(name, &mut inputs.iter().map(|x| x.spec()), error))
}
