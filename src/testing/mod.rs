//! Tools for testing ops of your own as gradtape tests its own: [proptest] strategies, and logs of what ran.
//!
//! ```
//! use gradtape::prelude::*;
//! use gradtape::testing::{shapes, tensors, views};
//! use proptest::prelude::*;
//!
//! let inputs = shapes(0..=3, 1..=3).prop_flat_map(|shape| tensors(shape, -2.0..2.0, DType::F64));
//! proptest!(ProptestConfig::with_cases(8), |(x in inputs.prop_flat_map(views))| {
//!     prop_assert_eq!(gradcheck([&x], |[x]| x * x.sigmoid()), Ok(()));
//! });
//! ```

mod calls;
mod program_device;
mod strategies;
mod stripes;

pub use calls::{LoggedCall, bytes_allocated, log_calls};
pub use program_device::{Activity, ProgramBuffer, ProgramDevice};
pub use strategies::{broadcastable_shapes, shapes, tensors, views};
// Only built-in ops say how their axes map.
#[doc(hidden)]
pub use stripes::{DividedCall, divide_calls};
