//! A bounded cache with a quick lookup.

use std::hash::{BuildHasher, Hash};
use std::sync::Mutex;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::lock;
use crate::error::Result;

/// Keeps at least the last `N` entries that were used, and at most twice as many.
pub(super) struct Recent<K, V, const N: usize> {
    hasher: DefaultHashBuilder,
    generations: Mutex<Generations<K, V>>,
}

/// An entry that is used moves to `young`. When that is full, it takes the place of `old`.
struct Generations<K, V> {
    young: HashTable<(u64, K, V)>,
    old: HashTable<(u64, K, V)>,
}

impl<K, V, const N: usize> Default for Recent<K, V, N> {
    fn default() -> Self {
        let generations = Generations { young: HashTable::new(), old: HashTable::new() };
        Self { hasher: DefaultHashBuilder::default(), generations: Mutex::new(generations) }
    }
}

impl<K, V: Clone, const N: usize> Recent<K, V, N> {
    /// The value whose key was stored under this `digest` and `fits`, or else a new one. `make` runs unlocked.
    pub(super) fn get_or_make(
        &self,
        digest: impl Hash,
        fits: impl Fn(&K) -> bool,
        make: impl FnOnce() -> Result<(K, V)>,
    ) -> Result<V> {
        let hash = self.hasher.hash_one(digest);
        let is_it = |entry: &(u64, K, V)| entry.0 == hash && fits(&entry.1);
        let mut generations = lock(&self.generations);
        if let Some((_, _, value)) = generations.young.find(hash, is_it) {
            return Ok(value.clone());
        }
        let aged = generations.old.find_entry(hash, is_it).ok().map(|entry| entry.remove().0);
        drop(generations);
        let (key, value) = aged.map_or_else(make, |(_, key, value)| Ok((key, value)))?;

        let mut generations = lock(&self.generations);
        generations.young.insert_unique(hash, (hash, key, value.clone()), |entry| entry.0);
        if generations.young.len() >= N {
            let young = std::mem::take(&mut generations.young);
            let _forgotten = std::mem::replace(&mut generations.old, young);
            drop(generations);
        }
        Ok(value)
    }
}
