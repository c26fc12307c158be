//! Variables that last for one call of a function.

use crate::eager::{Call, Effect, Op};
use crate::error::Result;
use crate::ops::like_input;
use crate::state::Variable;
use crate::tensor::Tensor;

/// The handle of a new variable that starts at the first input. The gradients of its reads go to the second input, if
/// there is one: within a loop it stands in for a variable outside, whose every read must add to one gradient.
pub(super) static NEW_VARIABLE: Op =
    Op::new("NewVariable", 1..=2, like_input, new_variable).with_effect(Effect::Creates).portable();

fn new_variable(call: &mut Call) -> Result<Vec<Tensor>> {
    Ok(vec![Variable::new(call.input(0).clone()).frozen().handle().clone()])
}
