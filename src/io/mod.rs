//! Tensors and weights to and from NumPy, PyTorch and TensorFlow.
//!
//! | to | use |
//! |---|---|
//! | read safetensors, `.npy`, `.npz`, a file of `torch.save` or a TensorFlow checkpoint | [`TensorFile`] |
//! | load weights into a model | [`TensorFile::load_into`], [`load_tensors`] |
//! | write tensors | [`write_safetensors`], [`write_sharded_safetensors`], [`write_npy`], [`write_npz`] |
//! | export a model for other runtimes | [`write_onnx`] |
//! | log to TensorBoard | [`EventWriter`] |
//! | share memory with another library | [`dlpack`] |
//! | keep files somewhere other than the local disk | [`fs`] |
//!
//! A truncated or corrupt file gives [`Code::DataLoss`], with the file and the tensor.

mod bytes;
mod cast;
mod detect;
pub mod dlpack;
mod entry;
mod file;
pub mod fs;
mod function;
mod load;
mod numpy;
mod onnx;
mod open_sizes;
mod safetensors;
mod tensorboard;
mod tensorflow;
mod torch;
mod widen;
mod zip;

#[cfg(feature = "train")]
pub use cast::cast_in_range;
pub use entry::Entry;
pub use file::{Metadata, TensorFile};
pub use load::{LoadOptions, LoadReport, load_tensors};
pub use numpy::{read_npy, write_npy, write_npz, write_npz_compressed};
pub use onnx::{OnnxOptions, write_onnx};
pub use safetensors::{write_safetensors, write_sharded_safetensors};
pub use tensorboard::EventWriter;

use crate::{Code, Error};

#[cfg(doctest)]
#[doc = include_str!("../../docs/interop.md")]
struct Manual;

fn corrupt(message: impl Into<String>) -> Error {
    Error::new(Code::DataLoss, message.into())
}
