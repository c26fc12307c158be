//! Recording ops, and differentiating what was recorded.

mod backward;
mod composite;
mod custom;
mod diagnose;
mod flags;
mod forward;
mod gradient_tape;
mod gradients;
mod guard;
mod history;
mod inspect;
pub(crate) mod outputs;
mod par_map;
mod profiler;
mod recompute;
mod slots;
pub(crate) mod sources;
mod strong_zeros;
mod targets;

pub(crate) use composite::{Demand, Derivatives, Pull};
pub use custom::custom_gradient;
pub(crate) use custom::{CustomRule, with_custom_rule};
pub use forward::{ForwardAccumulator, Tangents};
pub(crate) use forward::{Transpose, pair_with_tangents, run_tangent_rule};
pub use gradient_tape::{GradientTape, TapeOptions};
pub use gradients::Gradients;
pub use guard::NumericsGuard;
pub use inspect::{TapeRecord, TapeTensor};
pub use outputs::Outputs;
pub use par_map::par_map;
pub use profiler::{Profile, ProfileRow, Profiler};
pub use recompute::recompute;
pub use sources::{OrNone, OrZeros, Sources};
pub use strong_zeros::with_strong_zeros;
pub use targets::{Seeded, Targets};
