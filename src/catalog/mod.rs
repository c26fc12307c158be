//! Every op by its type name.
//!
//! A user may register any name but the [`reserved`] ones. It then means the user's op, so a new built-in op
//! never changes what a program or its saved functions do.

mod built_in;
mod reserved;

use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock};

use self::built_in::BUILT_IN;
use crate::eager::{Attrs, Op};
use crate::error::{Result, error};
use crate::function::{Graph, Node, Value};
use crate::tensor::Tensor;

static REGISTERED: RwLock<BTreeMap<&str, &Op>> = RwLock::new(BTreeMap::new());

pub(crate) fn built_in_op(name: &str) -> Option<&'static Op> {
    BUILT_IN.get(name).copied()
}

pub(crate) fn registered_op(name: &str) -> Option<&'static Op> {
    REGISTERED.read().unwrap_or_else(PoisonError::into_inner).get(name).copied()
}

/// What a name meant in a graph of version 0.1, if it meant a built-in op. Where a user's op has the name of one that
/// only graphs held, `has_attr` tells the two apart.
pub(crate) fn released_op(name: &str, has_attr: impl Fn(&str) -> bool) -> Option<&'static Op> {
    let is_meant = |op: &&Op| registered_op(name).is_none() || op.attrs().first().is_none_or(|attr| has_attr(attr.0));
    built_in_op(name).filter(|op| reserved::is_reserved(name) || reserved::is_reserved_in_graphs(name) && is_meant(op))
}

/// Every op, built in or registered, in the order of their names.
pub fn list_ops() -> Vec<&'static Op> {
    let mut all = BUILT_IN.clone();
    all.extend(&*REGISTERED.read().unwrap_or_else(PoisonError::into_inner));
    all.into_values().collect()
}

/// The op with this type name, such as `MatMul`.
///
/// # Errors
/// `NotFound` if there is none.
pub fn find_op(name: &str) -> Result<&'static Op> {
    let found = registered_op(name).or_else(|| built_in_op(name));
    found.ok_or_else(|| match list_ops().iter().find(|op| op.name().eq_ignore_ascii_case(&name.replace('_', ""))) {
        Some(op) => error!(NotFound, "there is no op `{name}`: did you mean `{op:?}`?"),
        None => error!(NotFound, "there is no op `{name}`: `list_ops` gives all that there are"),
    })
}

/// Lets an op of your own be found and run by name, and loaded from a saved function.
///
/// If a later version of gradtape adds an op of that name, the name still means yours.
///
/// # Errors
/// `AlreadyExists` if the name is registered already, or is that of an op that version 0.1 listed.
pub fn register_op(op: &'static Op) -> Result<()> {
    let mut registered = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
    if reserved::is_reserved(op.name()) || registered.contains_key(op.name()) {
        return Err(error!(AlreadyExists, "there is already an op called {op:?}"));
    }
    registered.insert(op.name(), op);
    Ok(())
}

/// Runs an op by its type name. Where the op's method would panic, this returns the error.
///
/// ```
/// use gradtape::{Attrs, prelude::*, run_op};
///
/// let x = Tensor::new([[1.0, 2.0], [3.0, 4.0]]);
/// let sums = run_op("Sum", &[&x], &Attrs::new().with("axes", [0]).with("keep", false))?;
/// assert_eq!(sums, [Tensor::new([4.0, 6.0])]);
/// # Ok::<(), gradtape::Error>(())
/// ```
///
/// # Errors
/// `NotFound` for an unknown op; `InvalidArgument` for a missing, unknown or mistyped attribute, or unfit inputs.
#[track_caller]
pub fn run_op(name: &str, inputs: &[&Tensor], attrs: &Attrs) -> Result<Vec<Tensor>> {
    find_op(name)?.run(inputs, attrs)
}

impl Graph {
    /// Adds a call of the op with this type name, and returns its outputs.
    ///
    /// # Errors
    /// `NotFound` for an unknown op. `InvalidArgument`, naming the node, if the op refuses these inputs or attributes.
    #[track_caller]
    pub fn add(&mut self, op: &str, inputs: &[Value], attrs: &Attrs) -> Result<Vec<Value>> {
        let op = released_op(op, |name| attrs.get(name).is_some()).map_or_else(|| find_op(op), Ok)?;
        let node = Node::new(op, inputs, op.completed(attrs).into_owned(), std::panic::Location::caller());
        Ok(self.push(node)?.into_vec())
    }
}
