//! A function of scalars as one op on tensors.

use std::fmt;
use std::sync::Arc;

use super::{Real, jvp, vjp};
use crate::eager::facts::AxisMap;
use crate::eager::{AttrType, Attrs, Call, Input, Op, attrs, run_all};
use crate::error::{OrPanic, Result, ensure, error};
use crate::tensor::{DType, Spec, Tensor};

/// A function from some numbers to some numbers, for every kind of scalar. A closure cannot be that generic.
pub trait ScalarFunction: Send + Sync + 'static {
    /// The outputs for these inputs. The same inputs must always give the same outputs.
    fn evaluate<T: Real>(&self, inputs: &[T]) -> Vec<T>;
}

/// A [`ScalarFunction`] as one op on tensors, so that a model can hold a simulation.
///
/// ```
/// use gradtape::prelude::*;
/// use gradtape::scalar::{Real, ScalarFunction, ScalarOp};
///
/// struct Growth {
///     years: usize,
/// }
///
/// impl ScalarFunction for Growth {
///     fn evaluate<T: Real>(&self, x: &[T]) -> Vec<T> {
///         vec![(0..self.years).fold(x[0], |size, _| size * x[1])]
///     }
/// }
///
/// let growth = ScalarOp::new(Growth { years: 3 }, 1);
/// assert_eq!(grad(&Tensor::new([5.0, 2.0]), |x| growth.call(x))?, Tensor::new([8.0, 60.0]));
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// It has first and second derivatives in both modes, and a third is an error. Each runs the function again, so a tape
/// keeps only the input. It can be traced and vectorised but not saved, and it runs on the host, in `f64`.
#[derive(Clone)]
pub struct ScalarOp(Arc<Definition>);

struct Definition {
    function: Box<dyn Derivatives>,
    outputs: usize,
}

impl ScalarOp {
    /// An op for a function that returns so many numbers.
    pub fn new(function: impl ScalarFunction, outputs: usize) -> Self {
        Self(Arc::new(Definition { function: Box::new(function), outputs }))
    }

    /// Applies the function along the last axis of `x`: from `[.., inputs]` to `[.., outputs]`, in the dtype of `x`.
    ///
    /// # Panics
    /// Unless `x` is of floats and has an axis, and the function returns as many numbers as was stated.
    #[track_caller]
    pub fn call(&self, x: &Tensor) -> Tensor {
        Self::derivative(&attrs!(function = self.0.clone()), x, None, &[]).or_panic()
    }

    /// The derivative, along each of `directions` in turn, of the function in the attributes `of` a call. With a `seed`,
    /// the gradient of its product with that.
    #[track_caller]
    pub(crate) fn derivative(of: &Attrs, x: &Tensor, seed: Option<&Tensor>, directions: &[&Tensor]) -> Result<Tensor> {
        let inputs = [x].into_iter().chain(seed).chain(directions.iter().copied()).map(Input::from).collect();
        Ok(run_all(&SCALAR_FUNCTION, inputs, of.clone().with("seeded", seed.is_some()))?.remove(0))
    }
}

impl Definition {
    /// That of a call, and whether the call has a seed.
    fn of(attrs: &Attrs) -> (&Self, bool) {
        (attrs.object("function").expect("only `ScalarOp::call` makes these attributes"), attrs.bool("seeded"))
    }
}

impl fmt::Debug for ScalarOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScalarOp").field("outputs", &self.0.outputs).finish_non_exhaustive()
    }
}

/// Its inputs are those of [`ScalarOp::derivative`]. It holds a Rust value, so it is not in the catalog.
pub(crate) static SCALAR_FUNCTION: Op = Op::new("ScalarFunction", 1..=usize::MAX, infer, compute)
    .with_attrs(&[("function", AttrType::Object), ("seeded", AttrType::Bool)])
    .with_axes(AxisMap::Leading(1))
    .on_host();

fn infer(inputs: &[&Spec], attrs: &Attrs) -> Result<Vec<Spec>> {
    let ((op, is_seeded), x) = (Definition::of(attrs), inputs[0]);
    ensure!(x.dtype().is_float(), "a scalar function takes floats");
    let Some((&len, batch)) = x.shape().split_last() else {
        return Err(error!(
            InvalidArgument,
            "a scalar function takes its inputs along the last axis, but there is none"
        ));
    };
    if inputs.len() > 3 {
        return Err(error!(Unimplemented, "a `ScalarOp` has two orders of derivatives, and this is a third"));
    }
    Ok(vec![x.with_shape([batch, &[if is_seeded { len } else { op.outputs }]].concat())])
}

fn compute(call: &mut Call) -> Result<Vec<Tensor>> {
    let ((op, is_seeded), spec) = (Definition::of(call.attrs), &call.outputs[0]);
    let read = |x: &Tensor| Ok((x.converted(DType::F64)?.to_vec::<f64>(), x.shape()[x.shape().len() - 1]));
    let inputs = call.inputs().map(read).collect::<Result<Vec<_>>>()?;
    let mut results = Vec::with_capacity(spec.numel());
    while results.len() < spec.numel() {
        let row = results.len() / spec.shape()[spec.shape().len() - 1];
        let rows: Vec<_> = inputs.iter().map(|(values, len)| &values[row * len..][..*len]).collect();
        results.extend(op.function.at(&rows, is_seeded, op.outputs)?);
    }
    Ok(vec![Tensor::from_vec(results, spec.shape())?.converted(spec.dtype())?])
}

/// A [`ScalarFunction`] for the few kinds of scalar that its op needs.
trait Derivatives: Send + Sync {
    /// One row of the op's result, from one row of each input.
    fn at(&self, rows: &[&[f64]], is_seeded: bool, outputs: usize) -> Result<Vec<f64>>;
}

impl<F: ScalarFunction> Derivatives for F {
    fn at(&self, rows: &[&[f64]], is_seeded: bool, outputs: usize) -> Result<Vec<f64>> {
        let f = Counted { function: self, outputs, returned: outputs.into() };
        let result = match (is_seeded, rows) {
            (false, [x]) => f.value(x),
            (false, [x, u]) => f.along(x, u),
            (false, [x, u, v]) => jvp(x, v, |x| f.along(x, u)).1,
            (true, [x, seed]) => f.gradient(x, seed),
            (true, [x, seed, u]) => jvp(x, u, |x| f.gradient(x, seed)).1,
            _ => unreachable!("inference refuses higher orders"),
        };
        let returned = f.returned.get();
        ensure!(returned == outputs, "the function returns {returned} numbers, but its op was made for {outputs}");
        Ok(result)
    }
}

/// A function that notes when it returns the wrong number of outputs.
struct Counted<'a, F> {
    function: &'a F,
    outputs: usize,
    returned: std::cell::Cell<usize>,
}

impl<F: ScalarFunction> Counted<'_, F> {
    fn value<T: Real>(&self, x: &[T]) -> Vec<T> {
        let mut y = self.function.evaluate(x);
        self.returned.set(y.len());
        y.resize(self.outputs, T::zero());
        y
    }

    fn along<T: Real>(&self, x: &[T], direction: &[f64]) -> Vec<T> {
        jvp(x, &constants(direction), |x| self.value(x)).1
    }

    fn gradient<T: Real>(&self, x: &[T], seed: &[f64]) -> Vec<T> {
        vjp(x, &constants(seed), |x| self.value(x)).1
    }
}

fn constants<T: Real>(values: &[f64]) -> Vec<T> {
    values.iter().copied().map(T::of).collect()
}
