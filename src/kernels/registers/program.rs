//! A finished register program, and the choice of how to run it.

use super::instruction::{Buffers, Listing};
use super::interpreter::interpret;
#[cfg(feature = "jit")]
use super::native::Tiers;

pub(crate) struct RegisterProgram {
    listing: Listing,
    #[cfg(feature = "jit")]
    tiers: Tiers,
}

impl RegisterProgram {
    pub(super) fn new(listing: Listing) -> Self {
        Self {
            listing,
            #[cfg(feature = "jit")]
            tiers: Tiers::default(),
        }
    }

    /// Whether it ran to its end. If not, a requirement has failed, and what it has stored means nothing.
    ///
    /// # Safety
    /// With these arguments, every address must be valid for what is loaded or stored there. The program may be stopped
    /// and started afresh, so it must not store over what the caller gives it to load.
    #[must_use]
    pub(crate) unsafe fn run(&self, arguments: &[u64]) -> bool {
        assert_eq!(arguments.len(), self.listing.arguments.len());
        let (mut buffers, mut without_limit) = (Buffers(vec![Vec::new(); self.listing.buffers]), u64::MAX);
        // SAFETY: the caller's.
        unsafe {
            #[cfg(feature = "jit")]
            if let Some(has_ended) = self.tiers.run(&self.listing, arguments, &mut buffers) {
                return has_ended;
            }
            interpret(&self.listing, arguments, &mut buffers, &mut without_limit) == Some(true)
        }
    }
}
