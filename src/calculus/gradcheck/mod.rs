//! Checks the tape against central differences.

mod differences;
mod subject;

use self::differences::{Differences, Finding};
use self::subject::{Subject, Weights};
use super::{TensorInputs, TensorOutputs};
use crate::eager::no_grad;
use crate::error::{Error, Result, ensure, error};
use crate::state::Rng;
use crate::tensor::{DType, Tensor};

/// Up to this many elements are checked one at a time.
const EXHAUSTIVE: usize = 48;
/// The relative error in one derivative that counts as wrong.
const TOLERANCE: f64 = 1e-5;
/// How far the two modes may differ by rounding alone, relative to the largest derivative or to 1.
const ROUNDING: f64 = 1e-10;

/// Compares a function's first and second derivatives with central differences, and forward mode with both.
///
/// Float inputs are cast to f64, and the function must compute in f64. Complex ones are cast to c128, and each of their
/// parts is checked. Other inputs are passed as they are. Small
/// Jacobians are checked entry by entry, and large ones by random projections, which are narrowed down to one element
/// if they disagree. The step adapts to the function, so it can be checked at very large or very small values.
///
/// ```
/// use gradtape::prelude::*;
///
/// let (a, b) = (Tensor::new([[0.5, -1.0]]), Tensor::new([[2.0], [0.25]]));
/// gradcheck([&a, &b], |[a, b]| a.matmul(b).tanh())?;
///
/// // `stop_gradient` alters the gradient on purpose, so it disagrees with differences.
/// let error = gradcheck([&a], |[a]| a * a.stop_gradient()).unwrap_err();
/// assert!(error.message().contains("input 0 at [0, 0]"));
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// - `Internal` if a derivative is wrong by more than 1 part in 10⁵, and by more than differences can resolve. The
///   message names the input, the index and both values. A point exactly on a kink, such as `relu` at 0, fails too.
/// - `InvalidArgument` if there is nothing to check, or the function gives NaN, or differs from one call to the next.
/// - Any error of the function or its gradient.
pub fn gradcheck<I: TensorInputs, R: TensorOutputs>(inputs: I, function: impl Fn(I::Lent<'_>) -> R) -> Result<()> {
    GradCheck::new().run(inputs, function)
}

/// [`gradcheck`] with options: `GradCheck::new().order(1).run([&x], |[x]| x.sin())`.
#[derive(Clone, Debug)]
#[must_use = "call `run` to make the check"]
pub struct GradCheck {
    order: usize,
    seed: u64,
    forward: bool,
}

impl GradCheck {
    /// The options that [`gradcheck`] uses.
    pub fn new() -> Self {
        Self { order: 2, seed: 0, forward: true }
    }

    /// The highest order of derivative to check. It is 2 by default.
    pub fn order(self, order: usize) -> Self {
        Self { order, ..self }
    }

    /// The seed of the random projections. It is 0 by default.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether to check forward mode too, as is done by default.
    pub fn forward(self, forward: bool) -> Self {
        Self { forward, ..self }
    }

    /// Makes the check.
    ///
    /// # Errors
    /// As for [`gradcheck`].
    pub fn run<I: TensorInputs, R: TensorOutputs>(&self, inputs: I, function: impl Fn(I::Lent<'_>) -> R) -> Result<()> {
        let function = |inputs: &[Tensor]| I::lend(inputs, &function).into_tensors();
        no_grad(|| self.check(&Subject::new(&inputs.to_tensors(), &function)?, 1, &Rng::new(self.seed)))
    }

    fn check(&self, subject: &Subject, order: usize, rng: &Rng) -> Result<()> {
        ensure!(order <= self.order, "gradcheck: the order must be at least 1");
        let checked = check_jacobian(subject, self.forward, rng);
        checked.map_err(|error| error.context(format_args!("gradcheck, at order {order}")))?;
        if order == self.order {
            return Ok(());
        }
        let upstream = random_weights(subject.finite_outputs(), rng);
        subject.with_gradient(&upstream, &|gradient| self.check(gradient, order + 1, rng))
    }
}

impl Default for GradCheck {
    fn default() -> Self {
        Self::new()
    }
}

/// Weights of either sign. None is near 0, where it would hide an error, or is 1, where it would hide a rule that
/// forgets to use it.
fn random_weights(positions: Vec<usize>, rng: &Rng) -> Weights {
    let draws = rng.uniform([positions.len()], DType::F64).to_f64s();
    positions
        .into_iter()
        .zip(draws)
        .map(|(position, u)| (position, (u - 0.5) * 0.9 + 0.5f64.copysign(u - 0.5)))
        .collect()
}

/// Each position alone if there are few, and otherwise all together.
fn projections(weights: Weights) -> Vec<Weights> {
    if weights.len() <= EXHAUSTIVE { weights.into_iter().map(|weight| vec![weight]).collect() } else { vec![weights] }
}

fn check_jacobian(subject: &Subject, forward: bool, rng: &Rng) -> Result<()> {
    let mut seeds = projections(random_weights(subject.finite_outputs(), rng));
    // A rule that is not linear in its upstream gradient may be right for every single element.
    seeds.push(random_weights(subject.finite_outputs(), rng));
    let gradients = subject.gradients(&seeds)?;
    for (nth, input) in subject.float_inputs().enumerate() {
        for direction in projections(random_weights((0..subject.input(input).spec().real_count()).collect(), rng)) {
            let mut differences = Differences::new(subject, input, direction);
            for (seed, gradient) in seeds.iter().zip(&gradients) {
                if let Some(finding) = differences.disagreement(seed, &gradient[nth], TOLERANCE) {
                    return Err(mismatch(subject, input, &finding));
                }
            }
        }
        if forward {
            check_forward(subject, input, seeds.iter().zip(gradients.iter().map(|each| &*each[nth])), rng)?;
        }
    }
    Ok(())
}

/// Once the tape's `Jᵀv` is known to be right for each seed `v`, forward mode's `Ju` must give `⟨v, Ju⟩ = ⟨Jᵀv, u⟩`.
fn check_forward<'a>(
    subject: &Subject,
    input: usize,
    gradients: impl Iterator<Item = (&'a Weights, &'a [f64])>,
    rng: &Rng,
) -> Result<()> {
    let point = subject.input(input).to_f64s();
    let direction = random_weights((0..point.len()).filter(|&element| point[element].is_finite()).collect(), rng);
    let tangents = subject.tangents(input, &direction);
    let tangents =
        tangents.map_err(|error| error.context("in forward mode, which `GradCheck::forward` can leave out"))?;
    // A weighted sum, and the size of its terms.
    let dot = |weights: &Weights, values: &[f64]| {
        let terms = weights.iter().map(|&(at, weight)| weight * values[at]);
        terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()))
    };
    let sums: Vec<_> = gradients.map(|(seed, gradient)| (seed, dot(&direction, gradient))).collect();
    let largest = sums.iter().map(|(_, (_, size))| *size).filter(|size| size.is_finite()).fold(1.0, f64::max);
    for (seed, (reverse, size)) in sums.into_iter().filter(|(_, (sum, _))| sum.is_finite()) {
        let (forward, _) = dot(seed, &tangents);
        if !forward.is_finite() || (forward - reverse).abs() > TOLERANCE * size + ROUNDING * largest {
            let output = if let [(at, _)] = seed[..] { subject.name_output(at) } else { "all outputs".to_owned() };
            return Err(error!(
                Internal,
                "a random projection of the derivative of {output} by {} is {forward:?} in forward mode, \
                 but {reverse:?} on the tape",
                subject.input_name(input)
            ));
        }
    }
    Ok(())
}

fn mismatch(subject: &Subject, input: usize, finding: &Finding) -> Error {
    let output = finding.output.map_or("a random weighted sum of all outputs".into(), |at| subject.name_output(at));
    let input = subject.name_input(input, finding.element);
    // Differences have no more digits than these.
    let [tape, differences] = [finding.tape, finding.differences].map(|x| format!("{x:.6e}").parse().unwrap_or(x));
    error!(
        Internal,
        "the derivative of {output} by {input} is {tape:?} on the tape, but {differences:?} by central differences"
    )
}
