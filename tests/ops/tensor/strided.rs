//! The tiled elementwise driver, the reductions and the views, against ndarray, across tile and thread boundaries.

use gradtape::prelude::*;
use ndarray::{ArrayD, Axis, IxDyn, Slice};
use proptest::prelude::{ProptestConfig, Strategy, any, prop, prop_assert_eq, proptest};
use proptest::test_runner::RngSeed;

fn shapes() -> impl Strategy<Value = Vec<usize>> {
    let size = prop::sample::select(&[0, 1, 1, 2, 3, 7, 8, 33, 65, 127, 128, 2047, 2049, 4100][..]);
    prop::collection::vec(size, 0..=5)
        .prop_filter("too large", |shape| shape.iter().map(|&n| n.max(1)).product::<usize>() < 40_000)
}

/// Small whole numbers, whose sums are exact, in a layout chosen by `bits`: each axis may be broadcast, stepped or
/// reversed, and the axes may be stored in the opposite order.
fn array(shape: &[usize], bits: u64) -> ArrayD<f32> {
    let choice = |axis: usize| bits >> (3 * axis) & 7;
    let stored = |(axis, &size): (usize, &usize)| [1, 2 * size].get(choice(axis) as usize).copied().unwrap_or(size);
    let mut stored: Vec<_> = shape.iter().enumerate().map(stored).collect();
    let reversed = bits >> 62 == 0;
    if reversed {
        stored.reverse();
    }
    let values = (0..stored.iter().product::<usize>()).map(|i| ((i * 7 + bits as u8 as usize) % 23) as f32 - 11.0);
    let mut array = ArrayD::from_shape_vec(IxDyn(&stored), values.collect()).unwrap();
    if reversed {
        array.reverse_axes();
    }
    array.slice_each_axis_inplace(|it| Slice::new(0, None, *[1, 2, -1].get(choice(it.axis.0) as usize).unwrap_or(&1)));
    array
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn broadcast_arithmetic_matches(shape in shapes(), bits in any::<[u64; 2]>()) {
        let expected = &array(&shape, bits[0]) - &array(&shape, bits[1]);
        let [a, b] = bits.map(|bits| Tensor::from(array(&shape, bits)));
        prop_assert_eq!((&a - &b).to_array::<f32>(), &expected);
        prop_assert_eq!((a - b).to_array::<f32>(), &expected);
    }

    #[test]
    fn sums_match(shape in shapes(), bits in any::<u64>(), reduced in any::<u8>()) {
        let axes: Vec<usize> = (0..shape.len()).filter(|axis| reduced >> axis & 1 == 1).collect();
        let expected = axes.iter().rev().fold(array(&shape, bits), |array, &axis| array.sum_axis(Axis(axis)));
        prop_assert_eq!(Tensor::from(array(&shape, bits)).sum(axes).to_array::<f32>(), expected);
    }

    #[test]
    fn reshaping_keeps_row_major_order(shape in shapes(), bits in any::<u64>(), turn in 0..5usize) {
        let expected: Vec<f32> = array(&shape, bits).into_iter().collect();
        let x = Tensor::from(array(&shape, bits));
        let mut turned = x.shape().to_vec();
        turned.rotate_left(turn.min(shape.len()));
        prop_assert_eq!(&x.reshape(turned).to_vec::<f32>(), &expected);
        prop_assert_eq!(&x.reshape([1, expected.len()]).to_vec::<f32>(), &expected);
    }
}
