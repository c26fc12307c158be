//! Derivatives of closures, nested and not.

use gradtape::ndarray::{Array1, Array2, array};
use gradtape::scalar::{
    Dual, Float, Real, Reverse, derivative, grad, hessian, hvp, jacobian, jvp, value_and_grad, vjp,
};
use gradtape::{DType, Rng, Tensor};

use super::assert_close;

/// The reverse-mode twin of `derivative`.
fn backward<T: Real>(at: T, function: impl FnOnce(Reverse<T>) -> Reverse<T>) -> T {
    grad(&[at], |x| function(x[0]))[0]
}

#[test]
fn structs_loops_branches_and_recursion_are_differentiated_unchanged() {
    struct Bracket<T>(T, T);
    fn root<T: Float>(square: T, guess: T, steps: u32) -> T {
        if steps == 0 { guess } else { root(square, (guess + square / guess) / T::from(2).unwrap(), steps - 1) }
    }
    fn width<T: Float>(x: &[T]) -> T {
        let mut bracket = Bracket(root(x[0], T::one(), 30), x[1]);
        while bracket.1 < bracket.0 {
            bracket.1 = bracket.1 + bracket.1;
        }
        bracket.1 - bracket.0
    }
    assert_eq!(value_and_grad(&[16.0, 1.5], width), (2.0, vec![-0.125, 4.0]));
    assert_eq!(Dual::<2>::grad(&[16.0, 1.5], width), [-0.125, 4.0]);
    assert_close(&hessian(&[16.0, 1.5], width), &[1.0 / 256.0, 0.0, 0.0, 0.0]);
}

#[test]
fn every_closure_matches_tensors() {
    fn map<T: Float>(x: &[T]) -> Vec<T> {
        x.windows(2).map(|pair| (pair[0] * pair[1]).sin() * x[0]).collect()
    }
    fn total<T: Real>(x: &[T]) -> T {
        map(x).into_iter().sum()
    }
    let on_tensors = |x: &Tensor| (x.at(..-1) * x.at(1..)).sin() * x.at(0);
    let [point, direction, seeds] = [7, 7, 6].map(|len| Rng::new(len as u64).normal([len], DType::F64));
    let direction = direction.flip(0);
    let (x, full) = (point.to_vec::<f64>(), gradtape::jacobian(&point, on_tensors).unwrap());
    let second = gradtape::hessian(&point, on_tensors).unwrap();
    for ours in
        [jacobian(&x, map), Dual::<1>::jacobian(&x, map), Dual::<3>::jacobian(&x, map), Dual::<8>::jacobian(&x, map)]
    {
        assert_eq!(ours.dim(), (6, 7));
        assert_close(&ours, &full.to_vec());
    }
    assert_close(&hessian(&x, total), &second.to_vec());
    assert_close(&hvp(&x, &direction.to_vec(), total), &second.matmul(&direction).to_vec());
    let (forward, reverse) = (jvp(&x, &direction.to_vec(), map), vjp(&x, &seeds.to_vec(), map));
    assert_eq!((forward.0, reverse.0), (map(&x), map(&x)));
    assert_close(&forward.1, &full.matmul(&direction).to_vec());
    assert_close(&reverse.1, &seeds.matmul(&full).to_vec());
}

#[test]
fn outputs_may_be_inputs_constants_repeated_lazy_or_none() {
    fn odd<T: Real>(x: &[T]) -> impl Iterator<Item = T> + use<T> {
        let (a, b) = (x[0], x[1]);
        [a, T::one(), a + 1.0].into_iter().chain(std::iter::once_with(move || a * b))
    }
    let expected = array![[1.0, 0.0], [0.0, 0.0], [1.0, 0.0], [3.0, 2.0]];
    assert_eq!((jacobian(&[2.0, 3.0], odd), Dual::<1>::jacobian(&[2.0, 3.0], odd)), (expected.clone(), expected));
    assert_eq!(vjp(&[2.0, 3.0], &[1.0; 4], odd).1, [5.0, 2.0]);
    assert_eq!((jacobian(&[1.0], |_| []).dim(), Dual::<2>::jacobian(&[1.0], |_| []).dim()), ((0, 1), (0, 1)));
    assert_eq!(Dual::<2>::jacobian(&[], |_| [Dual::of(1.0)]).dim(), (1, 0));
    assert_eq!(value_and_grad::<f64>(&[], |_| Reverse::of(2.0)), (2.0, vec![]));
}

#[test]
fn the_modes_nest_in_every_order_without_confusion() {
    macro_rules! check {
        ($($outer:ident over $inner:ident $Inner:ident),+) => {$(
            assert_eq!($outer(1.0, |x| x * $inner(Real::of(1.0), |y| $Inner::constant(x) + y)), 1.0);
            assert_eq!($outer(3.0, |x| x * $inner(x, |y| $Inner::constant(x) * y * y)), 54.0);
            // An inner adjoint of 0 still has an outer derivative.
            assert_eq!($outer(0.0, |x| $inner(x, |y| y.sin() * $Inner::constant(x))), 1.0);
        )+};
    }
    check!(derivative over derivative Dual, derivative over backward Reverse);
    check!(backward over derivative Dual, backward over backward Reverse);
    assert_eq!(backward(2.0, |x| derivative(x, |x| backward(x, |x| x.powi(4)))), 48.0);
}

#[test]
fn tapes_nest_to_any_depth() {
    let fifth = backward(2.0, |x| backward(x, |x| backward(x, |x| backward(x, |x| backward(x, |x| x.powi(6))))));
    assert_eq!(fifth, 1440.0);
}

#[test]
fn an_unrelated_gradient_may_be_taken_within_a_closure() {
    let outer = backward(3.0, |x| {
        let mut power = x;
        let slope = backward(5.0, |y| {
            (0..10_000).for_each(|_| power *= 1.0);
            power *= x;
            y * y
        });
        power * slope
    });
    assert_eq!(outer, 60.0);
}

#[test]
fn a_tape_is_reused_for_longer_and_shorter_programs() {
    for (inputs, steps) in [(1, 4095), (3, 4096), (2, 4097), (5000, 3), (1, 20_000), (2, 1)] {
        let gradient = grad(&vec![1.0; inputs], |x| (0..steps).fold(x[0], |product, _| product * x[0]));
        assert_eq!((gradient[0], gradient.iter().sum()), (f64::from(steps + 1), f64::from(steps + 1)));
    }
}

#[test]
fn an_infinite_slope_matters_only_on_the_way_to_the_result() {
    fn guarded<T: Real>(x: &[T]) -> T {
        (if x[0].sqrt() > T::one() { x[0].sqrt() } else { x[0] }) + T::zero().sqrt() * x[0]
    }
    assert_eq!((grad(&[0.0], guarded), Dual::<1>::grad(&[0.0], guarded)), (vec![1.0], vec![1.0]));
    assert_eq!(jacobian(&[0.0, 1.0], |x| [x[0].sqrt(), x[1]]), array![[f64::INFINITY, 0.0], [0.0, 1.0]]);
    // The limit is 1, so 0 would be wrong.
    assert!(backward(0.0, |x| x.sqrt().square()).is_nan() && backward(0.0, |x| x.sqrt() * -0.0).is_nan());
}

#[test]
fn scalars_are_elements_of_ndarray() {
    fn energy<T: Real + gradtape::ndarray::NdFloat>(x: &[T]) -> T {
        let (x, matrix) = (Array1::from(x.to_vec()), array![[1.0, 2.0], [0.0, 3.0]].mapv(T::of));
        let product: Array2<T> = matrix.dot(&matrix) * x[0];
        x.dot(&matrix.dot(&x)) + product.sum() + (&x * &x).mean().unwrap()
    }
    assert_eq!(grad(&[1.0, 2.0], energy), [25.0, 16.0]);
    assert_eq!(Dual::<2>::grad(&[1.0, 2.0], energy), [25.0, 16.0]);
}

#[test]
fn each_thread_has_tapes_of_its_own() {
    let slope = |n: i32| move || backward(1.0, |x| (0..1000 * n).map(|_| x * x).sum());
    let threads = [1, 2, 3].map(|n| std::thread::spawn(slope(n)));
    assert_eq!(threads.map(|thread| thread.join().unwrap()), [2000.0, 4000.0, 6000.0]);
    assert_eq!(derivative(3.0, |x| std::thread::spawn(move || x * x).join().unwrap()), 6.0);
}
