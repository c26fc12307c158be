//! A closure that is traced once for each signature.

use std::fmt;
use std::sync::Arc;

use super::cache::Cache;
use super::skeleton::{Skeleton, apply_flags};
use super::tensors::{Returned, Tensors};
use super::tracer::is_tracing;
use super::{Function, OpenAxis};
use crate::eager::Line;
use crate::eager::context::Modes;
use crate::error::Result;
use crate::state::Variable;
use crate::tensor::{Spec, Tensor, TensorId};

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
    /// The tensors that the closure captured, and for each argument the one that it is: those too are one source.
    captured: Vec<TensorId>,
    same: Vec<Option<TensorId>>,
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
        let Entry { function, flagged, .. } =
            &*self.traces.get(&distinct.each_ref(), &|symbols| self.run_body(symbols))?;
        if flagged.is_empty() {
            return Ok(function.clone());
        }
        let outputs = function.graph().outputs[..function.graph().outputs.len() - flagged.len()].to_vec();
        Ok(Function::new(function.graph().clone().returning(outputs).pruned()?, function.frozen().to_vec()))
    }

    /// The function for arguments like these, but for some axes that may have any size in a range. It can be called,
    /// saved and exported to ONNX.
    ///
    /// ```
    /// use gradtape::{function::OpenAxis, prelude::*};
    ///
    /// let average = function(|[x]| x.sum(0) / x.shape()[0]);
    /// let rows = OpenAxis::new("rows", 1..=100).at(0, 0);
    /// let average = average.trace_open([&Tensor::new([0.0])], &[rows])?;
    /// assert_eq!(average.call(&[&Tensor::new([1.0, 2.0, 6.0])])?, [Tensor::new(3.0)]);
    /// assert!(average.call(&[&Tensor::zeros([101], DType::F64)]).is_err());
    /// # Ok::<(), gradtape::Error>(())
    /// ```
    ///
    /// The closure is traced at both ends of each range and at some fifty sizes within, and whatever differs between
    /// those traces is fitted by a formula. `docs/functions.md` says what can be.
    ///
    /// # Errors
    /// - The closure's own, at any of those sizes.
    /// - `InvalidArgument` if an axis is not one of the arguments', or its range is empty or starts at 0.
    /// - `FailedPrecondition`, with the line, if the closure depends on a size in a way that cannot be fitted.
    #[track_caller]
    pub fn trace_open(&self, arguments: [&Tensor; N], axes: &[OpenAxis]) -> Result<Function> {
        Function::trace_open(&arguments.map(|x| x.spec().clone()), axes, |symbols| self.run_body(symbols))
    }

    fn run_body(&self, symbols: &[Tensor]) -> Result<T> {
        (self.body)(std::array::from_fn(|index| &symbols[index])).into_value()
    }
}

/// The traces of one closure, for an owner that cannot keep the closure itself, or that knows the number of its
/// arguments only at run time. Otherwise use [`function`].
pub struct Traces<T>(Cache<Signature, Arc<Entry<T>>>);

struct Entry<T> {
    /// It returns the tensors of the skeleton, and then a flag for each of `flagged`.
    function: Function,
    skeleton: Skeleton<T>,
    /// The positions of the gradients that a call may not have.
    flagged: Vec<usize>,
    /// Those that the closure used, even if the graph does not.
    variables: Vec<Variable>,
}

type Closure<'a, T> = &'a dyn Fn(&[Tensor]) -> Result<T>;

impl<T> fmt::Debug for Traces<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Traces").finish_non_exhaustive()
    }
}

impl<T> Default for Traces<T> {
    fn default() -> Self {
        Self(Cache::default())
    }
}

impl<T: Tensors> Traces<T> {
    /// As [`Traced::call`]. Every call must pass a closure that does the same, since it runs only to be traced.
    ///
    /// # Errors
    /// As for that.
    #[track_caller]
    pub fn call(&self, arguments: &[&Tensor], body: &dyn Fn(&[Tensor]) -> Result<T>) -> Result<T> {
        let Entry { function, skeleton, flagged, variables } = &*self.get(arguments, body)?;
        if function.may_miss_sum_over_replicas(arguments, variables) {
            return body(&arguments.iter().copied().cloned().collect::<Vec<_>>());
        }
        let mut results = function.run(arguments.iter().copied().cloned().collect())?;
        apply_flags(&mut results, flagged, is_tracing())?;
        Ok(skeleton.fill(&mut results.into_iter()))
    }

    #[track_caller]
    fn get(&self, arguments: &[&Tensor], body: Closure<T>) -> Result<Arc<Entry<T>>> {
        let line = std::panic::Location::caller();
        self.0.get_or_make(
            |known| known.fits(arguments),
            || {
                let mut same = vec![None; arguments.len()];
                loop {
                    let (signature, entry) = Self::trace(arguments, same, line, body)?;
                    same = same_as_captured(arguments, &signature.captured).collect();
                    if same == signature.same {
                        return Ok((signature, Arc::new(entry)));
                    }
                }
            },
        )
    }

    /// An argument that is the `same` as a capture is given to the closure as it is.
    fn trace(
        arguments: &[&Tensor],
        same: Vec<Option<TensorId>>,
        line: Line,
        body: Closure<T>,
    ) -> Result<(Signature, Entry<T>)> {
        let (specs, firsts) =
            (Vec::from_iter(arguments.iter().map(|x| x.spec().clone())), Vec::from_iter(firsts(arguments)));
        let mut returned = None;
        let (function, variables) = Function::from_body(specs.clone(), line, &mut |symbols| {
            let given = firsts.iter().map(|&at| if same[at].is_some() { arguments[at] } else { &symbols[at] }.clone());
            let (skeleton, mut tensors) = Skeleton::of(body(&Vec::from_iter(given))?);
            let (flagged, flags): (Vec<_>, Vec<_>) = skeleton.flags(&tensors).into_iter().unzip();
            returned = Some((skeleton, flagged));
            tensors.extend(flags);
            Ok(tensors)
        })?;
        let (skeleton, flagged) = returned.expect("the closure has run");
        let captured = function.frozen().iter().map(|(identity, _)| identity.id).chain(same.iter().flatten().copied());
        let mut captured = Vec::from_iter(captured);
        captured.sort_unstable();
        let trainable = variables.iter().map(|it| (it.clone(), it.is_trainable())).collect();
        let signature = Signature { specs, firsts, captured, same, trainable, modes: Modes::current() };
        Ok((signature, Entry { function, skeleton, flagged, variables }))
    }
}

impl Signature {
    fn fits(&self, arguments: &[&Tensor]) -> bool {
        arguments.iter().map(|x| x.spec()).eq(&self.specs)
            && self.modes == Modes::current()
            && firsts(arguments).eq(self.firsts.iter().copied())
            && same_as_captured(arguments, &self.captured).eq(self.same.iter().copied())
            && self.trainable.iter().all(|(variable, was)| variable.is_trainable() == *was)
    }
}

fn firsts(arguments: &[&Tensor]) -> impl Iterator<Item = usize> {
    arguments.iter().map(|x| arguments.iter().take_while(|other| other.id() != x.id()).count())
}

fn same_as_captured(arguments: &[&Tensor], captured: &[TensorId]) -> impl Iterator<Item = Option<TensorId>> {
    arguments.iter().map(|x| captured.binary_search(&x.id()).ok().map(|_| x.id()))
}

impl<F, const N: usize, T: Tensors> fmt::Debug for Traced<F, N, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Traced").finish_non_exhaustive()
    }
}
