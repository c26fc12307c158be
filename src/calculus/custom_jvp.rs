//! A function with a tangent rule that the user writes.

use std::sync::Arc;

use super::TensorOutputs;
use crate::eager::{Forward, Input};
use crate::error::{Error, Result, error};
use crate::gradients::own::CUSTOM_GRADIENT;
use crate::gradients::{Backward, ContributionList};
use crate::tape::{CustomRule, Outputs, Transpose, run_tangent_rule, with_custom_rule};
use crate::tensor::Tensor;

/// Runs `forward` on `inputs`, an array or slice of tensors, and gives the result the tangent rule `tangents`.
///
/// The rule returns a tangent for each output, from the [inputs](Forward::input), [their tangents](Forward::tangent)
/// and the [outputs](Forward::output). It must be linear in the tangents, since reverse mode transposes it. If it is
/// written in ops, the result has derivatives of every order. The rest is as for
/// [`custom_gradient`](crate::custom_gradient).
///
/// ```
/// use gradtape::prelude::*;
///
/// // The plain gradient of this formula is NaN where the exponential overflows.
/// let softplus = |x: &Tensor| custom_jvp([x], |[x]| x.exp().log1p(), |f| f.tangent(0) * f.input(0).sigmoid());
/// assert_eq!(grad(&Tensor::new(1000.0), softplus)?, Tensor::new(1.0));
/// assert_eq!(hessian(&Tensor::new(0.0), softplus)?, Tensor::new(0.25));
/// # Ok::<(), gradtape::Error>(())
/// ```
#[track_caller]
pub fn custom_jvp<I, R, T>(
    inputs: I,
    forward: impl FnOnce(I) -> R,
    tangents: impl Fn(&Forward) -> T + Send + Sync + 'static,
) -> R
where
    I: IntoIterator<Item: AsRef<Tensor>> + Copy,
    R: Outputs,
    T: TensorOutputs,
{
    with_custom_rule(inputs, forward, Box::new(UsersTangents(Arc::new(move |call| tangents(call).into_tensors()))))
}

type Rule = dyn Fn(&Forward) -> Result<Vec<Tensor>> + Send + Sync;

struct UsersTangents(Arc<Rule>);

impl UsersTangents {
    fn run(&self, call: &Forward) -> Result<Vec<Option<Tensor>>> {
        let rule = self.0.clone();
        run_tangent_rule(&CUSTOM_GRADIENT, call, move |call: &Forward| {
            let (tangents, outputs) = (rule(call)?, call.outputs);
            if tangents.len() != outputs.len() {
                return Err(error!(Internal, "it returned {} tangents for {} outputs", tangents.len(), outputs.len()));
            }
            Ok(tangents.into_iter().zip(outputs).map(|(it, y)| y.dtype().is_differentiable().then_some(it)).collect())
        })
    }
}

impl CustomRule for UsersTangents {
    fn name(&self) -> &'static str {
        "custom_jvp"
    }

    fn gradients(&self, b: &Backward, list: &mut ContributionList) -> Result<()> {
        let inputs = &Vec::from_iter((0..b.input_count()).map(|at| Input::from(b.input(at))));
        let outputs = &Vec::from_iter((0..b.output_count()).map(|at| b.output(at).clone()));
        let transpose = Transpose::of((0..inputs.len()).filter(|&at| b.wants(at)).map(|at| b.input(at)), |probes| {
            let mut probes = probes.iter().cloned();
            let tangents = &Vec::from_iter((0..inputs.len()).map(|at| b.if_wanted(at, || probes.next()).flatten()));
            self.run(&Forward { inputs, tangents, outputs, attrs: b.attrs() })
        });
        let upstream = Vec::from_iter((0..outputs.len()).map(|at| b.try_upstream(at).cloned()));
        let mut gradients = transpose.and_then(|it| it.apply(&upstream)).map_err(in_its_own_terms)?.into_iter();
        let dense = |at| b.if_wanted(at, || gradients.next().flatten().unwrap_or_else(|| b.input(at).zeros_like()));
        list.extend((0..inputs.len()).map(dense).map(Into::into));
        Ok(())
    }

    fn tangents(&self, call: &Forward) -> Option<Result<Vec<Option<Tensor>>>> {
        Some(self.run(call))
    }
}

fn in_its_own_terms(error: Error) -> Error {
    match Transpose::has_refused(&error) {
        true => error!(
            FailedPrecondition,
            "reverse mode transposes the rule of `custom_jvp`, but that is not linear in the tangents, in ops that it \
             can follow"
        ),
        false => error,
    }
}
