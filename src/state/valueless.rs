//! Tensors with a shape and a dtype but no values, which stand in for weights until those are loaded.

use std::sync::{Arc, LazyLock};

use crate::eager::backend::{Backend, Remote, Runner, owner};
use crate::eager::context::Modes;
use crate::eager::{Call, Effect, Input, Line, Op};
use crate::error::{Error, Result, error};
use crate::ops::views::CAST;
use crate::tensor::{Spec, Tensor};

/// Runs `build`, in which weights get no first values, and so take neither time nor memory. Load them before use.
///
/// ```
/// # #[cfg(feature = "train")] {
/// use gradtape::{nn::Linear, prelude::*, train::Checkpoint, without_values};
///
/// # Checkpoint::new(&Linear::new(4, 2, &Rng::new(0))).save("mem://linear.safetensors")?;
/// let model = without_values(|| Linear::new(4, 2, &Rng::new(0)));
/// Checkpoint::new(&model).load("mem://linear.safetensors")?;
/// assert_eq!(model.forward(&Tensor::ones([4], DType::F32)).shape(), [2]);
/// # }
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// It is the draws of [`Rng::uniform`](crate::Rng::uniform) and [`Rng::normal`](crate::Rng::normal) that have no
/// values, and whatever `build` computes from them. Constants, such as a mask or a table of positions, are made as
/// usual. Outside `build`, a tensor with no values can only be cast or replaced: any other use is an error.
pub fn without_values<R>(build: impl FnOnce() -> R) -> R {
    let _modes = Modes { without_values: true, ..Modes::current() }.enter();
    build()
}

struct Valueless;

static VALUELESS: LazyLock<Arc<dyn Backend>> = LazyLock::new(|| Arc::new(Valueless));

pub(super) fn valueless(spec: Spec) -> Tensor {
    Remote { value: Box::new(()), backend: VALUELESS.clone() }.into_tensor(spec)
}

fn is_valueless(tensor: &Tensor) -> bool {
    owner(tensor).is_some_and(|backend| Arc::ptr_eq(&backend, &VALUELESS))
}

impl Backend for Valueless {
    fn place(&self, op: &'static Op, inputs: &mut [Input], _: Line) -> Result<Runner> {
        let is_building = Modes::current().without_values;
        match op.effect() {
            Effect::Reads | Effect::Creates => Ok(Runner::Kernel),
            Effect::Assigns if is_building || !is_valueless(&inputs[1]) => Ok(Runner::Kernel),
            // A variable that has values would keep them as they were.
            Effect::Updates { .. } if !is_valueless(&inputs[0]) => Err(no_values()),
            _ if is_building || *op == CAST => Ok(Runner::This),
            _ => Err(no_values()),
        }
    }

    fn execute(self: Arc<Self>, call: &mut Call) -> Result<Vec<Tensor>> {
        Ok(call.outputs.iter().cloned().map(valueless).collect())
    }

    fn fetch(&self, tensor: &Tensor) -> Result<Tensor> {
        Err(no_values().context(tensor.spec()))
    }

    fn device(&self) -> String {
        Tensor::new(false).device_name()
    }

    fn summary(&self, tensor: &Tensor) -> Option<String> {
        Some(format!("<{} with no values>", tensor.spec()))
    }
}

fn no_values() -> Error {
    error!(FailedPrecondition, "a tensor that was made within `without_values` has none yet: load or assign it first")
}
