//! Special functions against mpmath, and matrix functions where they are hardest.

use gradtape::function::Function;
use gradtape::prelude::*;

use crate::results::assert_close;

const INF: f64 = f64::INFINITY;

/// What `make_special.py` writes for each point: its coordinates, the value, and two orders of derivatives.
type Reference = std::collections::BTreeMap<String, Vec<[Vec<f64>; 4]>>;

fn call(name: &str, x: &[Tensor]) -> Tensor {
    match name {
        "log10" => x[0].log10(),
        "log_ndtr" => x[0].log_ndtr(),
        "ndtri" => x[0].ndtri(),
        "erfinv" => x[0].erfinv(),
        "i0e" => x[0].i0e(),
        "i1e" => x[0].i1e(),
        "polygamma 3" => x[0].polygamma(3),
        "polygamma 100" => x[0].polygamma(100),
        "gammainc" => x[0].gammainc(&x[1]),
        "gammaincc" => x[0].gammaincc(&x[1]),
        "betainc" => x[0].betainc(&x[1], &x[2]),
        _ => panic!("{name} is unknown"),
    }
}

fn decomposed(inputs: &[Tensor], body: impl Fn(&[Tensor]) -> Vec<Tensor>) -> Vec<Tensor> {
    let function = Function::trace(&Vec::from_iter(inputs.iter().map(|x| x.spec().clone())), body).unwrap();
    function.decomposed().unwrap().call(&Vec::from_iter(inputs)).unwrap()
}

#[test]
fn values_and_derivatives_have_the_digits_of_mpmath() {
    let reference: Reference = serde_json::from_str(include_str!("../fixtures/science/special.json")).unwrap();
    let mut failures = Vec::new();
    for (name, rows) in &reference {
        let column = |field: usize, at: usize| Vec::from_iter(rows.iter().map(|row| row[field][at]));
        let inputs =
            Vec::from_iter((0..rows[0][0].len()).map(|at| Tensor::from_vec(column(0, at), [rows.len()]).unwrap()));
        let mut compare = |got: &Tensor, order: usize, at: usize| {
            for ((got, want), row) in got.to_vec::<f64>().into_iter().zip(column(1 + order, at)).zip(rows) {
                // A second derivative is a sum of terms that may cancel.
                let floor = if order == 2 { 1e-12 * row[2][at].abs() } else { 0.0 };
                let is_close = (got - want).abs() <= [5e-12, 1e-11, 1e-9][order] * want.abs() + floor;
                if !is_close {
                    failures.push(format!("{name}{:?}, order {order} by {at}: {got:e}, not {want:e}", row[0]));
                }
            }
        };
        compare(&call(name, &inputs), 0, 0);
        compare(&decomposed(&inputs, |x| vec![call(name, x)])[0], 0, 0);
        for at in 0..inputs.len() {
            let by_one = |x: &Tensor| call(name, &[&inputs[..at], std::slice::from_ref(x), &inputs[at + 1..]].concat());
            let (first, second) = jvp(&inputs[at], inputs[at].ones_like(), |x| grad(x, by_one)).unwrap();
            compare(&first, 1, at);
            compare(&second, 2, at);
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn the_incomplete_functions_have_their_limits() {
    let (a, x) = (Tensor::new([0.5, 1.0, 2.0, 50.0, 2.0, 0.0]), Tensor::new([0.0, 0.0, 0.0, 0.0, INF, 1.0]));
    assert_close(&[a.gammainc(&x)], &[Tensor::new([0.0, 0.0, 0.0, 0.0, 1.0, 1.0])], 1e-13);
    let [da, dx] = grad([&a, &x], |[a, x]| a.gammainc(x)).unwrap();
    assert_eq!([da.at(..5), dx.at(..5)], [Tensor::new([0.0; 5]), Tensor::new([INF, 1.0, 0.0, 0.0, 0.0])]);

    let (a, x) = (Tensor::new([[1.0], [900.0]]), Tensor::new([0.0, 1.0]));
    assert_eq!(a.betainc(3.0, &x), Tensor::new([[0.0, 1.0]; 2]));
    assert_close(&[grad(&x, |x| a.betainc(3.0, x)).unwrap()], &[Tensor::new([3.0, 0.0])], 1e-14);
    for outside in [Tensor::new(-1.0).gammainc(1.0), Tensor::new(1.0).gammaincc(-1.0), a.betainc(1.0, 1.5)] {
        assert!(outside.is_nan().all(..).item::<bool>());
    }
    let huge = Tensor::new([1e12, 1e30, 1e200]);
    assert_close(&[huge.gammainc(&huge), huge.betainc(&huge, 0.5)], &[huge.full_like(0.5), huge.full_like(0.5)], 1e-6);
}

#[test]
fn a_long_tensor_is_computed_in_pieces_that_agree() {
    let (a, x) = (Tensor::new([[0.5], [3.0]]), Tensor::linspace(0.1, 9.0, 400, DType::F64));
    let both = |a: &Tensor| <[_; 2]>::from(value_and_grad(a, |a| a.gammainc(&x)).unwrap());
    assert_close(&both(&a).map(|it| it.at(1)), &both(&a.at(1)), 1e-14);
}

#[test]
fn division_is_exact_at_the_ends_of_the_range() {
    let values = [i64::MIN, i64::MIN + 1, -(1 << 60) - 7, -3, -1, 1, 2, 1_000_003, (1 << 53) + 1, i64::MAX];
    let inputs = [Tensor::new(values).unsqueeze(1), Tensor::new(values)];
    let both = |x: &[Tensor]| vec![x[0].floor_divide(&x[1]), x[0].remainder(&x[1])];
    let [quotient, rest] = &both(&inputs)[..] else { unreachable!() };
    assert_eq!(quotient * &inputs[1] + rest, inputs[0].broadcast_to([10, 10]));
    assert!(rest.eq(0).logical_or(rest.sign().eq(inputs[1].sign())).all(..).item::<bool>());
    assert_eq!(decomposed(&inputs, both), both(&inputs));

    assert_eq!(both(&[Tensor::new(1.0), Tensor::new(0.1)]), [Tensor::new(9.0), Tensor::new(1.0 % 0.1)]);
    let by_zero = function(|[x]| x.remainder(x - 2)).call([&Tensor::new([1, 2])]).unwrap_err();
    assert!(by_zero.message().contains("divisor must not be 0, but is 0 at index [1]"), "{by_zero}");
}

#[test]
fn expm_scales_each_matrix_by_itself() {
    let angles = Tensor::new([0.0, 1e-9, 2.0, 300.0]);
    let generator = Tensor::new([[0.0, -1.0], [1.0, 0.0]]);
    let rotate = |angles: &Tensor| (angles.unsqueeze(-1).unsqueeze(-1) * &generator).expm().at((.., 1, 0));
    let want = [angles.sin(), angles.cos()];
    assert_close(&<[_; 2]>::from(value_and_grad(&angles, rotate).unwrap()), &want, 1e-12);
    let mapped = vmap(angles.unsqueeze(1), |angle| value_and_grad(&angle, rotate)).unwrap();
    assert_close(&[mapped.0.squeeze(1), mapped.1.squeeze(1)], &want, 1e-12);

    gradcheck([&Tensor::new([[0.5, -2.0], [3.0, 0.1]])], |[a]| a.expm()).unwrap();
    let decay = Tensor::new([[-200.0]]).expm().item::<f64>();
    assert!((decay / (-200f64).exp() - 1.0).abs() < 1e-12);
    assert!(Tensor::new([[INF, 1.0], [0.0, f64::NAN]]).expm().is_nan().any(..).item::<bool>());
}

#[test]
fn pinv_has_derivatives_at_equal_values_and_at_a_lower_rank() {
    gradcheck([&Tensor::eye(3, DType::F64).at(..2)], |[a]| a.pinv()).unwrap();
    let rng = Rng::new(0);
    let (left, right) = (rng.normal([4, 2], DType::F64), rng.normal([2, 3], DType::F64));
    let by_factors = right.pinv().unwrap().matmul(left.pinv().unwrap());
    assert_close(&[left.matmul(&right).pinv().unwrap()], &[by_factors], 1e-12);
    gradcheck([&left, &right], |[left, right]| left.matmul(right).pinv()).unwrap();
}

#[test]
fn a_matrix_that_fails_leaves_the_others_their_factors_and_gradients() {
    let good = Tensor::new([[4.0, 1.0], [1.0, 3.0]]);
    let batch = Tensor::stack(&[&-&good, &good, &(&good * f64::NAN), &good.ones_like()], 0);
    let ((factors, failed), gradient) = value_and_grad(&batch, Tensor::cholesky_each).unwrap();
    assert_eq!(failed, Tensor::new([true, false, true, true]));
    assert_eq!((factors.at(1), gradient.at(1)), value_and_grad(&good, Tensor::cholesky).unwrap());
    assert_eq!((factors.at(2), gradient.at(2)), (Tensor::eye(2, DType::F64), good.zeros_like()));
}

#[test]
fn logcumsumexp_gives_masked_elements_no_gradient() {
    let (y, dx) = value_and_grad(&Tensor::new([-INF, -INF, 1e3, -INF, 1e3]), |x| x.logcumsumexp(0)).unwrap();
    assert_close(
        &[y, dx],
        &[Tensor::new([-INF, -INF, 1e3, 1e3, 1e3 + 2f64.ln()]), Tensor::new([0.0, 0.0, 2.5, 0.0, 0.5])],
        1e-14,
    );
}

#[test]
fn a_search_agrees_with_counting() {
    let values = Tensor::new([-INF, 0.0, 1.0, 1.5, 2.0, 7.0, INF]);
    for len in 0..10 {
        let sorted = Rng::new(len as u64).integers([len], 0..4).cast(DType::F64).sort(0).0;
        assert_eq!(sorted.searchsorted(&values), sorted.lt(values.unsqueeze(1)).sum(1));
        assert_eq!(sorted.searchsorted_right(&values), sorted.le(values.unsqueeze(1)).sum(1));
    }
    let with_nan = Tensor::new([1.0, f64::NAN]);
    assert_eq!(with_nan.searchsorted(Tensor::new([INF, f64::NAN])), Tensor::new([1i64, 1]));
}
