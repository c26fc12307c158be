//! Replaces groups of nodes by single ops that keep their intermediate values in cache. Nothing is compiled: the
//! groups run on the same kernels as the nodes would.

mod body;
mod elementwise;
mod groups;
mod stripes;

#[cfg(feature = "testing")]
pub(crate) use stripes::stripe_ways;

use super::graph::Graph;
use crate::error::Result;

pub(super) fn fuse(graph: &Graph) -> Result<Graph> {
    groups::fuse(stripes::fuse(graph)?.as_ref().unwrap_or(graph), &elementwise::Chains)
}
