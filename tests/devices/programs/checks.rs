//! A failed check gives the kernel's error, and stops what would have come after it.

use gradtape::prelude::*;

use super::{device, same_as_eager};

fn zeros<const N: usize>() -> [Tensor; N] {
    [(); N].map(|()| Tensor::new([0.0, 0.0]))
}

#[test]
fn writes_before_a_failed_check_stand_and_those_after_it_do_not() {
    for (x, fails) in [([1.0, 2.0], false), ([1.0, 0.0], true), ([-1.0, 2.0], true)] {
        let (result, activity) = same_as_eager(Tensor::new(x), &zeros::<3>(), |x, state| {
            state[0].assign_add(x);
            x.sqrt().check_numerics("root")?;
            state[1].assign(7.0);
            state[0].assign_add(1.0);
            x.recip().check_numerics("reciprocal")?;
            state[2].assign_slice(0, x.sum(..));
            Ok(vec![state[0].read()])
        });
        assert_eq!((result.is_err(), activity.runs, activity.copies_out), (fails, 1, 1));
    }
}

#[test]
fn the_first_failure_is_the_error() {
    let (result, _) = same_as_eager(Tensor::new([5i64, -9]), &[], |indices, _| {
        let table = indices.cast(DType::F64).tile([3]);
        let first = table.try_take(indices.abs() + 4, 0)?;
        Ok(vec![first, table.log().check_numerics("second")?, table.try_take(indices, 0)?])
    });
    assert!(result.unwrap_err().message().starts_with("Take("));
}

#[test]
fn a_check_whose_result_is_unused_still_fails() {
    let (result, _) = same_as_eager(Tensor::new([-1.0f32]), &[], |x, _| x.log().check_numerics("log").map(|_| vec![]));
    assert!(result.is_err());
}

#[test]
fn a_failed_check_takes_no_later_draw() {
    let (device, rng, reference) = (device().1, Rng::new(1), Rng::new(1));
    device.place(&rng).unwrap();
    let step = function(|[x]| {
        let before = rng.uniform([2], DType::F64);
        Ok(x.check_numerics("x")? + before + rng.uniform([2], DType::F64))
    });
    step.call([&Tensor::new([f64::NAN, 0.0]).to_device(&device)]).unwrap_err();
    reference.uniform([2], DType::F64);
    assert_eq!(rng.uniform([2], DType::F64).to_vec::<f64>(), reference.uniform([2], DType::F64).to_vec::<f64>());
}

#[test]
fn an_eager_op_fails_as_its_kernel_does_and_at_its_own_line() {
    let device = device().1;
    let (x, index) = (Tensor::new([1.0, f64::INFINITY]), Tensor::new([0i64, 2]));
    let calls: [fn(&Tensor, &Tensor) -> gradtape::Result<Tensor>; 3] = [
        |x, index| x.try_take(index, 0),
        |x, _| x.check_numerics("x"),
        |x, _| x.check_numerics("x"), // The same program, from another line.
    ];
    for call in calls {
        let expected = call(&x, &index).unwrap_err();
        let actual = call(&x.to_device(&device), &index.to_device(&device)).unwrap_err();
        assert_eq!(actual.code(), expected.code());
        assert_eq!(actual.message().replace(&format!("on {device}: "), ""), expected.message());
    }
}
