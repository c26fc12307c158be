//! The functions that ops hold as attributes.

use super::definition::Function;
use crate::eager::Attrs;
use crate::error::{Result, ensure, error};
use crate::tensor::Spec;

pub(super) fn body<'a>(attrs: &'a Attrs, name: &str) -> Result<&'a Function> {
    attrs.object(name).ok_or_else(|| error!(InvalidArgument, "the attribute `{name}` must hold a `Function`"))
}

/// The outputs of the function `name` for these arguments.
pub(super) fn infer_body(attrs: &Attrs, name: &str, arguments: &[&Spec]) -> Result<Vec<Spec>> {
    let graph = body(attrs, name)?.graph();
    let parameters = graph.parameter_specs();
    ensure!(parameters.iter().eq(arguments.iter().copied()), "`{name}` takes {parameters:?}, but gets {arguments:?}");
    ensure!(body(attrs, name)?.variables().is_empty(), "`{name}` may not hold variables of its own");
    Ok(graph.specs_of(&graph.outputs))
}

/// The attributes of a `Scan`, besides its body.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct ScanForm {
    pub(super) carried: usize,
    pub(super) scanned: usize,
    pub(super) reverse: bool,
}

impl ScanForm {
    pub(super) fn of(attrs: &Attrs) -> Self {
        let [carried, scanned] = ["carried", "scanned"].map(|name| attrs.int(name) as usize);
        Self { carried, scanned, reverse: attrs.bool("reverse") }
    }
}
