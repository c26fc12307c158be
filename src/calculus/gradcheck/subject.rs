//! A function at a point. The real numbers in its float and complex outputs are numbered consecutively.

use crate::error::{Result, ensure};
use crate::ops::validate::unravel;
use crate::tape::{ForwardAccumulator, GradientTape, OrZeros, Seeded};
use crate::tensor::{DType, Spec, Tensor};

/// A sparse vector: positions, each with its weight.
pub(super) type Weights = Vec<(usize, f64)>;

type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>;

pub(super) struct Subject<'a> {
    function: Function<'a>,
    inputs: Vec<(String, Tensor)>,
    /// The name and spec of each float output.
    outputs: Vec<(String, Spec)>,
    values: Vec<f64>,
}

impl<'a> Subject<'a> {
    pub(super) fn new(inputs: &[Tensor], function: Function<'a>) -> Result<Self> {
        // A cast gives each input an identity of its own, even if one tensor is passed twice.
        let widened = |x: &Tensor| if x.dtype().is_differentiable() { x.cast(x.dtype().widest()) } else { x.clone() };
        let inputs = inputs.iter().enumerate().map(|(index, x)| (format!("input {index}"), widened(x))).collect();
        Self::named(inputs, function, &|index| format!("output {index}")).map_err(|error| error.context("gradcheck"))
    }

    fn named(inputs: Vec<(String, Tensor)>, function: Function<'a>, name: &dyn Fn(usize) -> String) -> Result<Self> {
        let mut subject = Self { function, inputs, outputs: Vec::new(), values: Vec::new() };
        ensure!(subject.float_inputs().next().is_some(), "no input holds floats, so there is no derivative to check");
        for (index, y) in function(&subject.point())?.iter().enumerate().filter(|(_, y)| y.dtype().is_differentiable())
        {
            ensure!(y.dtype().part() == DType::F64, "{} is {}, but differences need f64", name(index), y.spec());
            subject.outputs.push((name(index), y.spec().clone()));
            subject.values.extend(y.to_f64s());
        }
        ensure!(!subject.outputs.is_empty(), "no output holds floats, so there is no derivative to check");
        let undefined = subject.values.iter().position(|value| value.is_nan());
        ensure!(undefined.is_none(), "{} is NaN", subject.name_output(undefined.unwrap_or(0)));
        ensure!(subject.values.is_empty() || !subject.finite_outputs().is_empty(), "every output is infinite");
        let repeats = flattened(&function(&subject.point())?) == subject.values;
        ensure!(repeats, "two calls gave different results: make any `Rng` inside the closure");
        Ok(subject)
    }

    fn point(&self) -> Vec<Tensor> {
        self.inputs.iter().map(|(_, x)| x.clone()).collect()
    }

    pub(super) fn input(&self, index: usize) -> &Tensor {
        &self.inputs[index].1
    }

    pub(super) fn float_inputs(&self) -> impl Iterator<Item = usize> {
        (0..self.inputs.len()).filter(|&index| self.input(index).dtype().is_differentiable())
    }

    /// The output elements that can be checked. An infinite one, such as a masked score, has no differences.
    pub(super) fn finite_outputs(&self) -> Vec<usize> {
        (0..self.values.len()).filter(|&position| self.values[position].is_finite()).collect()
    }

    /// The outputs with other values for one input, unless the function refuses them.
    pub(super) fn values_with(&self, input: usize, values: Vec<f64>) -> Option<Vec<f64>> {
        let mut point = self.point();
        point[input] = Tensor::from_f64s(&values, point[input].spec()).ok()?;
        Some(flattened(&(self.function)(&point).ok()?)).filter(|values| values.len() == self.values.len())
    }

    /// Weights as one tensor for each float output, or `None` for an output that has none of them.
    fn spread(&self, weights: &Weights) -> Result<Vec<Option<Tensor>>> {
        let mut values = vec![0.0; self.values.len()];
        weights.iter().for_each(|&(position, weight)| values[position] = weight);
        let parts = self.outputs.iter().map(|(_, spec)| {
            let part: Vec<f64> = values.drain(..spec.real_count()).collect();
            part.iter().any(|&weight| weight != 0.0).then(|| Tensor::from_f64s(&part, spec)).transpose()
        });
        parts.collect()
    }

    /// For each weighted sum of the outputs, the tape's gradient for each float input.
    pub(super) fn gradients(&self, seeds: &[Weights]) -> Result<Vec<Vec<Vec<f64>>>> {
        let (tape, point) = (GradientTape::new(), self.point());
        let sources = floats(&point);
        tape.watch(&sources);
        let outputs = floats(&(self.function)(&point)?);
        let _paused = tape.pause();
        let gradient = |seed: &Weights| {
            let seeds = self.spread(seed)?;
            let targets: Vec<_> =
                outputs.iter().zip(&seeds).filter_map(|(y, g)| Some(Seeded(y, g.as_ref()?))).collect();
            Ok(tape.gradient_retained(targets, OrZeros(&sources))?.iter().map(Tensor::to_f64s).collect())
        };
        seeds.iter().map(gradient).collect()
    }

    /// The derivative of the outputs along a direction for one input, by forward mode.
    pub(super) fn tangents(&self, input: usize, direction: &Weights) -> Result<Vec<f64>> {
        let (forward, point) = (ForwardAccumulator::new(), self.point());
        let mut tangent = vec![0.0; point[input].spec().real_count()];
        direction.iter().for_each(|&(element, weight)| tangent[element] = weight);
        forward.watch(&point[input], Tensor::from_f64s(&tangent, point[input].spec())?);
        Ok(flattened(&forward.jvp(OrZeros(&floats(&(self.function)(&point)?)))?))
    }

    /// Shows `check` the gradient, as a function of the inputs and of the upstream gradients.
    pub(super) fn with_gradient(&self, upstream: &Weights, check: &dyn Fn(&Subject) -> Result<()>) -> Result<()> {
        let gradient = |arguments: &[Tensor]| {
            let (point, upstream) = arguments.split_at(self.inputs.len());
            let (tape, sources) = (GradientTape::new(), floats(point));
            tape.watch(&sources);
            let outputs = floats(&(self.function)(point)?);
            let targets: Vec<_> = outputs.iter().zip(upstream).map(|(y, g)| Seeded(y, g)).collect();
            tape.gradient(targets, OrZeros(&sources))
        };
        let upstream = self.outputs.iter().zip(self.spread(upstream)?).map(|((name, spec), g)| {
            (format!("the upstream gradient of {name}"), g.unwrap_or_else(|| Tensor::zeros(spec.shape(), spec.dtype())))
        });
        let sources: Vec<_> = self.float_inputs().collect();
        let name = |index: usize| format!("the gradient of {}", self.inputs[sources[index]].0);
        let subject = Subject::named(self.inputs.iter().cloned().chain(upstream).collect(), &gradient, &name);
        check(&subject.map_err(|error| error.context("gradcheck"))?)
    }

    pub(super) fn input_name(&self, input: usize) -> &str {
        &self.inputs[input].0
    }

    pub(super) fn name_input(&self, input: usize, element: usize) -> String {
        element_name(&self.inputs[input].0, self.input(input).spec(), element)
    }

    pub(super) fn name_output(&self, mut position: usize) -> String {
        for (name, spec) in &self.outputs {
            match position.checked_sub(spec.real_count()) {
                Some(later) => position = later,
                None => return element_name(name, spec, position),
            }
        }
        unreachable!("a position lies within the outputs")
    }
}

fn floats(tensors: &[Tensor]) -> Vec<Tensor> {
    tensors.iter().filter(|tensor| tensor.dtype().is_differentiable()).cloned().collect()
}

fn flattened(outputs: &[Tensor]) -> Vec<f64> {
    floats(outputs).iter().flat_map(Tensor::to_f64s).collect()
}

fn element_name(name: &str, spec: &Spec, position: usize) -> String {
    let part = if spec.dtype().is_real() { "" } else { ["the real part of ", "the imaginary part of "][position % 2] };
    format!("{part}{name} at {:?}", unravel(position / spec.dtype().part_count(), spec.shape()))
}
