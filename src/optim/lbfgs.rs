//! Limited-memory BFGS.

use super::line_search::{LineSearch, Trial};
use super::parameters::{counter, non_negative};
use crate::{Code, DType, Error, Fallible, GradientTape, Module, Result, Tensor, Variable, no_grad};

/// A pair whose curvature is below this would spoil the estimate of the Hessian.
const LEAST_CURVATURE: f64 = 1e-10;

/// L-BFGS with a strong Wolfe line search, for smooth losses that are the same at each evaluation.
///
/// It works in f64 whatever the weights' dtype, and keeps two vectors of the model's size for each entry of its
/// history. Its defaults are PyTorch's. Clones share its state.
///
/// ```
/// use gradtape::{optim::Lbfgs, prelude::*};
///
/// struct Point {
///     x: Variable,
/// }
/// module!(Point { x });
///
/// let point = Point { x: Variable::new(Tensor::new([3.0, -4.0])) };
/// let loss = Lbfgs::new(&point).step(|| (&point.x - 1.0).cosh().sum(..))?;
/// assert!((loss - 2.0).abs() < 1e-8);
/// # Ok::<(), gradtape::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lbfgs {
    weights: Vec<Variable>,
    max_iterations: usize,
    gradient_tolerance: f64,
    change_tolerance: f64,
    iterations: Variable,
    /// The last move, and the gradient before it.
    last_move: Variable,
    last_gradient: Variable,
    /// A ring, into which `pairs_stored` pairs have been put.
    history: Vec<Pair>,
    pairs_stored: Variable,
}

/// A move, the change of gradient that it brought, and their dot product.
#[derive(Clone, Debug)]
struct Pair {
    moved: Variable,
    change: Variable,
    curvature: Variable,
}

crate::module!(Pair { moved, change, curvature });
crate::module!(Lbfgs { iterations, last_move, last_gradient, history, pairs_stored } skip {
    weights, max_iterations, gradient_tolerance, change_tolerance
});

type Loss<'a> = dyn FnMut() -> Result<Tensor> + 'a;

impl Lbfgs {
    /// An optimizer for a model's trainable variables.
    ///
    /// # Panics
    /// If there are none.
    #[track_caller]
    pub fn new(model: &(impl Module + ?Sized)) -> Self {
        let weights: Vec<_> = model.trainable_variables().into_iter().map(|(_, weight)| weight).collect();
        let shape = [weights.iter().map(|weight| weight.spec().real_count()).sum()];
        assert!(shape != [0], "the model has no trainable variable to optimize");
        let (last_move, last_gradient) = (zeros(&shape, &weights[0]), zeros(&shape, &weights[0]));
        let (iterations, history, pairs_stored) = (counter(), Vec::new(), counter());
        let (max_iterations, gradient_tolerance, change_tolerance) = (20, 1e-7, 1e-9);
        Self {
            weights,
            max_iterations,
            gradient_tolerance,
            change_tolerance,
            iterations,
            last_move,
            last_gradient,
            history,
            pairs_stored,
        }
        .history(100)
    }

    /// How many past moves estimate the Hessian: 100 by default. Those made so far are forgotten.
    ///
    /// # Panics
    /// If `size` is 0.
    #[track_caller]
    pub fn history(self, size: usize) -> Self {
        assert!(size > 0, "the history must hold at least one move");
        let (shape, zeros) = (self.last_move.shape(), |shape| zeros(shape, &self.last_move));
        let history = (0..size).map(|_| Pair { moved: zeros(shape), change: zeros(shape), curvature: zeros(&[]) });
        Self { history: history.collect(), pairs_stored: counter(), ..self }
    }

    /// The most iterations in one [`step`](Self::step): 20 by default. A step also ends once it has evaluated the loss
    /// a quarter more times than this, so keep it well above 1.
    pub fn max_iterations(self, max_iterations: usize) -> Self {
        Self { max_iterations, ..self }
    }

    /// A step ends when no element of the gradient exceeds `gradient`, or when the loss or the weights change by less
    /// than `change`: 1e-7 and 1e-9 by default.
    #[track_caller]
    pub fn tolerances(self, gradient: f64, change: f64) -> Self {
        let (gradient_tolerance, change_tolerance) =
            (non_negative("a tolerance", gradient), non_negative("a tolerance", change));
        Self { gradient_tolerance, change_tolerance, ..self }
    }

    /// Runs some iterations, and returns the loss at the new weights. `loss` is called under a tape, several times.
    ///
    /// # Errors
    /// Any error of `loss` or its gradient, or `InvalidArgument` if either is not finite at the start. The weights are
    /// then those of the last whole iteration.
    pub fn step<L: Fallible<Tensor>>(&self, mut loss: impl FnMut() -> L) -> Result<f64> {
        no_grad(|| self.iterate(&mut || loss().into_result()))
    }

    fn iterate(&self, loss: &mut Loss) -> Result<f64> {
        let (mut value, mut gradient) = self.evaluate(loss)?;
        if !(value + largest(&gradient)).is_finite() {
            let message = format!(
                "L-BFGS cannot start where the loss is {value} and its gradient reaches {}",
                largest(&gradient)
            );
            return Err(Error::new(Code::InvalidArgument, message));
        }
        let (mut evaluations, most_evaluations) = (1, self.max_iterations.saturating_add(self.max_iterations / 4));
        for _ in 0..self.max_iterations {
            if largest(&gradient) <= self.gradient_tolerance {
                break;
            }
            let is_first = self.iterations.read().item::<i64>() == 0;
            let first_step = if is_first { gradient.abs().sum(..).item::<f64>().recip().min(1.0) } else { 1.0 };
            let direction = self.next_direction(&gradient);
            let start = Trial { step: 0.0, loss: value, slope: dot(&gradient, &direction), gradient };
            if start.slope > -self.change_tolerance {
                break;
            }

            let origin = flattened(self.weights.iter().map(Variable::read));
            let (budget, resolution) = (most_evaluations - evaluations, self.change_tolerance / largest(&direction));
            let evaluate = &mut |step| {
                self.place(&(&direction * step + &origin));
                evaluations += 1;
                let (loss, gradient) = self.evaluate(loss)?;
                let slope = dot(&gradient, &direction);
                Ok(Trial { step, loss: if (loss + slope).is_finite() { loss } else { f64::INFINITY }, slope, gradient })
            };
            let found = LineSearch { start, evaluate, budget, resolution }
                .run(first_step)
                .inspect_err(|_| self.place(&origin))?;
            let moved = direction * found.step;
            self.place(&(origin + &moved));
            self.last_move.assign(&moved);

            let stalled =
                largest(&moved) <= self.change_tolerance || (found.loss - value).abs() < self.change_tolerance;
            (value, gradient) = (found.loss, found.gradient);
            if stalled || evaluations >= most_evaluations {
                break;
            }
        }
        Ok(value)
    }

    /// Learns from the last move, and applies the inverse Hessian to `-gradient` by the two-loop recursion.
    fn next_direction(&self, gradient: &Tensor) -> Tensor {
        let (moved, change) = (self.last_move.read(), gradient - &self.last_gradient);
        let (curvature, mut stored) = (dot(&moved, &change), self.pairs_stored.read().item::<i64>() as usize);
        if curvature > LEAST_CURVATURE {
            let pair = &self.history[stored % self.history.len()];
            pair.moved.assign(moved);
            pair.change.assign(change);
            pair.curvature.assign(curvature);
            stored += 1;
        }
        self.pairs_stored.assign(stored);
        self.iterations.assign_add(1);
        self.last_gradient.assign(gradient);
        self.last_move.assign(0.0);

        let pairs =
            (stored.saturating_sub(self.history.len())..stored).map(|index| &self.history[index % self.history.len()]);
        let pairs: Vec<_> =
            pairs.map(|it| (it.moved.read(), it.change.read(), it.curvature.read().item::<f64>())).collect();
        let (mut direction, mut weights) = (-gradient, vec![0.0; pairs.len()]);
        for ((moved, change, curvature), weight) in pairs.iter().zip(&mut weights).rev() {
            *weight = dot(moved, &direction) / curvature;
            direction -= change * *weight;
        }
        if let Some((_, change, curvature)) = pairs.last() {
            direction *= curvature / dot(change, change);
        }
        for ((moved, change, curvature), weight) in pairs.iter().zip(weights) {
            direction += moved * (weight - dot(change, &direction) / curvature);
        }
        direction
    }

    fn evaluate(&self, loss: &mut Loss) -> Result<(f64, Tensor)> {
        let tape = GradientTape::new();
        let value = loss()?;
        let gradient = flattened(tape.gradient(&value, &self.weights)?.into_iter());
        Ok((value.cast(DType::F64).try_item().map_err(|error| error.context("the loss"))?, gradient))
    }

    fn place(&self, point: &Tensor) {
        let sizes: Vec<_> = self.weights.iter().map(|weight| weight.spec().real_count()).collect();
        for (weight, part) in self.weights.iter().zip(point.split(sizes, 0)) {
            let pair: &[usize] = if weight.dtype().is_complex() { &[2] } else { &[] };
            weight.assign(part.reshape([weight.shape(), pair].concat()).reals_into(weight.dtype()));
        }
    }
}

/// It takes no memory until it is assigned.
fn zeros(shape: &[usize], beside: &Variable) -> Variable {
    Variable::new(Tensor::new(0.0).to_device(&beside.device()).broadcast_to(shape)).frozen()
}

fn flattened(parts: impl Iterator<Item = Tensor>) -> Tensor {
    Tensor::concat(
        &parts.map(|part| part.as_reals().cast(DType::F64).reshape([part.spec().real_count()])).collect::<Vec<_>>(),
        0,
    )
}

fn dot(a: &Tensor, b: &Tensor) -> f64 {
    (a * b).sum(..).item()
}

fn largest(vector: &Tensor) -> f64 {
    vector.abs().max(..).item()
}
