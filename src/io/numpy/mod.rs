//! NumPy's `.npy`, one array behind a short header, and `.npz`, a zip archive of those.

mod header;
mod literal;
mod npy;
mod npz;

pub(super) use header::{NPY_MAGIC, parse_descr};
pub(super) use npy::list_npy;
pub use npy::{read_npy, write_npy};
pub(super) use npz::list_npz;
pub use npz::{write_npz, write_npz_compressed};
