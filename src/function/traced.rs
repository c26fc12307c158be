//! A closure that is traced once for each signature.

use std::fmt;
use std::sync::Arc;

use super::Function;
use super::cache::Cache;
use super::tensors::{Returned, Skeleton, Tensors, take_apart};
use crate::eager::context::Modes;
use crate::error::Result;
use crate::state::Variable;
use crate::tensor::{Spec, Tensor};

/// Makes a closure into a function that is traced when it first meets each signature of shapes and dtypes. After that
/// its graph runs in its place, optimised and fused.
///
/// ```
/// use gradtape::prelude::*;
///
/// let w = Variable::new(Tensor::new(0.0));
/// let step = function(|[x, y]| {
///     let tape = GradientTape::new();
///     let loss = (x * &w - y).square().mean(..);
///     w.assign_sub(tape.gradient(&loss, &w)? * 0.1);
///     Ok(loss)
/// });
/// let (x, y) = (Tensor::new([1.0, 2.0]), Tensor::new([3.0, 6.0]));
/// for _ in 0..50 {
///     step.call([&x, &y])?;
/// }
/// assert!((w.read().item::<f64>() - 3.0).abs() < 1e-9);
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// The closure's Rust code runs only while it is traced. Variables are read and assigned, and random numbers drawn, at
/// each call. Every other value that it captures is a constant. The last 32 signatures are remembered, and freezing or
/// thawing one of its variables starts a new trace.
pub fn function<F, const N: usize, R>(body: F) -> Traced<F, N, R::Value>
where
    F: Fn([&Tensor; N]) -> R,
    R: Returned,
{
    Traced { body, traces: Traces::default() }
}

/// A closure `F` of `N` tensors that returns `T`, with its traces. [`function`] makes one.
pub struct Traced<F, const N: usize, T> {
    body: F,
    traces: Traces<T>,
}

/// All that a trace depends on, besides the closure.
struct Signature {
    specs: Vec<Spec>,
    /// For each argument, the first that is the same tensor: to a tape in the closure, they are one source.
    firsts: Vec<usize>,
    trainable: Vec<(Variable, bool)>,
    modes: Modes,
}

impl<F, const N: usize, T: Tensors, R> Traced<F, N, T>
where
    F: Fn([&Tensor; N]) -> R,
    R: Returned<Value = T>,
{
    /// Runs the function, after tracing it if the signature is new.
    ///
    /// # Errors
    /// The closure's own, while it is traced, and those of [`Function::call`].
    #[track_caller]
    pub fn call(&self, arguments: [&Tensor; N]) -> Result<T> {
        self.traces.call(&arguments, &|symbols| self.run_body(symbols))
    }

    /// The function for arguments like these, to print or save. It is traced if need be, but not run.
    ///
    /// # Errors
    /// The closure's own.
    #[track_caller]
    pub fn trace(&self, arguments: [&Tensor; N]) -> Result<Function> {
        let distinct = arguments.map(Tensor::alias);
        Ok(self.traces.get(&distinct.each_ref(), &|symbols| self.run_body(symbols))?.0.clone())
    }

    fn run_body(&self, symbols: &[Tensor]) -> Result<T> {
        (self.body)(std::array::from_fn(|index| &symbols[index])).into_value()
    }
}

/// The traces of one closure, which its owner passes to each call.
pub(crate) struct Traces<T>(Cache<Signature, Arc<(Function, Skeleton<T>)>>);

type Closure<'a, T> = &'a dyn Fn(&[Tensor]) -> Result<T>;

impl<T> Default for Traces<T> {
    fn default() -> Self {
        Self(Cache::default())
    }
}

impl<T: Tensors> Traces<T> {
    #[track_caller]
    pub(crate) fn call(&self, arguments: &[&Tensor], body: Closure<T>) -> Result<T> {
        let (function, skeleton) = &*self.get(arguments, body)?;
        Ok(skeleton.fill(&mut function.run(arguments.iter().copied().cloned().collect())?.into_iter()))
    }

    #[track_caller]
    fn get(&self, arguments: &[&Tensor], body: Closure<T>) -> Result<Arc<(Function, Skeleton<T>)>> {
        let line = std::panic::Location::caller();
        let specs = || arguments.iter().map(|x| x.spec());
        let firsts = || arguments.iter().map(|x| arguments.iter().take_while(|other| other.id() != x.id()).count());
        let fits = |known: &Signature| {
            specs().eq(&known.specs)
                && known.modes == Modes::current()
                && firsts().eq(known.firsts.iter().copied())
                && known.trainable.iter().all(|(variable, was)| variable.is_trainable() == *was)
        };
        self.0.get_or_make(fits, || {
            let (specs, mut skeleton) = (specs().cloned().collect::<Vec<_>>(), None);
            let (function, variables) = Function::from_body(specs.clone(), line, &mut |symbols| {
                take_apart(body(&firsts().map(|index| symbols[index].clone()).collect::<Vec<_>>()), &mut skeleton)
            })?;
            let trainable = variables.iter().map(|it| (it.clone(), it.is_trainable())).collect();
            let signature = Signature { specs, firsts: firsts().collect(), trainable, modes: Modes::current() };
            Ok((signature, Arc::new((function, skeleton.expect("the closure has run")))))
        })
    }
}

impl<F, const N: usize, T: Tensors> fmt::Debug for Traced<F, N, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Traced").finish_non_exhaustive()
    }
}
