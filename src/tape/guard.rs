//! Finds the op that made the first NaN or infinity.

use std::cell::Cell;
use std::fmt::{self, Write};
use std::sync::{Arc, OnceLock};

use super::strong_zeros::{applies_slope, nans, nans_if_mended};
use crate::eager::backend::values;
use crate::eager::context::{Differentiated, Stage};
use crate::eager::facts::Linearity;
use crate::eager::observers::{Derivative, Event, Fork, Observer, Pass, Registration, Role};
use crate::eager::{Attr, Attrs, Input, Op, Scope};
use crate::error::{Error, Result, error};
use crate::ops::validate::NonFinite;
use crate::state::variable::VariableCell;
use crate::tensor::Tensor;

/// Checks every op on this thread and in its [`par_map`](crate::par_map)s, in every pass, and remembers the first that
/// made a NaN or an infinity.
///
/// An op is to blame if it makes either out of finite inputs, or a NaN out of inputs that have none. So a mask of
/// `-Inf` raises no alarm, and neither does data that arrives with a NaN in it: that is for
/// [`check_numerics`](Tensor::check_numerics). Of a gradient function, the guard checks the result and not the steps,
/// unless it was traced: then only its steps are left. If [strong zeros](crate::with_strong_zeros) would have kept a
/// NaN out of a derivative, the error says so.
///
/// ```
/// use gradtape::prelude::*;
///
/// let guard = NumericsGuard::new();
/// let loss = Tensor::new([2.0, -1.0]).log().exp().sum(..);
/// assert!(guard.finish().unwrap_err().message().starts_with("Log made 1 NaN"));
/// ```
#[must_use = "call `finish` to hear what the guard found"]
pub struct NumericsGuard(Registration<Inspector>);

impl NumericsGuard {
    /// Starts checking.
    pub fn new() -> Self {
        let inspector = Inspector::default();
        if Scope::is_tracing() {
            let why = "a `NumericsGuard` made within a traced closure sees no values: make it around the call";
            inspector.fault.get_or_init(|| error!(FailedPrecondition, "{why}"));
        }
        Self(Registration::new(Role::Checker, |_| inspector))
    }

    /// What has been found so far. The guard goes on checking.
    ///
    /// # Errors
    /// `InvalidArgument`, with the op that is to blame, the pass, your file and line, and each input's shape and range.
    /// `FailedPrecondition` if the guard was made within a traced closure, where there are no values to check.
    pub fn check(&self) -> Result<()> {
        match (self.0.observer.fault.get(), self.0.observer.advice.get()) {
            (Some(fault), Some(advice)) => Err(Error::new(fault.code(), format!("{}\n{advice}", fault.message()))),
            (Some(fault), None) => Err(fault.clone()),
            (None, _) => Ok(()),
        }
    }

    /// Stops checking.
    ///
    /// # Errors
    /// As for [`check`](Self::check).
    pub fn finish(self) -> Result<()> {
        self.check()
    }
}

impl Default for NumericsGuard {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for NumericsGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NumericsGuard").field("fault", &self.0.observer.fault.get()).finish()
    }
}

/// The worst that a tensor holds. An op is to blame if a result is worse than all that it was given.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    #[default]
    Finite,
    Infinite,
    Nan,
}

#[derive(Default)]
struct Inspector {
    fault: Arc<OnceLock<Error>>,
    /// Where strong zeros would have helped.
    advice: Arc<OnceLock<String>>,
    /// Of the variables that the running op may change, before it did.
    variables_before: Cell<Health>,
}

impl Inspector {
    fn ignores(&self, op: &Op) -> bool {
        op.facts.view.is_the_rule() || self.fault.get().is_some() || Stage::current().rule.is_some()
    }

    /// The derivative that this op is a step of, if a zero could meet a slope in it, and that is still of interest.
    fn weighs_zeros(&self, op: &Op) -> Option<Differentiated> {
        let is_of_interest =
            |of: &Differentiated| if of.strong_zeros { !self.ignores(op) } else { self.advice.get().is_none() };
        Differentiated::current().filter(|of| (applies_slope(op, 0) || applies_slope(op, 1)) && is_of_interest(of))
    }

    /// Notes whether strong zeros would have saved a step from a NaN, and says whether they are about to.
    fn is_mended_later(&self, event: &Event) -> bool {
        let Some(of) = self.weighs_zeros(event.op) else { return false };
        let made = nans(event.outputs);
        // Rules put the derivative first, except in sums of products, whose operands have fixed places.
        let is_either =
            of.strong_zeros || (event.op.as_pointwise().is_none() && of.op.facts.linearity == Linearity::Product);
        let is_derivative = |at: usize| at == 0 || is_either || !applies_slope(event.op, 0);
        let Some(left) = (made > 0).then(|| nans_if_mended(event, is_derivative)).flatten() else { return false };
        if left < made && !of.strong_zeros {
            let derivative = if matches!(of.pass, Pass::Tangent) { "tangent" } else { "gradient" };
            self.advice.get_or_init(|| {
                format!(
                    "In the {} pass, a {derivative} of zero met a slope of {:?}, at {}, that is not finite, and became \
                     NaN. With strong zeros it stays zero: use `with_strong_zeros`, or the tape's option `strong_zeros`",
                    of.pass.name(),
                    of.op,
                    event.line
                )
            });
        }
        of.strong_zeros && left == 0
    }

    fn blame<'a>(&self, mut message: String, operands: impl Iterator<Item = (String, &'a Tensor)>) {
        for (name, tensor) in operands {
            let _ = write!(message, "\n  {name}: {}{}", tensor.spec(), describe(tensor));
        }
        self.fault.get_or_init(|| error!(InvalidArgument, "{message}"));
    }
}

impl Observer for Inspector {
    fn needs_input(&self, op: &'static Op, _: &[Input], _: usize) -> bool {
        !self.ignores(op) || self.weighs_zeros(op).is_some()
    }

    fn starting(&self, op: &'static Op, inputs: &[Input]) {
        if op.is_stateful() && !self.ignores(op) {
            self.variables_before.set(worst(variables(inputs)));
        }
    }

    fn observe(&self, event: &Event) -> Result<()> {
        let Event { op, inputs, line, .. } = *event;
        if self.is_mended_later(event) || self.ignores(op) {
            return Ok(());
        }
        let before = self.variables_before.take();
        for result in event.outputs.iter().chain(variables(inputs)) {
            let Some(found) = non_finite(result) else { continue };
            let values = inputs.iter().map(|x| &**x).filter(|x| !is_variable(x));
            if health(&found) > worst(values).max(before).max(worst_attribute(event.attrs)) {
                let name = |i, x| if is_variable(x) { format!("variable {i}, after") } else { format!("input {i}") };
                let made = format!("made {found} of {}", result.spec());
                let what = match Differentiated::resumed() {
                    None => format!("{op:?} {made}, in the forward pass, at {line}"),
                    Some(Differentiated { op: of, pass, .. }) => {
                        let pass = pass.name();
                        format!("{of:?} {made}, by a {op:?} in the {pass} pass; it was called at {line}")
                    }
                };
                self.blame(what, inputs.iter().enumerate().map(|(i, x)| (name(i, x), &**x)));
                break;
            }
        }
        Ok(())
    }

    fn fork(&self) -> Option<Fork> {
        let (fault, advice) = (self.fault.clone(), self.advice.clone());
        Some(Box::new(move || {
            Box::new(Registration::new(Role::Checker, |_| Self {
                fault: fault.clone(),
                advice: advice.clone(),
                ..Self::default()
            }))
        }))
    }

    fn checks_derivatives(&self) -> bool {
        true
    }

    fn observe_derivative(&self, step: &Derivative) {
        let Derivative { op, line, pass, index, result, operands, .. } = *step;
        let Some(found) = self.fault.get().is_none().then(|| non_finite(result)).flatten() else { return };
        if health(&found) > worst(operands.iter().map(|operand| operand.2)).max(worst_attribute(step.attrs)) {
            let (pass, result, spec) = (pass.name(), pass.result_name(), result.spec());
            self.blame(
                format!(
                    "{op:?} made {found} of {spec}, the {result} {index}, in the {pass} pass; it was called at {line}"
                ),
                operands.iter().map(|&(role, index, tensor)| (format!("{role} {index}"), tensor)),
            );
        }
    }
}

fn is_variable(tensor: &Tensor) -> bool {
    tensor.handle::<VariableCell>().is_some()
}

fn variables<'a>(inputs: &'a [Input]) -> impl Iterator<Item = &'a Tensor> {
    inputs.iter().map(|x| &**x).filter(|x| is_variable(x))
}

fn non_finite(tensor: &Tensor) -> Option<NonFinite> {
    NonFinite::find(&tensor.dtype().is_differentiable().then(|| values(tensor))??).ok()?
}

fn health(found: &NonFinite) -> Health {
    if found.nans > 0 { Health::Nan } else { Health::Infinite }
}

fn worst<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Health {
    tensors.filter_map(non_finite).map(|found| health(&found)).max().unwrap_or_default()
}

/// An op may be asked for such values outright, as when padding with `-Inf`.
fn worst_attribute(attrs: &Attrs) -> Health {
    let health = |attr: &Attr| match attr {
        Attr::Float(value) if value.is_nan() => Health::Nan,
        Attr::Float(value) if value.is_infinite() => Health::Infinite,
        _ => Health::Finite,
    };
    attrs.iter().map(|(_, attr)| health(attr)).max().unwrap_or_default()
}

/// The range of a tensor's finite values, and what else it holds.
fn describe(tensor: &Tensor) -> String {
    let Some(tensor) = &values(tensor) else { return String::new() };
    let finite = tensor.to_f64s().into_iter().filter(|x| x.is_finite());
    let (least, most) = finite.fold((f64::INFINITY, f64::NEG_INFINITY), |(a, b), x| (a.min(x), b.max(x)));
    let range = if least <= most { format!(" from {} to {}", brief(least), brief(most)) } else { String::new() };
    range + &non_finite(tensor).map(|found| format!(", with {found}")).unwrap_or_default()
}

/// Six significant digits at most.
fn brief(value: f64) -> String {
    let rounded: f64 = format!("{value:.5e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-4..1e7).contains(&rounded.abs()) { rounded.to_string() } else { format!("{rounded:e}") }
}
