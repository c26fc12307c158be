//! The choice of a linear solver, and the checks on what any solver gives.

use std::fmt;
use std::sync::Arc;

use super::krylov::Krylov;
use crate::calculus::{probe, vjp};
use crate::error::{Fallible, Result, ensure};
use crate::tensor::{DType, Tensor};

pub(super) type Product<'a> = dyn Fn(&Tensor) -> Result<Tensor> + 'a;
type Custom = dyn Fn(&LinearMap, &Tensor) -> Result<Tensor> + Send + Sync;

/// How linear systems are solved. Whatever the method, its answer is multiplied out again, and refused if the
/// residual is too large.
#[derive(Clone)]
pub struct Solver {
    method: Method,
    tolerance: Option<f64>,
    max_steps: Option<usize>,
    restart: Option<usize>,
    slack: f64,
}

#[derive(Clone)]
enum Method {
    ConjugateGradients,
    Gmres,
    Custom(Arc<Custom>),
}

/// The matrix of a system, as a [custom](Solver::custom) solver is given it.
pub struct LinearMap<'a> {
    pub(super) product: &'a Product<'a>,
    pub(super) is_transposed: bool,
}

impl LinearMap<'_> {
    /// The matrix times a tensor like the right-hand side.
    ///
    /// # Errors
    /// Those of the equation.
    pub fn apply(&self, vector: &Tensor) -> Result<Tensor> {
        (self.product)(vector)
    }

    /// Whether this is the transpose of the user's map, or of the equation's Jacobian. Derivatives of every order
    /// solve for just those two, so one factorisation serves them all.
    pub fn is_transposed(&self) -> bool {
        self.is_transposed
    }
}

impl Solver {
    fn of(method: Method) -> Self {
        Self { method, tolerance: None, max_steps: None, restart: None, slack: 1e-3 }
    }

    /// Conjugate gradients, for a symmetric matrix that is definite. It keeps a few vectors.
    pub fn conjugate_gradients() -> Self {
        Self::of(Method::ConjugateGradients)
    }

    /// GMRES, for any matrix that is not singular. It keeps a vector for each step until it [restarts](Self::restart).
    pub fn gmres() -> Self {
        Self::of(Method::Gmres)
    }

    /// A solver of your own, from a matrix and a right-hand side to the solution. No tape sees it.
    pub fn custom<X: Fallible<Tensor>>(solve: impl Fn(&LinearMap, &Tensor) -> X + Send + Sync + 'static) -> Self {
        Self::of(Method::Custom(Arc::new(move |matrix, b| solve(matrix, b).into_result())))
    }

    /// Stops once the residual's norm is at most this share of the right-hand side's, and fails unless it gets there.
    ///
    /// By default it goes on to 10⁻¹³, or for as long as it gains, and fails above 10⁻⁸. In f32 those are 10⁻⁶ and 10⁻³.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// The most steps of one solve. The default is 1,000 more than ten for each unknown.
    pub fn max_steps(self, steps: usize) -> Self {
        Self { max_steps: Some(steps), ..self }
    }

    /// How many steps GMRES takes before it starts again. The default falls from 256 for small systems to 32 for large.
    pub fn restart(self, steps: usize) -> Self {
        Self { restart: Some(steps), ..self }
    }

    /// How far a root or a fixed point may miss its equation: by this share of what a change in `x` of `1 + max |x|`
    /// would do. The default, 10⁻³, catches a solver that has failed or a wrong equation. With ∞ nothing is checked.
    pub fn slack(self, slack: f64) -> Self {
        Self { slack, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(self.tolerance.is_none_or(|it| (0.0..1.0).contains(&it)), "the tolerance must be from 0 to below 1");
        ensure!(self.restart != Some(0), "GMRES cannot restart after 0 steps");
        ensure!(self.slack >= 0.0, "the slack must be 0 or more, but is {}", self.slack);
        Ok(())
    }

    pub(super) fn solve(&self, matrix: &LinearMap, b: &Tensor) -> Result<Tensor> {
        let (len, defaults) = (b.numel(), if b.dtype() == DType::F64 { [1e-13, 1e-8] } else { [1e-6, 1e-3] });
        if len == 0 {
            return Ok(b.clone());
        }
        let ([aim, accepted], size) = (self.tolerance.map_or(defaults, |it| [it; 2]), b.norm(2.0, ..));
        let size = size.eq(0.0).select(1.0, size);
        let product = &|v: &Tensor| Ok(matrix.apply(&v.reshape(b.shape()))?.reshape(-1));
        let max_steps = self.max_steps.unwrap_or(len.saturating_mul(10).saturating_add(1000)).min(i64::MAX as usize);
        // They aim a little lower, since the check below rounds differently.
        let (krylov, unit) = (Krylov { product, aim: 0.9 * aim, max_steps }, || (b / &size).reshape(-1));
        let x = match &self.method {
            Method::Custom(solve) => super::like(b, solve(matrix, b)?)?,
            Method::ConjugateGradients => krylov.conjugate_gradients(&unit())?.reshape(b.shape()) * &size,
            Method::Gmres => {
                let restart = self.restart.unwrap_or(((1 << 18) / len).clamp(32, 256)).min(len).min(max_steps.max(1));
                krylov.gmres(&unit(), restart)?.reshape(b.shape()) * &size
            }
        };
        // A linear map passes the factor through exactly, and hardly any other does.
        let residual = (matrix.apply(&(&x * -2.0))? * 0.5 + b).norm(2.0, ..) / size;
        let rule = format!(
            "the solver did not converge, or the map is not linear: the relative residual must be at most {accepted:e}"
        );
        residual.require(residual.le(accepted), &rule)?;
        Ok(x)
    }

    pub(super) fn check_root(&self, x: &Tensor, equation: &Product) -> Result<()> {
        if x.numel() == 0 || self.slack == f64::INFINITY {
            return Ok(());
        }
        let (residual, pullback) = vjp(x, equation)?;
        let (residual, slope) = (residual.abs().max(..), pullback.apply(probe(x))?.abs().max(..));
        let miss = &residual / residual.eq(0.0).select(1.0, slope * (x.abs().max(..) + 1.0));
        let rule =
            format!("the solution does not satisfy its equation: the relative miss must be at most {:e}", self.slack);
        miss.require(miss.le(self.slack), &rule).map(drop)
    }
}

impl fmt::Debug for Solver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Solver")
            .field("tolerance", &self.tolerance)
            .field("max_steps", &self.max_steps)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for LinearMap<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LinearMap").field("is_transposed", &self.is_transposed).finish_non_exhaustive()
    }
}
