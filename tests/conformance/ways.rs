//! The ways in which each case is run, and what counts as agreement.

use gradtape::Result;
use gradtape::function::Function;
use gradtape::prelude::*;

use crate::Outcome;
use crate::case::Tensors;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    F64,
    F32,
    Strided,
    /// Optimised for the outputs, and run op by op for the derivatives.
    Traced,
    /// Traced with the derivatives inside, and then decomposed to primitives.
    Decomposed,
}

impl Way {
    pub const ALL: [Self; 5] = [Self::F64, Self::F32, Self::Strided, Self::Traced, Self::Decomposed];

    /// An input, seed or tangent as this way passes it.
    pub fn prepare(self, x: &Tensor) -> Tensor {
        match self {
            Self::F32 if x.dtype().is_float() => x.cast(DType::F32),
            Self::Strided => strided(x),
            _ => x.clone(),
        }
    }

    /// Calls a function as this way does.
    pub fn call(self, function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        if self != Self::Traced {
            return function(inputs);
        }
        let specs: Vec<_> = inputs.iter().map(|x| x.spec().clone()).collect();
        Function::trace(&specs, function)?.call(&inputs.iter().collect::<Vec<_>>())
    }

    /// Runs the whole of one computation, of outputs or of derivatives, as this way does.
    pub fn evaluate(self, whole: &dyn Fn(&[Tensor]) -> Result<Tensors>, inputs: &[Tensor]) -> Result<Tensors> {
        if self != Self::Decomposed {
            return whole(inputs);
        }
        let (specs, mut are_given): (Vec<_>, Vec<_>) = (inputs.iter().map(|x| x.spec().clone()).collect(), Vec::new());
        let function = Function::trace(&specs, |inputs| -> Result<Vec<Tensor>> {
            let results = whole(inputs)?;
            are_given = results.iter().map(Option::is_some).collect();
            Ok(results.into_iter().flatten().collect())
        });
        let mut results = function?.decomposed()?.call(&inputs.iter().collect::<Vec<_>>())?.into_iter();
        Ok(are_given.into_iter().map(|is_given| if is_given { results.next() } else { None }).collect())
    }

    pub fn compare(self, field: &str, got: &[Option<Tensor>], want: &[Option<Tensor>]) -> Outcome {
        if got.len() != want.len() {
            return Err(format!("{field}: there are {} tensors, not {}", got.len(), want.len()));
        }
        for (index, pair) in got.iter().zip(want).enumerate() {
            let compared = match pair {
                (_, None) => Ok(()),
                (None, Some(_)) => Err("there is none".into()),
                (Some(got), Some(want)) if self == Self::F32 => agree(got, &self.prepare(want), 1e-4),
                (Some(got), Some(want)) => agree(got, want, 1e-9),
            };
            compared.map_err(|failure| format!("{field}[{index}]: {failure}"))?;
        }
        Ok(())
    }
}

/// The same values with the axes reversed in memory, the first running backwards, and other values in between.
fn strided(x: &Tensor) -> Tensor {
    let reversed: Vec<_> = (0..x.rank()).rev().collect();
    let stored = x.flip(0).permute(&reversed);
    let other = Tensor::full([], f64::NAN, DType::F64).cast(x.dtype()).broadcast_to(stored.shape());
    Tensor::stack(&[other, stored], -1).unstack(-1)[1].permute(reversed).flip(0)
}

fn agree(got: &Tensor, want: &Tensor, tolerance: f64) -> Outcome {
    if got.spec() != want.spec() {
        return Err(format!("it is {}, not {}", got.spec(), want.spec()));
    }
    if !want.dtype().is_float() {
        return if got == want { Ok(()) } else { Err(format!("it is {got}, not {want}")) };
    }
    let [got, want] = [got, want].map(|x| x.cast(DType::F64).to_vec::<f64>());
    let mut sizes: Vec<f64> = want.iter().filter(|x| x.is_finite()).map(|x| x.abs()).collect();
    sizes.sort_unstable_by(f64::total_cmp);
    let median = if sizes.is_empty() { 0.0 } else { sizes[(sizes.len() - 1) / 2].midpoint(sizes[sizes.len() / 2]) };
    let is_close = |got: f64, want: f64| match want.is_finite() {
        true => (got - want).abs() <= tolerance * (want.abs() + 1.0 + median),
        false => got == want || got.is_nan() && want.is_nan(),
    };
    match (0..want.len()).find(|&at| !is_close(got[at], want[at])) {
        Some(at) => Err(format!("element {at} is {:?}, not {:?}", got[at], want[at])),
        None => Ok(()),
    }
}
