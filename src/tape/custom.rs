//! A function with a gradient that the user writes.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::Outputs;
use crate::eager::autocast::are_alike;
use crate::eager::context::{Modes, Stage};
use crate::eager::observers::{self, Event, Hidden, Observer, Registration, Role};
use crate::eager::{Forward, Input, Op, run_all};
use crate::error::{OrPanic, Result, error};
use crate::gradients::own::{CUSTOM_GRADIENT, OwnGradient};
use crate::gradients::users::UsersRule;
use crate::gradients::{Backward, Contribution, ContributionList, Contributions, GradientRegistry};
use crate::state::Variable;
use crate::state::variable::READ_VARIABLE;
use crate::tensor::{Header, Tensor, TensorId, thread_number};

/// Runs `forward` on `inputs`, an array or slice of tensors, and gives the result the gradient function `backward`.
///
/// `backward` returns one gradient for each input. It may read every [input](Backward::input) and
/// [output](Backward::output); to keep an intermediate value for it, return that as one more output. If it is written
/// in ops, the result has derivatives of every order, and if it is linear in the upstream gradient, as a true
/// derivative is, forward mode too. It may read values to branch or to end a loop. If it computes with one that it has
/// read, those further derivatives are errors; to tell which, it is called again at points nearby.
///
/// ```
/// use gradtape::prelude::*;
///
/// let (tape, x) = (GradientTape::new(), Tensor::new(0.7));
/// tape.watch(&x);
/// let y = custom_gradient([&x], |[x]| x.round(), |b| [b.upstream(0).clone()]);
/// assert_eq!(tape.gradient(&(y * 3.0), &x)?.item::<f64>(), 3.0);
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// If `forward` captures a tracked tensor or variable that is not among the inputs, then differentiating the result
/// is an error, since `backward` gives no gradient for it.
#[track_caller]
pub fn custom_gradient<I, R, C>(
    inputs: I,
    forward: impl FnOnce(I) -> R,
    backward: impl Fn(&Backward) -> C + Send + Sync + 'static,
) -> R
where
    I: IntoIterator<Item: AsRef<Tensor>> + Copy,
    R: Outputs,
    C: Contributions,
{
    with_custom_rule(inputs, forward, Box::new(UsersRule::new(backward)))
}

/// The derivatives of a closure by its listed inputs, as a user has stated them.
pub(crate) trait CustomRule: Send + Sync {
    /// The function that the user called.
    fn name(&self) -> &'static str;

    fn gradients(&self, b: &Backward, list: &mut ContributionList) -> Result<()>;

    /// As [`OwnGradient::tangents`].
    fn tangents(&self, _call: &Forward) -> Option<Result<Vec<Option<Tensor>>>> {
        None
    }
}

impl CustomRule for UsersRule {
    fn name(&self) -> &'static str {
        "custom_gradient"
    }

    fn gradients(&self, b: &Backward, list: &mut ContributionList) -> Result<()> {
        self.run(b, list)
    }
}

#[track_caller]
pub(crate) fn with_custom_rule<I, R>(inputs: I, forward: impl FnOnce(I) -> R, rule: Box<dyn CustomRule>) -> R
where
    I: IntoIterator<Item: AsRef<Tensor>> + Copy,
    R: Outputs,
{
    let listed = inputs.into_iter().map(|input| input.as_ref().clone()).collect();
    let hidden = observers::hide(|observer| observer.role != Role::Checker);
    let captures = Registration::new(Role::Tape, |_| Captures::new(listed, hidden));
    let mut result = forward(inputs);
    captures.end();
    drop(captures.observer.hidden.take());
    captures.observer.attach(result.places(), rule);
    result
}

/// Notes what a closure takes from outside itself.
struct Captures {
    listed: Vec<Tensor>,
    /// The observers that it stands in for, while the closure runs.
    hidden: RefCell<Option<Hidden>>,
    /// Ids rise on each thread, so what is made inside the closure comes after this one.
    start: TensorId,
    registry: std::sync::Arc<GradientRegistry>,
    /// Tensors, and the handles of variables.
    captured: RefCell<BTreeMap<TensorId, Tensor>>,
    /// For each value read from a variable: the handle, and whether the value has gone into a cut and nowhere else.
    reads: RefCell<BTreeMap<TensorId, (Tensor, Option<bool>)>>,
}

impl Captures {
    fn new(listed: Vec<Tensor>, hidden: Hidden) -> Self {
        let ((captured, reads), hidden) = (Default::default(), RefCell::new(Some(hidden)));
        Self { listed, hidden, start: Tensor::new(false).id(), registry: GradientRegistry::global(), captured, reads }
    }

    fn note_use(&self, tensor: &Tensor, is_cut: bool) {
        let is_outside = tensor.id() < self.start || tensor.header().thread != thread_number();
        if let Some((_, only_cut)) = self.reads.borrow_mut().get_mut(&tensor.id()) {
            *only_cut = Some(only_cut.unwrap_or(true) && is_cut);
        } else if is_outside && !is_cut && tensor.dtype().is_differentiable() {
            self.captured.borrow_mut().insert(tensor.id(), tensor.clone());
        }
    }

    /// Passes the closure's results through one op, whose inputs are they, the listed tensors and the captured ones.
    #[track_caller]
    fn attach(&self, results: Vec<&mut Tensor>, function: Box<dyn CustomRule>) {
        if results.is_empty() {
            return;
        }
        results.iter().for_each(|result| self.note_use(result, false));
        let mut captured = self.captured.take();
        let reads = self.reads.take().into_values().filter(|read| read.1 != Some(true));
        captured.extend(reads.map(|(handle, _)| (handle.id(), handle)));
        self.listed.iter().for_each(|listed| drop(captured.remove(&listed.id())));

        let mut inputs: Vec<Input> = Vec::new();
        for result in &results {
            inputs.push(result.stop_gradient().into());
        }
        inputs.extend(self.listed.iter().map(Input::from));
        let mut labels = Vec::new();
        for tensor in captured.into_values() {
            let variable = Variable::from_handle(&tensor);
            labels.push(match variable.as_ref().map(Variable::name) {
                Some(Some(name)) => format!("the variable `{name}` ({})", tensor.spec()),
                Some(None) => format!("a variable ({})", tensor.spec()),
                None => format!("a tracked tensor ({})", tensor.spec()),
            });
            // A tape starts to watch a variable when it sees it read.
            inputs.push(if let Some(variable) = variable { variable.read() } else { tensor }.into());
        }
        let attrs = <dyn OwnGradient>::attrs(Custom { function, captured: labels, modes: Modes::current() })
            .with("outputs", results.len());
        let outputs = run_all(&CUSTOM_GRADIENT, inputs, attrs).or_panic();
        results.into_iter().zip(outputs).for_each(|(result, output)| *result = output);
    }
}

impl Observer for Captures {
    fn needs_input(&self, _: &'static Op, _: &[Input], _: usize) -> bool {
        false
    }

    fn tracks(&self, tensor: &Header) -> bool {
        self.listed.iter().all(|listed| listed.id() != tensor.id)
            && self.hidden.borrow().iter().flat_map(Hidden::entries).any(|entry| entry.observer.tracks(tensor))
    }

    fn observe(&self, event: &Event) -> Result<()> {
        let Event { op, inputs, outputs, .. } = *event;
        let has_float_output = outputs.iter().any(|output| output.dtype().is_differentiable());
        if *op == READ_VARIABLE && has_float_output {
            self.reads.borrow_mut().insert(outputs[0].id(), (inputs[0].as_ref().clone(), None));
        } else {
            let is_cut = !has_float_output || self.registry.reason_for_none(op).is_some();
            inputs.iter().for_each(|input| self.note_use(input, is_cut));
        }
        Ok(())
    }
}

struct Custom {
    function: Box<dyn CustomRule>,
    /// What to call each captured input.
    captured: Vec<String>,
    modes: Modes,
}

fn place() -> String {
    Stage::current().line.map(|line| format!(" at {line}")).unwrap_or_default()
}

impl Custom {
    fn check_captures(&self, are_tracked: impl Iterator<Item = bool>) -> Result<()> {
        let Some((_, label)) = are_tracked.zip(&self.captured).find(|it| it.0) else { return Ok(()) };
        Err(error!(
            FailedPrecondition,
            "the closure of `{}`{} captures {label} that is not among its inputs, so that gradient would be lost. \
             List it as an input, or take it through `stop_gradient` if it is meant as a constant",
            self.function.name(),
            place()
        ))
    }
}

impl OwnGradient for Custom {
    fn tangents(&self, call: &Forward) -> Option<Result<Vec<Option<Tensor>>>> {
        let (listed, _modes) = (call.outputs.len()..call.inputs.len() - self.captured.len(), self.modes.resume());
        if let Err(error) = self.check_captures(call.tangents[listed.end..].iter().map(Option::is_some)) {
            return Some(Err(error));
        }
        self.function.tangents(&Forward {
            inputs: &call.inputs[listed.clone()],
            tangents: &call.tangents[listed],
            ..*call
        })
    }

    fn contributions(&self, b: &mut Backward) -> Result<Vec<Contribution>> {
        let (values, rest) = b.inputs.split_at(b.output_count());
        let (listed, captured) = rest.split_at(rest.len() - self.captured.len());
        self.check_captures(captured.iter().map(|edge| edge.tracked))?;
        let (mut list, _modes) = (ContributionList::new(), self.modes.resume());
        self.function.gradients(&Backward { inputs: listed, upstream: b.upstream, ..*b }, &mut list)?;

        let broken = |what| error!(Internal, "the gradient function of CustomGradient{}: {what}", place());
        if list.len() != listed.len() {
            return Err(broken(format!("it returned {} gradients for {} inputs", list.len(), listed.len())));
        }
        for (contribution, input) in list.iter_mut().zip(listed) {
            // In mixed precision the function's products choose their own dtype.
            let dtype = input.held.header().spec.dtype();
            if let Some(gradient) =
                contribution.as_dense().filter(|it| it.dtype() != dtype && are_alike(it.dtype(), dtype))
            {
                *contribution = gradient.cast(dtype).into();
            }
        }
        // The tape would say the same, but would count the inputs as the op does and not as the user does.
        for (index, (contribution, input)) in list.iter().zip(listed).enumerate().filter(|(_, it)| it.1.wanted) {
            let spec = &input.held.header().spec;
            if let Some(gradient) = contribution.as_dense().filter(|gradient| gradient.spec() != spec) {
                return Err(broken(format!("input {index} is {spec}, but its gradient is {}", gradient.spec())));
            }
        }
        let none = |count| std::iter::repeat_with(|| Contribution::NONE).take(count);
        Ok(none(values.len()).chain(list).chain(none(captured.len())).collect())
    }
}
