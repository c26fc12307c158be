//! TensorFlow's checkpoints, which it calls tensor bundles.
//!
//! `PREFIX.index` is a sorted table from each name to where its bytes are in `PREFIX.data-00000-of-00002` and so on.

mod bundle;
mod index;
mod paths;
mod proto;
mod slices;
mod table;

pub(super) use index::list;
pub(super) use paths::{index_beside, index_in_folder};
pub(super) use table::is_table;
