//! The names of shards and their index, as Hugging Face has them.

use crate::io::fs::Location;

pub(in crate::io) const INDEX_SUFFIX: &str = ".safetensors.index.json";

/// `model`, for `model.safetensors`, for its index, and for `model` itself.
fn stem(path: &Location) -> String {
    let name = path.file_name();
    [INDEX_SUFFIX, ".safetensors"].iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(&name).to_owned()
}

/// The index that stands for `path` when it is written in shards.
pub(in crate::io) fn index_of(path: &Location) -> Location {
    path.sibling(&format!("{}{INDEX_SUFFIX}", stem(path)))
}

pub(super) fn shard_name(path: &Location, number: usize, count: usize) -> String {
    format!("{}-{number:05}-of-{count:05}.safetensors", stem(path))
}

pub(super) fn is_shard_name(path: &Location, name: &str) -> bool {
    let numbers = name.strip_prefix(&stem(path)).and_then(|rest| rest.strip_prefix('-')?.strip_suffix(".safetensors"));
    let numbers = numbers.and_then(|numbers| numbers.split_once("-of-"));
    numbers.is_some_and(|(number, count)| number.parse::<u32>().is_ok() && count.parse::<u32>().is_ok())
}
