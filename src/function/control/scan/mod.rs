//! A loop over the first axis of some tensors, which carries a state.

pub(in crate::function) mod derivatives;
pub(in crate::function) mod run;

use std::panic::Location;

use self::derivatives::{gradients, tangents};
use self::run::{call, infer, kernel, slices_of, step_through, trace_scan};
use super::closure::{check_carried, specs};
use crate::eager::{AttrType, Composite, Flow, Line, Op, Primitive, autocast, define_ops};
use crate::error::Result;
use crate::function::bodies::ScanForm;
use crate::function::skeleton::Skeleton;
use crate::function::tensors::{Returned, Tensors};
use crate::function::tracer::{self, Body};
use crate::tape::Derivatives;
use crate::tensor::Tensor;

define_ops!(
    /// Inputs: the carried tensors, the scanned ones, and captures. Outputs: the carried tensors at the end, the body's
    /// other results stacked, and with `history` the carried tensors before each step, stacked.
    pub(in crate::function) static SCAN: Op = Op::new("Scan", 1..=usize::MAX, infer, kernel)
        .with_attrs(&[
            ("body", AttrType::Object),
            ("carried", AttrType::Int),
            ("scanned", AttrType::Int),
            ("reverse", AttrType::Bool),
            ("history", AttrType::Bool),
        ])
        .with_primitive(|_, attrs| {
            let ScanForm { carried, scanned, reverse } = ScanForm::of(attrs);
            (!attrs.bool("history")).then_some(Primitive::Scan { carried, scanned, reverse })
        })
        .with_decomposition(|inputs, attrs| call(&SCAN, inputs.to_vec(), attrs, Location::caller()))
        .holding_functions(&Composite { flow: Flow::Scan, call, derivatives: &DERIVATIVES });
);

static DERIVATIVES: Derivatives =
    Derivatives { gradients: |pull| gradients(&SCAN, ScanForm::of(pull.attrs), pull), tangents };

/// Runs `body(state, x)` for each slice `x` along the first axis of `xs`. It returns the next state and a result,
/// which may be `()`. `scan` returns the last state, and the results stacked.
///
/// A trace holds the body once, however long the loop is, where a Rust loop would be unrolled. The body may capture
/// tracked tensors and variables.
///
/// ```
/// use gradtape::{function::scan, prelude::*};
///
/// let sums = function(|[xs]| scan(Tensor::new(0.0), xs.clone(), |sum, x| (&sum + &x, sum + x)));
/// assert_eq!(sums.call([&Tensor::new([1.0, 2.0, 3.0])])?, (Tensor::new(6.0), Tensor::new([1.0, 3.0, 6.0])));
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// The body's, and `InvalidArgument` unless `xs` share a first axis and the state keeps its structure, shapes and
/// dtypes.
#[track_caller]
pub fn scan<S: Tensors, X: Tensors, Y: Tensors, R: Returned<Value = (S, Y)>>(
    state: S,
    xs: X,
    mut body: impl FnMut(S, X) -> R,
) -> Result<(S, Y)> {
    let mode = autocast::suspend();
    let state = mode.widened(state);
    let ((states, state), (slices, xs), mut results) = (Skeleton::of(state), Skeleton::of(xs), None::<Skeleton<Y>>);
    let outputs = scan_tensors(state, xs, false, Location::caller(), &mut |arguments| {
        let arguments = &mut arguments.into_iter();
        let (state, result) = mode.resume(|| body(states.fill(arguments), slices.fill(arguments))).into_value()?;
        let mut outputs = states.take_from(mode.widened(state), "the state of the scan")?;
        // A trace may run the closure twice, and the second run counts.
        if tracer::is_tracing() || results.is_none() {
            results = Some(Skeleton::of(result.clone()).0);
        }
        outputs.extend(results.as_ref().expect("it was just set").take_from(result, "the result of a step")?);
        Ok(outputs)
    })?;
    let outputs = &mut outputs.into_iter();
    Ok((states.fill(outputs), results.expect("the body has run").fill(outputs)))
}

/// [`scan`] on lists of tensors.
pub(in crate::function) fn scan_tensors(
    state: Vec<Tensor>,
    xs: Vec<Tensor>,
    reverse: bool,
    line: Line,
    body: Body,
) -> Result<Vec<Tensor>> {
    let (carried, (length, _)) = (specs(&state), slices_of(&specs(&xs))?);
    let body: Body = &mut |arguments| {
        let results = body(arguments)?;
        check_carried(&carried, &results[..carried.len()]).map(|()| results)
    };
    // With no step to take, only a trace can tell the shapes of the results.
    if length > 0 && !tracer::is_tracing() {
        return step_through(state, &xs, reverse, body);
    }
    trace_scan(&SCAN, state, xs, reverse, line, body)
}
