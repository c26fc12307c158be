//! Strong zeros: a derivative that is exactly zero stays zero, whatever slope it meets.
//!
//! No rule knows of this. A rule is linear in the derivative that it is given, so a zero can meet a slope only in a step
//! that is linear in one operand and not in all, such as a product. An observer follows what descends from that
//! derivative, and mends the results of those steps.

mod steps;

use std::any::Any;
use std::cell::{Cell, RefCell};

use hashbrown::HashSet;

use crate::eager::backend::values;
use crate::eager::context::Modes;
use crate::eager::observers::{self, Audience, Event, Observer, Registration, Role};
use crate::eager::{Input, Op, execute};
use crate::error::Result;
use crate::ops::validate::NonFinite;
use crate::tensor::{Tensor, TensorId};

pub(super) use steps::applies_slope;

/// Runs `body` with strong zeros: in its derivatives, a gradient or tangent that is exactly zero stays zero, whatever
/// slope it meets. So no NaN comes from a branch that is not taken, or from a value that is masked or clamped.
///
/// ```
/// use gradtape::prelude::*;
///
/// let (x, root) = (Tensor::new(-1.0), |x: &Tensor| x.gt(0.0).select(x.sqrt(), 0.0));
/// assert!(grad(&x, root)?.item::<f64>().is_nan());
/// assert_eq!(with_strong_zeros(|| grad(&x, root))?.item::<f64>(), 0.0);
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// It holds for [`grad`](crate::grad) and the other functions of closures, and for each tape and accumulator that
/// starts or is differentiated within `body`. It is not the default, because it also hides limits that are not zero:
/// `x.sqrt().square()` gets the gradient 0 at 0.
pub fn with_strong_zeros<R>(body: impl FnOnce() -> R) -> R {
    let _modes = Modes::current().with_strong_zeros(true).enter();
    body()
}

/// Has the steps of rules mended, until it is dropped.
pub(super) struct Mending(Option<Registration<Mender>>);

impl Mending {
    /// `None` unless the modes ask for it. A pass within another's rule shares its observer.
    pub(super) fn if_strong() -> Option<Self> {
        let start = || Registration::new(Role::Checker, |_| Mender::default());
        Modes::current().strong_zeros.then(|| Self(with_listening_mender(|_| ()).is_none().then(start)))
    }

    /// Names the derivatives that the next rule is given.
    pub(super) fn follow<'a>(&self, derivatives: impl Iterator<Item = &'a Tensor>) {
        let ids = derivatives.map(Tensor::id);
        match &self.0 {
            Some(own) => *own.observer.derivatives.borrow_mut() = ids.collect(),
            None => drop(with_listening_mender(|shared| shared.derivatives.borrow_mut().extend(ids))),
        }
    }
}

fn with_listening_mender(use_it: impl FnOnce(&Mender)) -> Option<()> {
    let audience = Audience::current()?;
    let mut menders = audience.checkers().filter_map(|checker| (checker as &dyn Any).downcast_ref::<Mender>());
    menders.find(|mender| !mender.is_busy.get()).map(use_it)
}

/// How many NaNs a step would have made with strong zeros, if the inputs that are `chosen` are derivatives.
pub(super) fn nans_if_mended(event: &Event, chosen: impl Fn(usize) -> bool) -> Option<usize> {
    let _muted = observers::mute();
    let mut inputs: Vec<Input> = event.inputs.iter().map(|x| x.alias().into()).collect();
    let derivatives = inputs.iter().enumerate().filter(|it| chosen(it.0)).map(|it| it.1.id()).collect();
    let _mender = Registration::new(Role::Checker, |_| Mender {
        derivatives: RefCell::new(derivatives),
        is_busy: Cell::new(false),
    });
    Some(nans(&execute(event.op, &mut inputs, event.attrs, event.line).ok()?))
}

/// Those that can be seen: a traced tensor has none.
pub(super) fn nans(tensors: &[Tensor]) -> usize {
    tensors.iter().filter_map(|x| NonFinite::find(&values(x)?).ok()?).map(|found| found.nans).sum()
}

#[derive(Default)]
struct Mender {
    /// What descends from the derivatives that the rule was given.
    derivatives: RefCell<HashSet<TensorId>>,
    /// While it runs ops of its own.
    is_busy: Cell<bool>,
}

impl Mender {
    fn is_derivative(&self, tensor: &Tensor) -> bool {
        self.derivatives.borrow().contains(&tensor.id())
    }

    fn add(&self, outputs: &[Tensor]) {
        self.derivatives.borrow_mut().extend(outputs.iter().filter(|y| y.dtype().is_differentiable()).map(Tensor::id));
    }

    fn mends(&self, op: &Op, inputs: &[Input]) -> bool {
        !self.is_busy.get() && (0..inputs.len()).any(|at| applies_slope(op, at) && self.is_derivative(&inputs[at]))
    }
}

impl Observer for Mender {
    fn needs_input(&self, op: &'static Op, inputs: &[Input], _: usize) -> bool {
        self.mends(op, inputs)
    }

    fn observe(&self, event: &Event) -> Result<()> {
        if event.inputs.iter().any(|x| self.is_derivative(x)) {
            self.add(event.outputs);
        }
        Ok(())
    }

    fn amend(&self, event: &Event) -> Result<Option<Vec<Tensor>>> {
        // What is traced or on a device cannot be looked at for free, so it is always mended.
        let is_suspect = || event.outputs.iter().any(Tensor::is_opaque) || nans(event.outputs) > 0;
        if !(self.mends(event.op, event.inputs) && is_suspect()) {
            return Ok(None);
        }
        let is_derivative = |at: usize| applies_slope(event.op, at) && self.is_derivative(&event.inputs[at]);
        let derivatives: Vec<_> = (0..event.inputs.len()).filter(|&at| is_derivative(at)).collect();
        let mended = match steps::direct_way(event.op) {
            Some(way) => {
                self.is_busy.set(true);
                let mended = way(event, &derivatives);
                self.is_busy.set(false);
                vec![mended?]
            }
            None => steps::by_decomposition(event)?,
        };
        self.add(&mended);
        Ok(Some(mended))
    }
}
