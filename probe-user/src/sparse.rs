//! A map from a dense id and a key, for when most ids have only one key, as most frames have only one callee.
//!
//! Each id's first entry lies in an array. With a million entries that is several times faster than hashing all.

use rustc_hash::FxHashMap;
use std::hash::Hash;

pub struct Sparse<K, V> {
    firsts: Vec<Option<(K, V)>>,
    others: FxHashMap<(u32, K), V>,
}

impl<K, V> Default for Sparse<K, V> {
    fn default() -> Self {
        Self { firsts: Vec::new(), others: FxHashMap::default() }
    }
}

impl<K: Copy + Eq + Hash, V: Copy> Sparse<K, V> {
    pub fn get(&self, id: u32, key: K) -> Option<V> {
        let (first, value) = (*self.firsts.get(id as usize)?)?;
        if first == key { Some(value) } else { self.others.get(&(id, key)).copied() }
    }

    /// Takes memory for every id up to this one.
    pub fn get_or_insert(&mut self, id: u32, key: K, make: impl FnOnce() -> V) -> V {
        self.firsts.resize(self.firsts.len().max(id as usize + 1), None);
        match &mut self.firsts[id as usize] {
            Some((first, value)) if *first == key => *value,
            Some(_) => *self.others.entry((id, key)).or_insert_with(make),
            vacant => vacant.insert((key, make())).1,
        }
    }
}
