//! The optimizers' updates: each is one pass, in place, over a weight and its state.
//!
//! The inputs are the handles of the weight and its state, then the gradient, then the learning rate as an f64 scalar.
//! The state of a half-float weight is f32. The formulas are PyTorch's, and as there, each part of a complex weight is a
//! weight of its own.

use super::variable::{VariableCell, assign_through, read_through};
use crate::eager::AttrType::{Bool, Float};
use crate::eager::facts::AxisMap;
use crate::eager::{Attrs, Call, Effect, Op, define_ops};
use crate::error::{Result, ensure};
use crate::kernels::math::Real;
use crate::kernels::simd::vectorized;
use crate::kernels::threads::{SharedMut, parallel_ranges};
use crate::ops::same_differentiable;
use crate::tensor::{DType, Element, Spec, Tensor};

/// The fewest elements worth handing to a thread.
const GRAIN: usize = 8 << 10;

macro_rules! by_weight {
    ($kernel:ident) => {
        |call| if call.input(0).dtype().part() == DType::F64 { $kernel::<f64>(call) } else { $kernel::<f32>(call) }
    };
}

define_ops!(
    /// Its state is a velocity, which is left out when there is no momentum.
    pub(crate) static SGD_UPDATE: Op = Op::new("SgdUpdate", 3..=4, |inputs, _| infer(inputs, 0), by_weight!(sgd))
        .with_attrs(&[("weight_decay", Float), ("momentum", Float), ("nesterov", Bool)])
        .with_effect(Effect::Updates { operands: 2 })
        .with_axes(AxisMap::Indivisible)
        .with_decomposition(decompose_sgd);

    /// Its state is the two moments, and an i64 count of steps.
    pub(crate) static ADAM_UPDATE: Op = Op::new("AdamUpdate", 6..=6, |inputs, _| infer(inputs, 1), by_weight!(adam))
        .with_attrs(&[("weight_decay", Float), ("decoupled", Bool), ("beta1", Float), ("beta2", Float), ("eps", Float)])
        .with_effect(Effect::Updates { operands: 2 })
        .with_axes(AxisMap::Indivisible)
        .with_decomposition(decompose_adam);

    /// Its state is the mean square, and a velocity that is left out when there is no momentum.
    pub(crate) static RMS_PROP_UPDATE: Op =
        Op::new("RmsPropUpdate", 4..=5, |inputs, _| infer(inputs, 0), by_weight!(rms_prop))
            .with_attrs(&[("weight_decay", Float), ("alpha", Float), ("eps", Float), ("momentum", Float)])
            .with_effect(Effect::Updates { operands: 2 })
            .with_axes(AxisMap::Indivisible)
            .with_decomposition(decompose_rms_prop);
);

fn infer(inputs: &[&Spec], counters: usize) -> Result<Vec<Spec>> {
    let [weight, state @ .., gradient, rate] = inputs else { unreachable!("the arity is at least 3") };
    let (moments, counters) = state.split_at(state.len() - counters);
    let moment = weight.with_dtype(weight.dtype().widened());
    same_differentiable(&[weight])?;
    ensure!(gradient == weight, "the weight is {weight}, but its gradient is {gradient}");
    ensure!(moments.iter().all(|&spec| *spec == moment), "the state must be {moment}");
    ensure!(counters.iter().all(|&spec| *spec == Spec::scalar(DType::I64)), "the step count must be i64[]");
    ensure!(**rate == Spec::scalar(DType::F64), "the learning rate must be f64[]");
    Ok(vec![])
}

fn learning_rate(call: &Call) -> f64 {
    call.input(call.inputs.len() - 1).item()
}

fn settings<T: Real, const N: usize>(call: &Call, names: [&str; N]) -> [T; N] {
    names.map(|name| T::of(call.attrs.float(name)))
}

/// Without decay, an infinite weight must not make the gradient NaN.
#[inline(always)]
fn decayed<T: Real>(gradient: T, weight: T, decay: T) -> T {
    if decay == T::zero() { gradient } else { gradient + decay * weight }
}

/// A running mean of squares. The share goes in first, as a square may overflow where the mean does not.
#[inline(always)]
fn mean_square<T: Real>(square: T, g: T, [kept, mix]: [T; 2]) -> T {
    (if kept == T::zero() { kept } else { kept * square }) + mix * g * g
}

fn sgd<T: Real + Element>(call: &Call) -> Result<Vec<Tensor>> {
    let ([decay, momentum], rate) = (settings(call, ["weight_decay", "momentum"]), T::of(learning_rate(call)));
    let nesterov = call.attrs.bool("nesterov");
    if call.inputs.len() == 3 {
        ensure!(momentum == T::zero(), "momentum needs a velocity");
        return update(call, move |[w], g| [w - rate * decayed(g, w, decay)]);
    }
    update(call, move |[w, velocity], g| {
        let g = decayed(g, w, decay);
        let velocity = momentum * velocity + g;
        [w - rate * if nesterov { g + momentum * velocity } else { velocity }, velocity]
    })
}

fn adam<T: Real + Element>(call: &Call) -> Result<Vec<Tensor>> {
    let counter = VariableCell::of(call.input(3))?;
    let step = counter.get().try_item::<i64>()?.saturating_add(1);
    let ([decay, beta1, beta2], rate) =
        (settings::<f64, 3>(call, ["weight_decay", "beta1", "beta2"]), learning_rate(call));
    let (shrink, decay) = if call.attrs.bool("decoupled") { (1.0 - rate * decay, 0.0) } else { (1.0, decay) };
    let (step_size, unbias) = (rate / (1.0 - beta1.powf(step as f64)), (1.0 - beta2.powf(step as f64)).sqrt().recip());
    let [shrink, decay, step_size, unbias, eps] =
        [shrink, decay, step_size, unbias, call.attrs.float("eps")].map(T::of);
    let [[kept, mix], shares] = [beta1, beta2].map(|beta| [beta, 1.0 - beta].map(T::of));
    let outputs = update(call, move |[w, mean, square], g| {
        let g = decayed(g, w, decay);
        let (mean, square) = (kept * mean + mix * g, mean_square(square, g, shares));
        [shrink * w - step_size * (mean / (square.sqrt() * unbias + eps)), mean, square]
    })?;
    *counter.lock() = Tensor::new(step);
    Ok(outputs)
}

fn rms_prop<T: Real + Element>(call: &Call) -> Result<Vec<Tensor>> {
    let [decay, eps, momentum] = settings(call, ["weight_decay", "eps", "momentum"]);
    let (rate, alpha) = (T::of(learning_rate(call)), call.attrs.float("alpha"));
    let shares = [alpha, 1.0 - alpha].map(T::of);
    let scaled = move |w: T, square: T, g: T| {
        let g = decayed(g, w, decay);
        let square = mean_square(square, g, shares);
        (g / (square.sqrt() + eps), square)
    };
    if call.inputs.len() == 4 {
        ensure!(momentum == T::zero(), "momentum needs a velocity");
        return update(call, move |[w, square], g| {
            let (g, square) = scaled(w, square, g);
            [w - rate * g, square]
        });
    }
    update(call, move |[w, square, velocity], g| {
        let (g, square) = scaled(w, square, g);
        let velocity = momentum * velocity + g;
        [w - rate * velocity, square, velocity]
    })
}

/// Replaces each element of the first `N` variables by `formula` of them and the gradient.
fn update<T: Real + Element, const N: usize>(
    call: &Call,
    formula: impl Fn([T; N], T) -> [T; N] + Copy + Sync,
) -> Result<Vec<Tensor>> {
    let gradient = call.input(call.inputs.len() - 2).in_dtype(call.input(0).dtype().widened())?;
    let gradient = gradient.row_major()?;
    let mut values = Vec::with_capacity(N);
    for index in 0..N {
        ensure!((0..index).all(|other| call.input(other).id() != call.input(index).id()), "a variable is given twice");
        values.push(VariableCell::of(call.input(index))?.lock_writable()?);
    }
    let mut widened = values[0].dtype().is_half().then(|| values[0].converted(T::DTYPE)).transpose()?;
    let weight_count = usize::from(widened.is_some());
    let mut tensors = widened.iter_mut().chain(values.iter_mut().skip(weight_count).map(|value| &mut **value));
    let arrays: [_; N] = std::array::from_fn(|_| SharedMut::new(tensors.next().expect("there are N").reals_mut::<T>()));
    let gradient = gradient.reals::<T>();
    parallel_ranges(gradient.len(), GRAIN, &|range| {
        // SAFETY: the ranges are disjoint.
        let mut parts = arrays.each_ref().map(|array| unsafe { array.slice(range.clone()) });
        let gradient = &gradient[range];
        vectorized(
            #[inline(always)]
            move || {
                let mut parts = parts.each_mut().map(|part| &mut part[..gradient.len()]);
                for (i, &g) in gradient.iter().enumerate() {
                    let updated = formula(std::array::from_fn(|which| parts[which][i]), g);
                    parts.iter_mut().zip(updated).for_each(|(part, value)| part[i] = value);
                }
            },
        )
    });
    if let Some(weight) = widened {
        values[0].copy_from(&weight);
    }
    Ok(vec![])
}

/// The inputs of an update, as its decomposition works on them.
struct Update<'a> {
    handles: &'a [Tensor],
    /// The weight and its state, with halves as f32.
    values: Vec<Tensor>,
    /// With the weight's decay in it.
    gradient: Tensor,
    rate: &'a Tensor,
}

impl<'a> Update<'a> {
    fn read(inputs: &'a [Tensor], decay: f64) -> Result<Self> {
        let [handles @ .., gradient, rate] = inputs else { unreachable!("the arity is at least 3") };
        for (index, handle) in handles.iter().enumerate() {
            ensure!(handles[..index].iter().all(|other| other.id() != handle.id()), "a variable is given twice");
        }
        let values: Vec<_> = handles.iter().map(|handle| read_through(handle).widened().as_reals()).collect();
        let gradient = gradient.widened().as_reals();
        let gradient = if decay == 0.0 { gradient } else { gradient + &values[0] * decay };
        Ok(Self { handles, values, gradient, rate })
    }

    /// An f64 in the dtype of the arithmetic.
    fn factor(&self, value: &Tensor) -> Tensor {
        value.cast(self.gradient.dtype())
    }

    /// Moves the running mean at `index` toward the gradient or its square, and returns it.
    fn average(&mut self, index: usize, is_of_squares: bool, kept: f64) -> Tensor {
        let share = &self.gradient * (1.0 - kept);
        let share = if is_of_squares { share * &self.gradient } else { share };
        self.values[index] = if is_of_squares && kept == 0.0 { share } else { &self.values[index] * kept + share };
        self.values[index].clone()
    }

    /// Adds `push` to the velocity at `index` and returns that, or `push` itself if there is no velocity.
    fn accelerate(&mut self, index: usize, push: Tensor, momentum: f64) -> Result<Tensor> {
        let Some(velocity) = self.values.get_mut(index) else {
            ensure!(momentum == 0.0, "momentum needs a velocity");
            return Ok(push);
        };
        *velocity = &*velocity * momentum + push;
        Ok(velocity.clone())
    }

    /// Takes `step` off the weight, and assigns every variable.
    fn finish(mut self, step: Tensor) -> Result<Vec<Tensor>> {
        self.values[0] -= step;
        for (handle, value) in self.handles.iter().zip(self.values) {
            assign_through(handle, value.reals_into(handle.dtype()))?;
        }
        Ok(vec![])
    }
}

fn decompose_sgd(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let (mut update, momentum) = (Update::read(inputs, attrs.float("weight_decay"))?, attrs.float("momentum"));
    let mut direction = update.accelerate(1, update.gradient.clone(), momentum)?;
    if attrs.bool("nesterov") && update.values.len() > 1 {
        direction = &update.gradient + direction * momentum;
    }
    let step = update.factor(update.rate) * direction;
    update.finish(step)
}

fn decompose_adam(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let [decay, beta1, beta2, eps] = ["weight_decay", "beta1", "beta2", "eps"].map(|name| attrs.float(name));
    let mut update = Update::read(inputs, if attrs.bool("decoupled") { 0.0 } else { decay })?;
    let (mean, square) = (update.average(1, false, beta1), update.average(2, true, beta2));
    update.values[3] = update.values[3].minimum(i64::MAX - 1) + 1;
    let [bias1, bias2] = [beta1, beta2].map(|beta| 1.0 - Tensor::new(beta).pow(update.values[3].cast(DType::F64)));
    if attrs.bool("decoupled") {
        update.values[0] = update.factor(&(1.0 - update.rate * decay)) * &update.values[0];
    }
    let (step_size, unbias) = (update.factor(&(update.rate / bias1)), update.factor(&bias2.rsqrt()));
    update.finish(step_size * (mean / (square.sqrt() * unbias + eps)))
}

fn decompose_rms_prop(inputs: &[Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    let mut update = Update::read(inputs, attrs.float("weight_decay"))?;
    let g = update.gradient.clone();
    let square = update.average(1, true, attrs.float("alpha"));
    let direction = update.accelerate(2, g / (square.sqrt() + attrs.float("eps")), attrs.float("momentum"))?;
    let step = update.factor(update.rate) * direction;
    update.finish(step)
}
