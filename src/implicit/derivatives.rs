//! The implicit function theorem. A solution's derivative is the solution of a linear system, whose derivative is
//! another, so one rule gives every order.

use super::solver::{LinearMap, Product, Solver};
use crate::calculus::{jvp, vjp};
use crate::eager::context::Stage;
use crate::eager::{Forward, Input, Line, autocast, no_grad, run_all};
use crate::error::Result;
use crate::function::Function;
use crate::gradients::own::{CUSTOM_GRADIENT, OwnGradient};
use crate::gradients::{Backward, Contribution};
use crate::tape::{GradientTape, OrZeros, Seeded};
use crate::tensor::Tensor;

/// Which linear map a function `f(x, captured..)` stands for.
#[derive(Clone, Copy)]
pub(super) enum Map {
    /// Itself. The map's coefficients are what it captured.
    Linear,
    /// Its Jacobian by `x`. The coefficients are all its arguments.
    Jacobian,
}

/// A linear map, but for its coefficients, and how to solve for it.
#[derive(Clone)]
pub(super) struct System {
    pub(super) function: Function,
    pub(super) map: Map,
    pub(super) is_transposed: bool,
    pub(super) solver: Solver,
    pub(super) line: Line,
}

impl System {
    fn call(&self, x: &Tensor, captured: &[Tensor]) -> Result<Tensor> {
        Ok(self.function.call(&Vec::from_iter([x].into_iter().chain(captured)))?.remove(0))
    }

    /// The map, for vectors like `like`.
    fn product<'a>(&'a self, like: &Tensor, coefficients: &'a [Tensor]) -> Result<Box<Product<'a>>> {
        let (at, captured) = match self.map {
            Map::Linear if !self.is_transposed => return Ok(Box::new(|v| self.call(v, coefficients))),
            Map::Linear => (like.zeros_like(), coefficients),
            Map::Jacobian => (coefficients[0].clone(), &coefficients[1..]),
        };
        if !self.is_transposed {
            return Ok(Box::new(move |v| Ok(jvp(&at, v, |x| self.call(x, captured))?.1)));
        }
        // A view has an id of its own, which tells it from the same tensor among the captured ones.
        let (x, tape) = (at.broadcast_to(at.shape()), GradientTape::options().watch_variables(false).start());
        tape.watch(&x);
        let y = self.call(&x, captured)?;
        tape.stop();
        Ok(Box::new(move |v| tape.gradient_retained(Seeded(&y, v), OrZeros(&x))))
    }

    /// The vector that the map takes to `b`.
    pub(super) fn solve(&self, b: &Tensor, coefficients: &[Tensor]) -> Result<Tensor> {
        let _context = (autocast::suspend(), Stage::at(self.line).enter());
        let x = no_grad(|| {
            let product = &*self.product(b, coefficients)?;
            self.solver.solve(&LinearMap { product, is_transposed: self.is_transposed }, b)
        })?;
        Solution::OfSystem(self.clone()).attach(&x, &[std::slice::from_ref(b), coefficients].concat())
    }

    /// `x`, with the derivatives of a root of the function.
    pub(super) fn root(self, x: &Tensor, captured: &[Tensor]) -> Result<Tensor> {
        let _context = (autocast::suspend(), Stage::at(self.line).enter());
        no_grad(|| self.solver.check_root(x, &|x| self.call(x, captured)))?;
        Solution::Root(self).attach(x, captured)
    }
}

/// The rule for an `x` that makes a residual vanish. The residual's other arguments are the parameters.
enum Solution {
    /// The parameters are the right-hand side and the coefficients.
    OfSystem(System),
    /// The parameters are what the function captured.
    Root(System),
}

impl Solution {
    fn attach(self, x: &Tensor, parameters: &[Tensor]) -> Result<Tensor> {
        let inputs = [x.stop_gradient().into()].into_iter().chain(parameters.iter().map(Input::from)).collect();
        Ok(run_all(&CUSTOM_GRADIENT, inputs, <dyn OwnGradient>::attrs(self).with("outputs", 1))?.remove(0))
    }

    /// The residual, with other values for the parameters at some `positions`.
    fn residual(&self, x: &Tensor, parameters: &[Tensor], positions: &[usize], values: &[Tensor]) -> Result<Tensor> {
        let mut parameters = parameters.to_vec();
        positions.iter().zip(values).for_each(|(&at, value)| parameters[at] = value.clone());
        match self {
            Self::OfSystem(system) => Ok(system.product(x, &parameters[1..])?(x)? - &parameters[0]),
            Self::Root(system) => system.call(x, &parameters),
        }
    }

    /// Solves for the residual's Jacobian by `x`, or for its transpose.
    fn solve(&self, x: &Tensor, parameters: &[Tensor], b: &Tensor, transposes: bool) -> Result<Tensor> {
        let (system, coefficients) = match self {
            Self::OfSystem(system) => (system, parameters[1..].to_vec()),
            Self::Root(system) => (system, [std::slice::from_ref(x), parameters].concat()),
        };
        System { is_transposed: system.is_transposed != transposes, ..system.clone() }.solve(b, &coefficients)
    }

    fn tangent(&self, call: &Forward) -> Result<Tensor> {
        let (x, parameters) = (call.output(0), Vec::from_iter(call.inputs[1..].iter().map(|it| Tensor::clone(it))));
        let (moving, tangents): (Vec<_>, Vec<_>) =
            call.tangents[1..].iter().enumerate().filter_map(|(at, tangent)| Some((at, tangent.clone()?))).unzip();
        let (_, change) =
            jvp(&picked(&parameters, &moving), &tangents, |it| self.residual(x, &parameters, &moving, it))?;
        self.solve(x, &parameters, &-change, false)
    }
}

fn picked(tensors: &[Tensor], positions: &[usize]) -> Vec<Tensor> {
    positions.iter().map(|&at| tensors[at].clone()).collect()
}

impl OwnGradient for Solution {
    fn contributions(&self, b: &mut Backward) -> Result<Vec<Contribution>> {
        let (x, parameters) = (b.output(0), Vec::from_iter((1..b.input_count()).map(|at| b.input(at).clone())));
        let wanted = Vec::from_iter((0..parameters.len()).filter(|at| b.wants(at + 1)));
        let (seed, sources) = (-self.solve(x, &parameters, b.upstream(0), true)?, picked(&parameters, &wanted));
        let (_, pullback) = vjp(&sources, |it| self.residual(x, &parameters, &wanted, it))?;
        let mut gradients = pullback.apply(&seed)?.into_iter();
        Ok((0..b.input_count()).map(|at| (at > 0 && b.wants(at)).then(|| gradients.next()).flatten().into()).collect())
    }

    fn tangents(&self, call: &Forward) -> Option<Result<Vec<Option<Tensor>>>> {
        Some(self.tangent(call).map(|tangent| vec![Some(tangent)]))
    }
}
