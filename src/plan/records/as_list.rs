//! A map as a list of pairs, because JSON has no keys but text.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub fn serialize<S: Serializer>(
    map: &BTreeMap<impl Serialize, impl Serialize>,
    out: S,
) -> Result<S::Ok, S::Error> {
    out.collect_seq(map)
}

pub fn deserialize<'de, D: Deserializer<'de>, K: Deserialize<'de> + Ord, V: Deserialize<'de>>(
    input: D,
) -> Result<BTreeMap<K, V>, D::Error> {
    Vec::deserialize(input).map(BTreeMap::from_iter::<Vec<(K, V)>>)
}
