//! What an attention layer remembers while it generates.

use crate::{AttentionOptions, Tensor};

/// The keys and values of the positions that one causal attention layer has seen, so that each new token costs one step.
///
/// It holds plain tensors. So gradients flow through it, and a clone is cheap and goes its own way, as a beam does.
///
/// ```
/// use gradtape::nn::KeyCache;
/// use gradtape::prelude::*;
///
/// let x = Rng::new(0).normal([1, 2, 5, 8], DType::F64);
/// let (prompt, next) = (x.narrow(2, 0, 4), x.narrow(2, 4, 1));
/// let mut cache = KeyCache::new();
/// cache.attend(&prompt, &prompt, &prompt, AttentionOptions::new());
/// let last = cache.attend(&next, &next, &next, AttentionOptions::new());
/// let all_at_once = x.attention(&x, &x, AttentionOptions::new().causal(true));
/// approx::assert_abs_diff_eq!(last, all_at_once.narrow(2, 4, 1), epsilon = 1e-12);
/// ```
#[derive(Clone, Debug, Default)]
pub struct KeyCache {
    keys_and_values: Option<[Tensor; 2]>,
}

impl KeyCache {
    /// An empty cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many positions it holds, which is also the next one's number.
    pub fn len(&self) -> usize {
        self.keys_and_values.as_ref().map_or(0, |[keys, _]| keys.shape()[keys.rank() - 2])
    }

    /// Whether it holds no position.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Appends `key` and `value`, and lets each query see the positions up to its own. The shapes and `options` are
    /// those of [`Tensor::attention`], where a mask covers the earlier keys too.
    ///
    /// # Panics
    /// If the three differ in their number of positions, or do not fit what the cache holds. It is then unchanged.
    #[track_caller]
    pub fn attend(&mut self, query: &Tensor, key: &Tensor, value: &Tensor, options: AttentionOptions) -> Tensor {
        let positions = |x: &Tensor| x.rank().checked_sub(2).map(|axis| x.shape()[axis]);
        let (queries, keys) = (query.shape(), key.shape());
        assert!(positions(query) == positions(key), "each new key needs its query, but got {keys:?} and {queries:?}");
        let [keys, values] = match &self.keys_and_values {
            Some([keys, values]) => [Tensor::concat(&[keys, key], -2), Tensor::concat(&[values, value], -2)],
            None => [key.clone(), value.clone()],
        };
        let mixed = query.attention(&keys, &values, options.causal_offset(self.len()));
        self.keys_and_values = Some([keys, values]);
        mixed
    }
}
