//! Forward mode from reverse mode. A gradient function is linear in the gradient that it is given, `u ↦ Jᵀu`, so
//! differentiating it by `u` gives `t ↦ Jt`, whatever `u` is.

use crate::eager::backend::values;
use crate::error::{Error, Result, error};
use crate::gradients::own::CUSTOM_GRADIENT;
use crate::ops::division::{FLOOR_DIVIDE, REMAINDER};
use crate::ops::unary::{CEIL, FLOOR, ROUND, SIGN};
use crate::tape::history::Kind;
use crate::tape::slots::Standing;
use crate::tape::{GradientTape, OrNone, Seeded};
use crate::tensor::Tensor;

const REFUSAL: &str = "forward mode transposes the gradient function, but that";

/// The transpose of a linear function from tensors to tensors.
pub(crate) struct Transpose {
    tape: GradientTape,
    probes: Vec<Tensor>,
    /// The function's results for the probes. `None` is zero.
    images: Vec<Option<Tensor>>,
}

impl Transpose {
    /// Runs `function` once, on tensors like these `arguments`.
    pub(crate) fn of<'a>(
        arguments: impl Iterator<Item = &'a Tensor>,
        function: impl FnOnce(&[Tensor]) -> Result<Vec<Option<Tensor>>>,
    ) -> Result<Self> {
        let tape = GradientTape::options().watch_variables(false).start();
        let probes: Vec<_> = arguments.map(|like| Tensor::repeated(1.0, like.spec()).placed_like(like)).collect();
        tape.watch(&probes);
        let images = function(&probes)?;
        let transpose = Self { tape, probes, images };
        for image in transpose.images.iter().flatten() {
            match transpose.standing(image) {
                Some(Standing::Tracked) => {}
                Some(Standing::PastCut) => return Err(not_linear()),
                _ if values(image).is_none_or(|it| it.to_f64s().iter().all(|&value| value == 0.0)) => {}
                _ => return Err(cannot_transpose("does not compute its result from the upstream gradient by ops")),
            }
        }
        if transpose.has_steps() { Err(not_linear()) } else { Ok(transpose) }
    }

    /// Takes a tensor like each of the function's results, and gives one like each of its arguments. `None` is zero.
    pub(crate) fn apply(&self, tangents: &[Option<Tensor>]) -> Result<Vec<Option<Tensor>>> {
        let pairs = self.images.iter().zip(tangents);
        let seeded: Vec<_> = pairs.filter_map(|(image, t)| Some(Seeded(image.as_ref()?, t.as_ref()?))).collect();
        let results = self.tape.gradient_retained(seeded, OrNone(&self.probes))?;
        // The derivative of a linear function does not depend on where it is taken.
        let depends_on_probes = |it| matches!(self.standing(it), Some(Standing::Tracked | Standing::PastCut));
        if results.iter().flatten().any(depends_on_probes) { Err(not_linear()) } else { Ok(results) }
    }

    /// Whether an error says that the function has no transpose, and is not one of the function's own.
    pub(crate) fn has_refused(error: &Error) -> bool {
        error.message().starts_with(REFUSAL)
    }

    /// Makes each further [`apply`](Self::apply) cheaper, by no longer checking that the function is linear.
    pub(crate) fn trust(&self) {
        self.tape.stop();
    }

    /// Whether a result depends on the probes through something whose derivative is zero, such as rounding or a
    /// comparison. The derivative of the function would not show it.
    fn has_steps(&self) -> bool {
        let history = self.tape.history().borrow();
        let mut reached = vec![false; history.slots.len()];
        let images = self.images.iter().flatten().filter_map(|image| history.slots.find(image.header()));
        images.for_each(|(slot, _)| reached[slot as usize] = true);
        for record in history.records.iter().rev() {
            if !record.is_on_the_way(&reached) {
                continue;
            }
            if matches!(record.kind, Kind::Op(op) if [&SIGN, &FLOOR, &CEIL, &ROUND, &FLOOR_DIVIDE, &REMAINDER].contains(&op))
            {
                return true;
            }
            for input in record.inputs() {
                match history.slots.find(input.held.header()) {
                    Some((slot, Standing::Tracked)) => reached[slot as usize] = true,
                    // A `custom_gradient` takes its own results through a cut.
                    Some((_, Standing::PastCut)) if record.kind != Kind::Op(&CUSTOM_GRADIENT) => return true,
                    _ => {}
                }
            }
        }
        false
    }

    fn standing(&self, tensor: &Tensor) -> Option<Standing> {
        self.tape.history().borrow().slots.find(tensor.header()).map(|found| found.1)
    }
}

fn not_linear() -> Error {
    cannot_transpose("is not linear in the upstream gradient")
}

fn cannot_transpose(why: &str) -> Error {
    error!(FailedPrecondition, "{REFUSAL} {why}")
}
