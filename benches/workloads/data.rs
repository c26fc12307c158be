//! Random inputs and weights, by a formula short enough for the test's PyTorch script to repeat.

use std::cell::Cell;
use std::f64::consts::TAU;

use gradtape::prelude::*;

/// The `index`th number of a stream, uniform in [0, 1). It is SplitMix64.
pub fn unit(stream: u64, index: usize) -> f64 {
    let mut z = ((stream << 32) + index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((z ^ (z >> 31)) >> 11) as f64 / (1u64 << 53) as f64
}

/// Makes one workload's tensors. Inputs and weights each take their streams in the order in which they are made.
pub struct Data {
    scale: f64,
    input_stream: Cell<u64>,
    weight_stream: Cell<u64>,
}

impl Data {
    pub fn new(scale: f64) -> Self {
        Self { scale, input_stream: Cell::new(1000), weight_stream: Cell::new(2000) }
    }

    /// The one size of each workload that `--scale` changes.
    pub fn scaled(&self, size: usize) -> usize {
        (size as f64 * self.scale).round_ties_even().max(1.0) as usize
    }

    pub fn normal(&self, shape: &[usize]) -> Tensor {
        let box_muller = |s, i| (-2.0 * (1.0 - unit(s, 2 * i)).ln()).sqrt() * (TAU * unit(s, 2 * i + 1)).cos();
        draw(&self.input_stream, shape, |stream, index| box_muller(stream, index) as f32)
    }

    /// Has the mean and variance of `normal`, and is quicker to make.
    #[allow(dead_code)]
    pub fn noise(&self, shape: &[usize]) -> Tensor {
        draw(&self.input_stream, shape, |stream, index| ((2.0 * unit(stream, index) - 1.0) * 3f64.sqrt()) as f32)
    }

    pub fn uniform(&self, shape: &[usize]) -> Tensor {
        draw(&self.input_stream, shape, |stream, index| unit(stream, index) as f32)
    }

    pub fn labels(&self, classes: usize, shape: &[usize]) -> Tensor {
        draw(&self.input_stream, shape, |stream, index| (unit(stream, index) * classes as f64) as i64)
    }

    /// Uniform around `centre`, within 1/√fan-in for a matrix and 0.1 for a vector.
    pub fn weight(&self, centre: f64, shape: &[usize]) -> Variable {
        let bound = if shape.len() > 1 { (shape[1..].iter().product::<usize>() as f64).sqrt().recip() } else { 0.1 };
        Variable::new(draw(&self.weight_stream, shape, |s, i| (centre + (2.0 * unit(s, i) - 1.0) * bound) as f32))
    }
}

fn draw<T: gradtape::Element>(streams: &Cell<u64>, shape: &[usize], value: impl Fn(u64, usize) -> T) -> Tensor {
    let stream = streams.replace(streams.get() + 1);
    let values = (0..shape.iter().product()).map(|index| value(stream, index)).collect();
    Tensor::from_vec(values, shape).expect("there is a value for each place")
}
