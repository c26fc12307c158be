//! Derivatives of closures, and checks of them.

mod arguments;
mod custom_jvp;
mod gradcheck;
mod matrices;
mod products;
mod signature;

pub use arguments::{Arguments, Evaluation};
pub use custom_jvp::custom_jvp;
pub use gradcheck::{GradCheck, gradcheck};
pub(crate) use matrices::probe;
pub use matrices::{hessian, jacobian};
pub use products::{Pullback, grad, hvp, jvp, value_and_grad, vjp};
pub use signature::{TensorInputs, TensorOutputs};
