//! What the table does not draw: failures, exact random bits, updates, and unusual attributes.

use gradtape::prelude::*;
use gradtape::{Attrs, Interpolation, Pool, Triangle, run_op};

use super::{Body, assert_agree, assert_same, decomposed, eager, largest, tolerance};
use crate::results::{results, weights};
use crate::table::Case;

const FLOATS: [DType; 4] = [DType::F64, DType::F32, DType::F16, DType::BF16];

fn values(shape: impl AsRef<[usize]>) -> Tensor {
    Rng::new(5).normal(shape, DType::F64)
}

/// [`assert_same`] for a function and its first two derivatives.
fn assert_same_derivatives(inputs: &[Tensor], function: impl Fn(&[Tensor]) -> Tensor + Send + Sync + 'static) {
    let case = Case { inputs: vec![], function: std::sync::Arc::new(move |x| vec![function(x).sin()]) };
    assert_same(inputs, &|inputs| results(&case, inputs, 2, &mut weights));
}

#[test]
fn what_a_kernel_refuses_is_refused_with_its_code_and_message() {
    let fails = |code: Code, inputs: &[Tensor], body: &dyn Fn(&[Tensor]) -> Tensor| {
        let body: Body = &|x| vec![body(x)];
        assert_same(inputs, body);
        assert_eq!(decomposed(inputs, body).call(&inputs.iter().collect::<Vec<_>>()).unwrap_err().code(), code);
    };
    let indices = [Tensor::new([[0, 3, -1]]), Tensor::new([[1, 0, i64::MIN]]), Tensor::new([[200u8, 0, 9]])];
    for (indices, rows) in indices.iter().flat_map(|indices| [(indices, 2), (indices, 0)]) {
        let inputs = [values([rows, 3]), indices.clone()];
        fails(Code::OutOfRange, &inputs, &|x| x[0].take(&x[1], 0));
        fails(Code::OutOfRange, &inputs, &|x| x[0].gather(&x[1], 0));
        fails(Code::OutOfRange, &inputs, &|x| x[0].scatter_add(&x[1], 1.0, 0));
        fails(Code::OutOfRange, &inputs, &|x| x[1].one_hot(rows, DType::F32));
        fails(Code::InvalidArgument, &inputs, &|x| x[0].t().cross_entropy(x[1].squeeze(0)));
    }

    let bad = Tensor::new([[0.5, f64::NAN, f64::INFINITY], [-f64::INFINITY, 2.0, f64::NAN]]);
    for inputs in FLOATS.map(|dtype| [bad.cast(dtype)]) {
        fails(Code::InvalidArgument, &inputs, &|x| x[0].check_numerics("x").unwrap());
        fails(Code::InvalidArgument, &inputs, &|x| x[0].check_range(0.1, 2.0, "x").unwrap());
        fails(Code::InvalidArgument, &inputs, &|x| x[0].check_close(2.0, 0.1, 0.0, "x").unwrap());
        fails(Code::InvalidArgument, &inputs, &|x| Rng::new(0).bernoulli([2, 3], &x[0]));
        fails(Code::InvalidArgument, &inputs, &|x| Rng::new(0).categorical(&x[0]));
        fails(Code::InvalidArgument, &inputs, &|x| x[0].svd().unwrap().0);
        fails(Code::InvalidArgument, &inputs, &|x| x[0].t().qr().unwrap().0);
        fails(Code::InvalidArgument, &inputs, &|x| x[0].narrow(1, 0, 2).eigvalsh().unwrap());
    }

    let singular = [Tensor::new([[[2.0, 0.0], [0.0, 1.0]], [[1.0, 2.0], [0.0, 0.0]]])];
    fails(Code::InvalidArgument, &singular, &|x| x[0].inverse().unwrap());
    fails(Code::InvalidArgument, &singular, &|x| x[0].solve(x[0].at(0)).unwrap());
    fails(Code::InvalidArgument, &singular, &|x| x[0].solve_triangular(&x[0], Triangle::Upper).unwrap());
    fails(Code::InvalidArgument, &singular, &|x| x[0].cholesky().unwrap());
    fails(Code::InvalidArgument, &singular, &|x| x[0].at(1).lstsq(x[0].at(0)).unwrap());
}

#[test]
fn determinants_of_singular_huge_and_empty_matrices_agree() {
    let singular = Tensor::new([[[1.0, 2.0], [2.0, 4.0]], [[0.0, 3.0], [1.0, 5.0]], [[0.0, 0.0], [0.0, 0.0]]]);
    let extreme = Tensor::new([1e200, 1e200, -1e-300, 3e-101]).diag_embed(0);
    for a in [singular.clone(), extreme, values([2, 0, 0])] {
        assert_same(&[a], &|x| vec![x[0].det(), x[0].slogdet().0, x[0].slogdet().1]);
    }
    assert_same(&[singular], &|x| vec![grad(&x[0], |a| a.det().sum(..)).unwrap()]);
}

#[test]
fn draws_have_the_same_bits_and_move_the_generator_on() {
    let draws = |rng: &Rng, p: &Tensor| {
        let mut all = vec![rng.bernoulli([5, 41], p), rng.categorical(p.broadcast_to([50, 7])), rng.permutation(9)];
        for shape in [&[][..], &[0], &[1], &[7, 3], &[64]] {
            all.extend(FLOATS.map(|dtype| rng.uniform(shape, dtype)));
            all.extend(
                [0..1, -3..4, 5..1 << 40, i64::MIN..i64::MAX, -9..i64::MAX].map(|range| rng.integers(shape, range)),
            );
        }
        all
    };
    let (p, [traced, plain]) = (Tensor::new(0.3), [u64::MAX - 5; 2].map(Rng::new));
    let function = decomposed(std::slice::from_ref(&p), &|x| draws(&traced, &x[0]));
    for _ in 0..2 {
        assert_eq!(function.call(&[&p]).unwrap(), draws(&plain, &p));
    }
    assert_same(&[], &|_| FLOATS.map(|dtype| Rng::new(3).normal([3, 5], dtype)).into());
}

#[test]
fn each_of_a_batch_of_streams_has_its_own_draw() {
    let inputs = [Tensor::new([[1i64, 2], [-7, 0], [1, 3]]), values([3, 4, 5]).sigmoid()];
    assert_same(&inputs, &|x| {
        let shape = Attrs::new().with("shape", vec![4usize, 5]);
        let floats = |dtype| shape.clone().with("dtype", dtype);
        let draws = [
            run_op("RandomUniform", &[&x[0]], &floats(DType::F32).with("shape", vec![3usize])),
            run_op("RandomUniform", &[&x[0]], &floats(DType::F64)),
            run_op("RandomNormal", &[&x[0]], &floats(DType::F32).with("shape", vec![3usize])),
            run_op("RandomIntegers", &[&x[0]], &shape.clone().with("low", -5).with("high", 90)),
            run_op("RandomBernoulli", &[&x[0], &x[1]], &shape),
            run_op("RandomCategorical", &[&x[0], &x[1]], &Attrs::new()),
        ];
        draws.into_iter().flat_map(Result::unwrap).collect()
    });
}

#[test]
fn the_optimizers_updates_leave_the_same_state() {
    let decay = Attrs::new().with("weight_decay", 0.1);
    let sgd = |momentum, nesterov| decay.clone().with("momentum", momentum).with("nesterov", nesterov);
    let adam =
        |decoupled| decay.clone().with("decoupled", decoupled).with("beta1", 0.8).with("beta2", 0.9).with("eps", 0.01);
    let rms_prop = |momentum| decay.clone().with("alpha", 0.9).with("eps", 0.01).with("momentum", momentum);
    let updates = [
        ("SgdUpdate", 0, sgd(0.0, false)),
        ("SgdUpdate", 1, sgd(0.9, false).with("weight_decay", 0.0)),
        ("SgdUpdate", 1, sgd(0.9, true)),
        ("AdamUpdate", 2, adam(false)),
        ("AdamUpdate", 2, adam(true)),
        ("RmsPropUpdate", 1, rms_prop(0.0)),
        ("RmsPropUpdate", 2, rms_prop(0.5)),
    ];
    for ((name, moments, attrs), dtype) in updates.iter().flat_map(|update| FLOATS.map(|dtype| (update, dtype))) {
        let state = || {
            let mut state = vec![values([5]).cast(dtype)];
            state.resize(1 + moments, Tensor::zeros([5], if dtype == DType::F64 { dtype } else { DType::F32 }));
            state.extend((*name == "AdamUpdate").then(|| Tensor::new(0i64)));
            state.into_iter().map(Variable::new).collect::<Vec<_>>()
        };
        let step = |state: &[Variable], x: &[Tensor]| {
            run_op(name, &state.iter().map(Variable::handle).chain(x).collect::<Vec<_>>(), attrs).unwrap();
            state.iter().map(Variable::read).collect::<Vec<_>>()
        };
        let (inputs, traced, plain) = ([values([5]).cos().cast(dtype), Tensor::new(0.25)], state(), state());
        let function = decomposed(&inputs, &|x| step(&traced, x));
        for _ in 0..3 {
            let want = eager(&inputs, &|x| step(&plain, x)).unwrap();
            assert_agree(&function.call(&inputs.each_ref()).unwrap(), &want, |_| tolerance(dtype), largest);
        }
    }
}

#[test]
fn pooling_agrees_for_every_way_of_sliding() {
    let image = [values([1, 2, 7, 12]).round()];
    let pools = [
        Pool::new(1).stride(3),
        Pool::new([7, 12]),
        Pool::new([3, 5]).ceil_mode(true),
        Pool::new([2, 10]).stride([5, 1]).padding([1, 4]),
        Pool::new(4).padding(2).ceil_mode(true),
        Pool::new(2).stride(1000),
    ];
    for pool in pools {
        let counted = pool.clone().count_include_pad(false);
        let fixed = pool.clone().divisor_override(3);
        assert_same_derivatives(&image, move |x| {
            x[0].max_pool2d(pool.clone()) + x[0].avg_pool2d(counted.clone()) + x[0].avg_pool2d(fixed.clone())
        });
    }
    // The window holds only padding.
    assert_same_derivatives(&[values([2, 1])], |x| {
        x[0].max_pool1d(Pool::new(2).padding(1).dilation(2).stride(1)).exp()
    });
    let spoilt = [values([1, 2, 7, 12]).gt(0.0).select(f64::NAN, f64::NEG_INFINITY)];
    let attrs =
        Attrs::new().with("window", [2, 3]).with("stride", [1, 2]).with("padding", [1, 1]).with("dilation", [2, 1]);
    assert_same(&spoilt, &|x| run_op("MaxPool", &[&x[0]], &attrs.clone().with("ceil_mode", true)).unwrap());
}

#[test]
fn resizing_agrees_for_whole_factors_and_others() {
    use Interpolation::*;
    for interpolation in [Nearest, NearestExact, Linear, LinearAligned, Cubic, Area] {
        for size in [[12, 2], [4, 1], [5, 17]] {
            assert_same_derivatives(&[values([1, 2, 4, 6])], move |x| x[0].resize(size, interpolation));
        }
    }
}

#[test]
fn strided_and_backward_slices_are_assigned() {
    for ranges in [(Step(.., 2), Step(.., -1)), (Step(.., -3), Step(.., 4)), (Step(.., 9), Step(.., -2))] {
        assert_same_derivatives(&[values([5, 6])], move |x| x[0].with_slice(ranges, x[0].at(ranges).exp()));
    }
}

#[test]
fn long_products_have_their_derivatives() {
    assert_same_derivatives(&[values([2, 37]).sign() * 1.01], |x| x[0].with_slice((0, 20), 0.0).cumprod(1));
}

#[test]
fn attention_passes_on_nothing_of_a_hidden_key() {
    let is_real = Tensor::new([true, false, true, true]);
    for special in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        let spoilt = |position: i32| values([1, 1, 4, 2]).with_slice((0, 0, position, 0), special);
        let mask = is_real.clone();
        assert_same_derivatives(&[values([1, 2, 4, 2]), spoilt(1), spoilt(1)], move |x| {
            x[0].attention(&x[1], &x[2], AttentionOptions::new().mask(&mask))
        });
        assert_same(&[values([1, 2, 3, 2]), values([1, 1, 4, 2]), spoilt(2)], &|x| {
            let options = AttentionOptions::new().causal_offset(1);
            [options.clone().mask(&is_real), options].map(|options| x[0].attention(&x[1], &x[2], options)).into()
        });
    }
}
