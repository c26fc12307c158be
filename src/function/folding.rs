//! When work on constants is done at once, and not left to a graph.

use crate::tensor::Spec;

/// A constant of so few elements costs less than the op that would make it.
const FEW: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Folding {
    Always,
    /// Unless that would make a larger constant, which a back end would have to be sent and to hold.
    WithoutGrowth,
    /// Only on scalars, so that a graph has the same nodes at every size.
    #[cfg(feature = "io")]
    OfScalars,
}

impl Folding {
    pub(super) fn allows(self, inputs: &[&Spec], outputs: &[Spec]) -> bool {
        match self {
            Self::Always => true,
            Self::WithoutGrowth => {
                let largest = inputs.iter().map(|spec| spec.numel()).fold(FEW, usize::max);
                outputs.iter().all(|spec| spec.numel() <= largest)
            }
            #[cfg(feature = "io")]
            Self::OfScalars => inputs.iter().copied().chain(outputs).all(|spec| spec.rank() == 0),
        }
    }
}
