//! The ops that come with the crate.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use crate::eager::Op;
use crate::{device, function, ops, state};

static FAMILIES: &[&[&Op]] = &[
    ops::attention::OPS,
    device::collectives::OPS,
    device::parallel::OPS,
    device::placement::OPS,
    ops::binary::OPS,
    ops::bits::OPS,
    &[&ops::bits::BITCAST],
    ops::compare::OPS,
    ops::complex::OPS,
    ops::create::OPS,
    &[&ops::compare::SELECT],
    ops::cross_entropy::OPS,
    ops::convolution::OPS,
    ops::diagonals::OPS,
    ops::division::OPS,
    ops::fourier::OPS,
    ops::gradient_only::OPS,
    ops::incomplete::OPS,
    ops::indexing::OPS,
    ops::linalg::determinants::OPS,
    ops::linalg::factors::OPS,
    ops::linalg::pseudoinverse::OPS,
    ops::linalg::systems::OPS,
    ops::matmul::OPS,
    ops::normalization::OPS,
    ops::pooling::OPS,
    ops::reduce::OPS,
    ops::require::OPS,
    ops::resize::OPS,
    ops::scans::OPS,
    ops::scatter::OPS,
    ops::slicing::OPS,
    ops::softmax::OPS,
    ops::sorting::OPS,
    ops::special::OPS,
    ops::statistics::OPS,
    ops::unary::OPS,
    ops::validate::OPS,
    ops::views::OPS,
    ops::windows::OPS,
    state::notes::OPS,
    state::rng::OPS,
    state::rounding::OPS,
    state::sampling::OPS,
    state::updates::OPS,
    state::variable::OPS,
];

fn all() -> Vec<&'static Op> {
    [FAMILIES.concat(), function::FAMILIES.concat()].concat()
}

pub(super) static BUILT_IN: LazyLock<BTreeMap<&str, &Op>> =
    LazyLock::new(|| all().into_iter().map(|op| (op.name(), op)).collect());

#[cfg(test)]
mod tests {
    use super::{BUILT_IN, all, function};
    use crate::eager::facts::{Autocast, AxisMap, Linearity};

    #[test]
    fn no_two_share_a_name() {
        for op in all() {
            assert_eq!(BUILT_IN[op.name()], op);
            assert!(op.is_built_in());
        }
    }

    #[test]
    fn each_says_how_its_axes_map() {
        let mut silent = all();
        silent.retain(|op| op.facts.axes.is_none() && !function::FAMILIES.concat().contains(op));
        assert!(silent.is_empty(), "{silent:?} need `with_axes`");
    }

    #[test]
    fn under_autocast_products_are_narrow_and_sums_wide_and_views_follow() {
        for op in all() {
            let wanted = match op.facts.axes {
                _ if op.facts.linearity == Linearity::Product && op.as_pointwise().is_none() => Autocast::Half,
                _ if op.facts.view.is_the_rule() || op.is_stateful() => Autocast::Follows,
                Some(AxisMap::SummingAlong) => Autocast::Full,
                _ if op.facts.as_sum.is_some() => Autocast::Full,
                _ => continue,
            };
            assert_eq!(op.facts.autocast, wanted, "{op:?}");
        }
    }
}
