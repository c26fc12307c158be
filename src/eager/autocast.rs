//! Mixed precision: the dtypes that an op's inputs are converted to while the mode is on.
//!
//! The conversions are ordinary ops, which tapes and tracers see. So the mode is for the user's own code alone, and is
//! suspended in whatever runs those ops again or derives others from them: kernels, rules, graphs and passes.

use std::sync::OnceLock;

use smallvec::SmallVec;

use super::attrs::Attrs;
use super::backend::Remote;
use super::context::{Modes, Restore};
use super::facts::Autocast;
use super::op::{Effect, Input, Op};
use crate::tensor::{DType, Tensor};

/// The op that converts, which is defined above this layer.
static CAST: OnceLock<&'static Op> = OnceLock::new();

/// Products run in `dtype` until the result is dropped.
pub(crate) fn enter(dtype: DType, cast: &'static Op) -> Restore<Modes> {
    CAST.get_or_init(|| cast);
    Modes::current().with_autocast(Some(dtype)).enter()
}

pub(super) fn cast_op() -> &'static Op {
    CAST.get().expect("the mode has been entered")
}

#[inline]
pub(crate) fn is_on() -> bool {
    Modes::current().autocast.is_some()
}

/// Ops take their inputs as they are, until it is dropped.
#[must_use]
pub(crate) struct Suspended {
    dtype: Option<DType>,
    _modes: Option<Restore<Modes>>,
}

#[inline]
pub(crate) fn suspend() -> Suspended {
    let modes = Modes::current();
    Suspended { dtype: modes.autocast, _modes: modes.autocast.map(|_| modes.with_autocast(None).enter()) }
}

impl Suspended {
    pub(crate) fn was_on(&self) -> bool {
        self.dtype.is_some()
    }

    /// Runs a closure of the user's in the mode as it was.
    pub(crate) fn resume<R>(&self, body: impl FnOnce() -> R) -> R {
        let _modes = self.dtype.map(|dtype| Modes::current().with_autocast(Some(dtype)).enter());
        body()
    }
}

/// Whether the mode converts to and from this dtype.
pub(crate) fn converts(dtype: DType) -> bool {
    dtype.widened() == DType::F32
}

/// Whether an op takes these two dtypes as one, here and now.
pub(crate) fn are_alike(a: DType, b: DType) -> bool {
    a == b || (converts(a) && converts(b) && is_on())
}

/// The dtype of a loss, a statistic or a normalisation of values that have this one.
pub(crate) fn full(dtype: DType) -> DType {
    if is_on() { dtype.widened() } else { dtype }
}

/// The positions of the inputs that must be converted, when products run in `narrow`, and the dtype that they get.
pub(super) fn conversions(op: &Op, inputs: &[Input], attrs: &Attrs, narrow: DType) -> (SmallVec<[usize; 4]>, DType) {
    let floats = || (0..inputs.len()).filter(|&at| converts(inputs[at].dtype()) && !is_handle(&inputs[at]));
    let to = |dtype| (floats().filter(|&at| inputs[at].dtype() != dtype).collect(), dtype);
    let unchanged = (SmallVec::new(), narrow);
    if !(op.is_built_in() || op.is_portable()) {
        // A user's kernel was written for the f32 that it gets outside the mode, unless its inference says otherwise.
        let mut specs = Vec::from_iter(inputs.iter().map(|input| input.spec().clone()));
        floats().for_each(|at| specs[at] = specs[at].with_dtype(DType::F32));
        return if op.output_specs(&Vec::from_iter(&specs), attrs).is_ok() { to(DType::F32) } else { unchanged };
    }
    if matches!(op.effect(), Effect::Assigns | Effect::Updates { .. }) {
        return if converts(inputs[0].dtype()) { to(inputs[0].dtype()) } else { unchanged };
    }
    let is_mixed = || floats().zip(floats().skip(1)).any(|(a, b)| inputs[a].dtype() != inputs[b].dtype());
    match op.facts.autocast {
        // An op that holds functions has inputs that never meet, and whose dtypes those functions rely on.
        _ if op.composite().is_some() || !op.is_built_in() => unchanged,
        // Beside an f64, the error should name the dtypes as they were given.
        Autocast::Half if floats().count() == inputs.iter().filter(|x| x.dtype().is_differentiable()).count() => {
            to(narrow)
        }
        Autocast::Full => to(DType::F32),
        Autocast::Half | Autocast::Follows if is_mixed() => to(DType::F32),
        Autocast::Half | Autocast::Follows => unchanged,
    }
}

fn is_handle(tensor: &Tensor) -> bool {
    tensor.is_opaque() && tensor.handle::<Remote>().is_none()
}
