//! A function of scalars as an op, where it meets the rest of the engine.

use gradtape::function::{cond, scan};
use gradtape::prelude::*;
use gradtape::scalar::{Real, ScalarFunction, ScalarOp};

use super::assert_close;
use crate::{assert_says, panic_message};

struct Swing;

impl ScalarFunction for Swing {
    fn evaluate<T: Real>(&self, x: &[T]) -> Vec<T> {
        vec![(x[0] * x[1]).sin() * x[2], x[2].square() + x[0]]
    }
}

fn in_tensors(x: &Tensor) -> Tensor {
    let x = x.unstack(-1);
    Tensor::stack(&[(&x[0] * &x[1]).sin() * &x[2], x[2].square() + &x[0]], -1)
}

fn batch() -> Tensor {
    Rng::new(1).normal([4, 3], DType::F64)
}

#[test]
fn it_matches_its_formula_under_each_transformation() {
    type Op<'a> = &'a (dyn Fn(&Tensor) -> Tensor + Sync);
    fn along(x: &Tensor, f: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
        jvp(x, &x.stop_gradient().cos(), f).unwrap().1
    }
    let ways: [fn(Op, &Tensor) -> Tensor; 11] = [
        |op, x| op(x),
        |op, x| op(&x.at(0)),
        |op, x| grad(x, |x| op(x).square()).unwrap(),
        |op, x| jacobian(x, op).unwrap(),
        |op, x| hessian(x, |x| op(x).square()).unwrap(),
        |op, x| hvp(x, x, |x| op(x).square()).unwrap(),
        |op, x| along(x, |x| along(x, op)),
        |op, x| grad(x, |x| along(x, op).square()).unwrap(),
        |op, x| vmap(x.clone(), |row| grad(&row, |row| op(row).square())).unwrap(),
        |op, x| with_strong_zeros(|| grad(x, |x| recompute(|| op(x).square()))).unwrap(),
        |op, x| {
            let step = |sum: Tensor, row: Tensor| {
                (cond(&row.at(0).gt(0.0), || op(&row) * &sum, || &sum + op(&row)).unwrap(), ())
            };
            grad(x, |x| scan(Tensor::new([1.0, 2.0]), x.clone(), step).unwrap().0).unwrap()
        },
    ];
    let (op, x) = (ScalarOp::new(Swing, 2), batch());
    for way in ways {
        let expected = way(&in_tensors, &x).to_vec();
        assert_close(&way(&|x| op.call(x), &x).to_vec(), &expected);
        assert_close(&function(|[x]| way(&|x| op.call(x), x)).call([&x]).unwrap().to_vec(), &expected);
    }
}

#[test]
fn it_is_one_record_and_keeps_the_dtype() {
    let op = ScalarOp::new(Swing, 2);
    for dtype in [DType::F32, DType::BF16] {
        let (tape, x) = (GradientTape::new(), batch().cast(dtype));
        tape.watch(&x);
        let y = op.call(&x);
        assert_eq!(tape.records().len(), 1);
        assert_eq!(y, op.call(&x.cast(DType::F64)).cast(dtype));
        assert_eq!(tape.gradient(&y, &x).unwrap(), grad(&x.cast(DType::F64), |x| op.call(x)).unwrap().cast(dtype));
    }
    assert_eq!(op.call(&Tensor::zeros([0, 3], DType::F32)).shape(), [0, 2]);
}

#[test]
#[cfg(feature = "testing")]
fn a_device_leaves_it_to_the_host() {
    let (op, device) = (ScalarOp::new(Swing, 2), gradtape::testing::ProgramDevice::new().register());
    let slope = |x: &Tensor| grad(x, |x| op.call(&x.sin()).square()).unwrap();
    let (expected, x) = (slope(&batch()).to_vec(), batch().to_device(&device));
    for result in [slope(&x), function(|[x]| slope(x)).call([&x]).unwrap()] {
        assert_eq!(result.device(), device);
        assert_close(&result.to_vec(), &expected);
    }
}

#[test]
fn a_third_derivative_and_bad_calls_are_errors() {
    let (op, x) = (ScalarOp::new(Swing, 2), batch());
    let error = grad(&x, |x| grad(x, |x| grad(x, |x| op.call(x)))).unwrap_err();
    assert_eq!(error.code(), Code::Unimplemented);
    assert_says(error, &["ScalarOp", "third"]);
    assert_says(panic_message(|| op.call(&Tensor::new([1, 2, 3]))), &["floats"]);
    assert_says(panic_message(|| op.call(&Tensor::new(1.0))), &["last axis"]);
    assert_says(panic_message(|| ScalarOp::new(Swing, 3).call(&x)), &["returns 2 numbers", "made for 3"]);
}

#[test]
fn its_batch_can_be_left_open() -> gradtape::Result<()> {
    let (op, axis) = (ScalarOp::new(Swing, 2), gradtape::function::OpenAxis::new("batch", 1..=8).at(0, 0));
    let open = function(|[x]| grad(x, |x| op.call(x).square())).trace_open([&batch().at(..2)], &[axis])?;
    approx::assert_relative_eq!(
        open.call(&[&batch()])?[0],
        grad(&batch(), |x| in_tensors(x).square())?,
        epsilon = 1e-12
    );
    Ok(())
}
