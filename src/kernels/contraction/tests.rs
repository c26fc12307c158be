use std::iter::zip;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::plain::for_each_step;
use super::*;
use crate::kernels::halves::Half;
use crate::kernels::threads::{SharedMut, with_thread_count};

const FORMATS: [Option<Half>; 3] = [None, Some(Half::F16), Some(Half::BF16)];

/// Lays an operand out with its loops in the order of `ranks`. Returns its data and offset.
fn lay_out<T: Lane>(loops: &mut [AxisLoop], operand: usize, ranks: &[(u8, isize)]) -> (Vec<T>, usize) {
    let mut order: Vec<_> = (0..loops.len()).filter(|&index| loops[index].strides[operand] != 0).collect();
    order.sort_by_key(|&index| ranks[index].0);
    let (mut size, mut offset) = (1, 0);
    for index in order {
        let step = if operand == OUT { ranks[index].1.abs() } else { ranks[index].1 };
        loops[index].strides[operand] = step * size as isize;
        let reach = loops[index].len.max(1) * step.unsigned_abs();
        offset += if step < 0 { (reach - step.unsigned_abs()) * size } else { 0 };
        size *= reach;
    }
    // Small integers, so that every order of summation gives the same bits.
    ((0..size).map(|index| T::of(((index + operand) * 7919 % 1009 % 7) as f64 - 3.0)).collect(), offset)
}

fn check<T: Lane>(mut loops: Vec<AxisLoop>, layouts: &[Vec<(u8, isize)>], addend: usize, half: Option<Half>) {
    let [(a, a_offset), (b, b_offset), (mut out, _), (bias, bias_offset)] =
        [A, B, OUT, ADDEND].map(|operand| lay_out::<T>(&mut loops, operand, &layouts[operand]));
    let (start, mut want) = ([a_offset, b_offset, 0, bias_offset], out.clone());
    let kept: Vec<_> = loops.iter().copied().filter(|each| !each.is_summed()).collect();
    for_each_step(&kept, start, &mut |at| want[at[OUT]] = [T::zero(), out[at[OUT]], bias[at[ADDEND]]][addend]);
    for_each_step(&loops, start, &mut |at| want[at[OUT]] += a[at[A]] * b[at[B]]);
    let narrowed = |values: &[T]| Vec::from_iter(half.iter().flat_map(|half| values.iter().map(|&x| half.narrow(x))));
    let [a_bits, b_bits, bias_bits, mut out_bits] = [&a, &b, &bias, &out].map(|values| narrowed(values));
    let [a, b, bias] = [(&a, &a_bits, a_offset), (&b, &b_bits, b_offset), (&bias, &bias_bits, bias_offset)].map(
        |(values, bits, offset)| Source {
            data: half.map_or(Stored::Wide(values), |half| Stored::Half(half, bits)),
            offset,
        },
    );
    let target = half.map_or(out.as_mut_slice().into(), |half| Target::Half(half, SharedMut::new(&mut out_bits)));
    contract(&loops, a, b, [Addend::Zero, Addend::Output, Addend::Bias(bias)][addend], target);
    match half {
        Some(half) => assert!(
            zip(out_bits, narrowed(&want)).all(|(got, want)| half.widen::<f32>(got) == half.widen::<f32>(want)),
            "{half:?} {loops:?}"
        ),
        None => assert!(out == want, "{loops:?}"),
    }
}

/// Loops whose strides only say which operands they move in, with at most some 100,000 steps in all.
fn loop_nests() -> impl Strategy<Value = Vec<AxisLoop>> {
    let len = prop_oneof![12 => 1..10usize, 8 => 14..70usize, 4 => Just(32), 2 => 250..1100usize, 1 => Just(0)];
    let role = prop_oneof![4 => Just([1, 0, 1]), 4 => Just([0, 1, 1]), 4 => Just([1, 1, 0]), 2 => Just([1, 1, 1]),
        1 => Just([0, 0, 1]), 1 => Just([1, 0, 0])];
    prop::collection::vec((len, role, any::<bool>()), 0..7).prop_map(|loops| {
        let mut steps = 1;
        let fit = |(len, role, biased): (usize, [isize; 3], bool)| {
            let len = len.min(100_000 / steps);
            steps *= len.max(1);
            AxisLoop::new(len, role).with_addend(isize::from(biased) * role[OUT])
        };
        loops.into_iter().map(fit).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_loops_in_any_layout_equal_the_plain_sum(
        loops in loop_nests(),
        layouts in prop::collection::vec(prop::collection::vec(
            (any::<u8>(), prop_oneof![14 => Just(1isize), 1 => Just(-1), 1 => Just(2)]), 7), 4),
        addend in 0..3usize,
        threads in 1..7usize,
        kind in 0..4usize,
    ) {
        with_thread_count(threads, || match FORMATS.get(kind) {
            Some(&half) => check::<f32>(loops, &layouts, addend, half),
            None => check::<f64>(loops, &layouts, addend, None),
        });
    }
}

#[test]
fn matrices_larger_than_a_block_in_every_orientation() {
    for (m, k, n) in [(55, 701, 35), (4200, 2, 17), (50, 17, 290), (3, 17000, 2), (9, 5000, 1)] {
        for transposed in 0..8 {
            let loops = vec![
                AxisLoop::new(m, [1, 0, 1]),
                AxisLoop::new(k, [1, 1, 0]),
                AxisLoop::new(n, [0, 1, 1]).with_addend(1),
            ];
            let order = |operand: usize| if transposed >> operand & 1 == 1 { [0, 1, 2] } else { [2, 1, 0] };
            let layouts = [A, B, OUT, ADDEND].map(|operand| order(operand).map(|rank| (rank, 1)).to_vec());
            for half in FORMATS {
                with_thread_count(1 + transposed % 2, || check::<f32>(loops.clone(), &layouts, transposed % 3, half));
            }
        }
    }
}

#[test]
fn a_very_long_sum_keeps_its_accuracy() {
    let (terms, mut out) = (3_000_000, [0.0f32]);
    contract(
        &[AxisLoop::new(terms, [0, 0, 0])],
        [0.1][..].into(),
        [1.0][..].into(),
        Addend::Zero,
        out.as_mut_slice().into(),
    );
    assert!((out[0] / 300_000.0 - 1.0).abs() < 1e-5, "{out:?}");
}

#[test]
#[should_panic(expected = "reads outside its operand")]
fn a_loop_that_leaves_its_slice_is_refused() {
    contract(
        &[AxisLoop::new(2, [-1, 1, 0])],
        [1.0; 2][..].into(),
        [1.0; 2][..].into(),
        Addend::Zero,
        [0.0].as_mut_slice().into(),
    );
}

#[test]
#[should_panic(expected = "overlaps itself")]
fn an_overlapping_output_is_refused() {
    contract(
        &[AxisLoop::new(2, [0, 0, 1]); 2],
        [1.0][..].into(),
        [1.0][..].into(),
        Addend::Zero,
        [0.0; 4].as_mut_slice().into(),
    );
}
