//! Loops over slices and strides. Nothing here knows about tensors.

mod arena;
pub(crate) mod attention;
mod blocks;
pub(crate) mod contraction;
pub(crate) mod convolution;
pub(crate) mod fold;
pub(crate) mod fourier;
pub(crate) mod halves;
pub(crate) mod join;
pub(crate) mod linalg;
pub(crate) mod lookup;
pub(crate) mod loops;
pub(crate) mod math;
pub(crate) mod pool;
pub(crate) mod pooling;
pub(crate) mod program;
pub(crate) mod random;
pub(crate) mod registers;
pub(crate) mod rows;
pub(crate) mod simd;
pub(crate) mod stored;
pub(crate) mod threads;
pub(crate) mod tiles;
