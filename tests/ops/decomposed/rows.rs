//! Every row of the table, and every elementwise op.

use std::cell::RefCell;
use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gradtape::prelude::*;
use gradtape::{Attrs, list_ops};

use super::{assert_agree, assert_same, decomposed, eager, tolerance};
use crate::results::{in_dtype, results, weights};
use crate::table::{Round, for_each_case};

const INF: f64 = f64::INFINITY;
const DTYPES: [DType; 8] =
    [DType::F64, DType::F32, DType::F16, DType::BF16, DType::I64, DType::I32, DType::U8, DType::Bool];

#[test]
fn every_row_decomposes_with_its_derivatives() {
    for_each_case(&[Round::Small, Round::Lowest, Round::Empty], |_, case, _| {
        assert_same(&case.inputs, &|inputs| results(case, inputs, 2, &mut weights));
    });
}

#[test]
fn every_row_decomposes_in_each_dtype_that_it_takes() {
    let seen = RefCell::new(HashSet::new());
    for_each_case(&[Round::Small], |_, case, _| {
        for dtype in &DTYPES[1..4] {
            assert_same(&in_dtype(&case.inputs, *dtype), &|inputs| results(case, inputs, 1, &mut weights));
        }
        for dtype in &DTYPES[4..] {
            let whole = |x: &Tensor| if x.dtype().is_float() { (x * 100.0).cast(*dtype) } else { x.clone() };
            let inputs: Vec<_> = case.inputs.iter().map(whole).collect();
            if eager(&inputs, &*case.function).is_ok() {
                assert_same(&inputs, &*case.function);
                seen.borrow_mut().insert(*dtype);
            }
        }
    });
    assert!(seen.into_inner().len() == 4 || std::env::var("GRADTAPE_ROW").is_ok());
}

#[test]
fn every_row_decomposes_at_ties_infinities_and_nans() {
    for_each_case(&[Round::Small], |row, case, d| {
        for special in [0.0, INF, -INF, f64::NAN] {
            let mut spoil = |x: &Tensor| match x.dtype().is_float() {
                true => d.floats(x.shape()).gt(1.4).select(special, if special == 0.0 { x.round() } else { x.clone() }),
                false => x.clone(),
            };
            let mut inputs: Vec<_> = case.inputs.iter().map(&mut spoil).collect();
            if ["group_norm", "batch_norm"].contains(&row.name) {
                // These kernels fold the weight into the mean's term, where an infinite one becomes NaN.
                inputs[1] = case.inputs[1].clone();
            }
            if row.name.starts_with("attention") && inputs.len() > 2 {
                // A product cannot pass over a value for just those queries that give it no weight.
                inputs[2] = case.inputs[2].clone();
                if special.is_infinite() {
                    // Only the kernel ranks scores that are all infinite.
                    inputs[..2].clone_from_slice(&case.inputs[..2]);
                }
            }
            let order = usize::from(special == 0.0);
            assert_same(&inputs, &|inputs| results(case, inputs, order, &mut weights));
        }
    });
}

/// Numbers at which formulas change, overflow or lose their digits.
fn notable(dtype: DType, arity: usize) -> Tensor {
    if !dtype.is_float() {
        return Tensor::new([0, 1, -1, 2, -2, 3, 7, 64, 255, i32::MIN.into(), i64::MIN, i64::MAX]).cast(dtype);
    }
    let mut sizes = vec![0.0, 1e-30, 0.5, 1.0, 3.0, 1e30, INF];
    if arity == 1 {
        sizes.extend([
            1e-200,
            1e-9,
            1e-3,
            0.999,
            1.001,
            2.5,
            8.0,
            20.0,
            80.0,
            89.2,
            700.0,
            710.2,
            2f64.powi(29),
            1e10,
            1e200,
        ]);
    }
    let values: Vec<_> = sizes.iter().flat_map(|&size| [size, -size]).chain([f64::NAN]).collect();
    Tensor::from_vec(values.clone(), [values.len()]).unwrap().cast(dtype)
}

#[test]
fn elementwise_ops_keep_their_digits_at_every_notable_number() {
    let (mut failures, mut count) = (Vec::new(), 0);
    for op in list_ops().into_iter().filter(|op| op.attrs().is_empty() && !op.is_stateful()) {
        for (dtype, arity) in DTYPES.map(|dtype| (dtype, *op.arity().end())).into_iter().filter(|it| it.1 <= 3) {
            // An order of 1e30 would take as long as it sounds.
            let along = |axis: usize| match op.name() {
                "Polygamma" if axis == 1 => Tensor::new([[0.0], [1.0], [2.0]]).cast(dtype),
                _ => notable(dtype, arity).reshape([vec![-1], vec![1; axis]].concat()),
            };
            let inputs: Vec<_> = (0..arity).map(along).collect();
            let body = |inputs: &[Tensor]| op.run(&inputs.iter().collect::<Vec<_>>(), &Attrs::new());
            let Some(want) = body(&inputs).ok().filter(|it| it[0].rank() == arity && !op.name().contains("Softmax"))
            else {
                continue;
            };
            count += 1;
            let compared = catch_unwind(AssertUnwindSafe(|| {
                let got = decomposed(&inputs, &|inputs| body(inputs).unwrap()).call(&inputs.iter().collect::<Vec<_>>());
                // Subnormal results may be flushed.
                let floor = if dtype == DType::F64 { |_: &[f64]| 1e-295 } else { |_: &[f64]| 1e-33 };
                assert_agree(&got.unwrap(), &want, tolerance, floor);
            }));
            if let Err(panic) = compared {
                failures.push(format!("{op:?} of {dtype}: {:?}", panic.downcast_ref::<String>()));
            }
        }
    }
    assert!(failures.is_empty() && count > 300, "of {count}:\n{}", failures.join("\n"));
}
