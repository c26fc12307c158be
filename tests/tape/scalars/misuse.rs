//! What would lose a derivative is refused.

use gradtape::scalar::{Dual, Float, Real, Reverse, derivative, grad, hvp, vjp};
use num_traits::{NumCast, ToPrimitive};

use crate::{assert_says, panic_message};

fn escaped() -> Reverse {
    let mut kept = None;
    grad(&[2.0], |x| *kept.insert(x[0]));
    kept.unwrap()
}

#[test]
fn a_scalar_cannot_outlive_its_tape() {
    let old = escaped();
    let uses: [fn(Reverse, Reverse) -> Reverse; 5] =
        [|old, _| old * 2.0, |old, _| old + 1.0, |old, _| old.exp(), |old, new| old * new, |old, new| new - old];
    for apply in uses {
        assert_says(panic_message(|| apply(old, Reverse::of(1.0))), &["after its tape has ended"]);
        // The next tape has the same memory, and a number at the same position.
        assert_says(panic_message(|| grad(&[2.0], |x| apply(old, x[0]))), &["after its tape has ended"]);
    }
    assert_says(panic_message(|| grad(&[2.0], |_| old)), &["of another tape"]);
    assert_eq!((old.value(), grad(&[3.0], |x| x[0] * x[0])), (2.0, vec![6.0]));
}

#[test]
fn a_scalar_stays_on_the_thread_of_its_tape() {
    grad(&[2.0], |x| {
        let (x, constant) = (x[0], Reverse::<f64>::of(4.0));
        let elsewhere = move || {
            assert_says(panic_message(|| x * x), &["on another thread"]);
            assert_says(panic_message(|| grad(&[2.0], |y| x * y[0])), &["on another thread"]);
            constant.sqrt() * constant
        };
        assert_eq!(std::thread::spawn(elsewhere).join().unwrap(), 8.0);
        x
    });
}

#[test]
fn two_levels_of_one_type_cannot_be_mixed() {
    let outer = grad(&[2.0], |x| {
        assert_says(panic_message(|| grad(&[1.0], |y| x[0] * y[0])), &["two different tapes", "Reverse::constant"]);
        assert_says(panic_message(|| grad(&[1.0], |y| y[0] + x[0])), &["two different tapes"]);
        assert_says(panic_message(|| grad(&[1.0], |_| x[0] * x[0])), &["of another tape"]);
        x[0] * x[0]
    });
    assert_eq!(outer, [4.0]);
    derivative(2.0, |x| {
        assert_says(panic_message(|| derivative(1.0, |y| x + y)), &["two different calls", "Dual::constant"]);
        assert_says(panic_message(|| derivative(1.0, |_| x)), &["two different calls"]);
        assert_says(panic_message(|| Dual::<1>::grad(&[1.0], |_| x)), &["two different calls"]);
        x
    });
}

#[test]
fn only_constants_convert_to_floats() {
    grad(&[2.5], |x| {
        let x = x[0];
        assert_eq!((x.to_f64(), x.to_f32(), <Reverse as NumCast>::from(x)), (None, None, None));
        assert_eq!((x.to_usize(), x.floor().to_f64(), x.value()), (Some(2), Some(2.0), 2.5));
        assert_eq!(Dual::<1, _>::constant(x).to_f64(), None);
        assert_eq!(format!("{x:.2} {x:?} {x:e}"), "2.50 2.5 2.5e0");
        x
    });
    derivative(2.5, |x| {
        assert_eq!((x.to_f64(), Dual::<1>::of(1.5).to_f64()), (None, Some(1.5)));
        x
    });
}

#[test]
fn lengths_must_match() {
    assert_says(panic_message(|| hvp(&[1.0, 2.0], &[1.0], |x| x[0])), &["1 tangents for 2 inputs"]);
    assert_says(panic_message(|| vjp(&[1.0], &[1.0, 1.0], |x| [x[0]])), &["2 seeds for 1 outputs"]);
    let mut count = 0;
    let growing = |x: &[Dual]| {
        count += 1;
        vec![x[0]; count]
    };
    assert_says(panic_message(|| Dual::jacobian(&[1.0, 2.0], growing)), &["1 outputs at first, and then 2"]);
}
