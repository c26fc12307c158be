//! Tensors and state: the ways in and out, printing, and the strided kernels against ndarray.

mod conversions;
mod printing;
mod state;
mod strided;
