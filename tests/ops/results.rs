//! Computes and compares all that a case gives: its outputs and their first two derivatives.

use gradtape::prelude::*;

use crate::table::Case;

pub fn floats(tensors: &[Tensor]) -> Vec<Tensor> {
    tensors.iter().filter(|tensor| tensor.dtype().is_float()).cloned().collect()
}

/// The tensors, with the floats cast to a dtype.
pub fn in_dtype(tensors: &[Tensor], dtype: DType) -> Vec<Tensor> {
    tensors.iter().map(|x| if x.dtype().is_float() { x.cast(dtype) } else { x.clone() }).collect()
}

/// Weights like a tensor, the same whatever its layout, which every float dtype holds exactly.
pub fn weights(like: &Tensor) -> Tensor {
    (Rng::new(like.numel() as u64).integers(like.shape(), -8..8).cast(like.dtype()) + 0.5) / 8.0
}

/// The outputs, then the gradients up to an order. `seed` makes the seed for a target.
pub fn results(case: &Case, inputs: &[Tensor], order: usize, seed: &mut dyn FnMut(&Tensor) -> Tensor) -> Vec<Tensor> {
    let (tape, sources) = (GradientTape::new(), floats(inputs));
    tape.watch(&sources);
    let mut all = (case.function)(inputs);
    let mut latest = floats(&all);
    for _ in 0..order {
        let seeds: Vec<_> = no_grad(|| latest.iter().map(&mut *seed).collect());
        let targets: Vec<_> = latest.iter().zip(&seeds).map(|(y, g)| Seeded(y, g)).collect();
        latest = tape.gradient_retained(targets, OrZeros(&sources)).unwrap();
        all.extend(latest.iter().cloned());
    }
    all
}

/// A real tensor with the same numbers in it.
pub fn parts(x: &Tensor) -> Tensor {
    if x.dtype().is_complex() { Tensor::stack(&[x.real(), x.imag()], -1) } else { x.clone() }
}

/// Floats may differ by `tolerance`, relative to the largest magnitude in their tensor, or to 1.
#[track_caller]
pub fn assert_close(got: &[Tensor], want: &[Tensor], tolerance: f64) {
    assert_eq!(got.len(), want.len());
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        let [got, want] = [got, want].map(parts);
        assert_eq!(got.shape(), want.shape(), "result {index}");
        let [got, want] = [got, want].map(|x| x.cast(DType::F64).to_vec::<f64>());
        let scale = want.iter().filter(|x| x.is_finite()).fold(1.0, |largest, x| x.abs().max(largest));
        for (at, (got, want)) in got.into_iter().zip(want).enumerate() {
            let close = got == want || (got - want).abs() <= tolerance * scale;
            assert!(close, "result {index} has {got} at {at}, not {want}");
        }
    }
}
