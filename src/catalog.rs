//! Every op by its type name.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{LazyLock, PoisonError, RwLock};

use crate::eager::{Attrs, Op};
use crate::error::{Result, error};
use crate::tensor::Tensor;
use crate::{device, ops, state};

static FAMILIES: &[&[&Op]] = &[
    ops::attention::OPS,
    device::collectives::OPS,
    device::parallel::OPS,
    device::placement::OPS,
    ops::binary::OPS,
    ops::compare::OPS,
    &[&ops::compare::SELECT],
    ops::cross_entropy::OPS,
    ops::convolution::OPS,
    ops::diagonals::OPS,
    ops::gradient_only::OPS,
    ops::indexing::OPS,
    ops::linalg::determinants::OPS,
    ops::linalg::factors::OPS,
    ops::linalg::systems::OPS,
    ops::matmul::OPS,
    ops::normalization::OPS,
    ops::pooling::OPS,
    ops::reduce::OPS,
    ops::resize::OPS,
    ops::scans::OPS,
    ops::slicing::OPS,
    ops::softmax::OPS,
    ops::sorting::OPS,
    ops::statistics::OPS,
    ops::unary::OPS,
    ops::validate::OPS,
    ops::views::OPS,
    state::notes::OPS,
    state::rng::OPS,
    state::sampling::OPS,
    state::updates::OPS,
    state::variable::OPS,
];

static CATALOG: LazyLock<RwLock<BTreeMap<&'static str, &'static Op>>> =
    LazyLock::new(|| RwLock::new(FAMILIES.concat().into_iter().map(|op| (op.name(), op)).collect()));

pub(crate) fn is_built_in(op: &Op) -> bool {
    static INDICES: LazyLock<hashbrown::HashSet<usize>> =
        LazyLock::new(|| FAMILIES.concat().iter().map(|op| op.index()).collect());
    INDICES.contains(&op.index())
}

/// Every op, built in or registered, in the order of their names.
pub fn list_ops() -> Vec<&'static Op> {
    CATALOG.read().unwrap_or_else(PoisonError::into_inner).values().copied().collect()
}

/// The op with this type name, such as `MatMul`.
///
/// # Errors
/// `NotFound` if there is none.
pub fn find_op(name: &str) -> Result<&'static Op> {
    let found = CATALOG.read().unwrap_or_else(PoisonError::into_inner).get(name).copied();
    found.ok_or_else(|| match list_ops().iter().find(|op| op.name().eq_ignore_ascii_case(&name.replace('_', ""))) {
        Some(op) => error!(NotFound, "there is no op `{name}`: did you mean `{op:?}`?"),
        None => error!(NotFound, "there is no op `{name}`: `list_ops` gives all that there are"),
    })
}

/// Lets an op of your own be found and run by name.
///
/// # Errors
/// `AlreadyExists` if the name is taken.
pub fn register_op(op: &'static Op) -> Result<()> {
    match CATALOG.write().unwrap_or_else(PoisonError::into_inner).entry(op.name()) {
        Entry::Vacant(entry) => entry.insert(op),
        Entry::Occupied(_) => return Err(error!(AlreadyExists, "there is already an op called {op:?}")),
    };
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

#[cfg(test)]
mod tests {
    #[test]
    fn no_two_built_in_ops_share_a_name() {
        for op in super::FAMILIES.concat() {
            assert_eq!(super::find_op(op.name()), Ok(op));
        }
    }
}
