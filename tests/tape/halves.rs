//! Derivatives of half floats add up in f32.

use gradtape::prelude::*;

/// Past 256, where bf16 stops counting.
const USES: usize = 320;

/// Checks that the derivative of `function` by the first of two elements is [`USES`].
#[track_caller]
fn counts_every_use(derivative: impl Fn(&Tensor) -> Tensor) {
    let result = derivative(&Tensor::zeros([2], DType::BF16));
    assert_eq!((result.dtype(), result.cast(DType::F64).to_vec::<f64>()[0]), (DType::BF16, USES as f64));
}

fn total(x: &Tensor, term: impl Fn(&Tensor) -> Tensor) -> Tensor {
    (1..USES).fold(term(x), |total, _| total + term(x))
}

#[test]
fn a_variable_that_is_used_5000_times() {
    for dtype in [DType::BF16, DType::F16] {
        let (tape, w) = (GradientTape::new(), Variable::new(Tensor::zeros([], dtype)));
        let total = (1..5000).fold(w.read(), |total, _| total + &w);
        assert_eq!(tape.gradient(&total, &w).unwrap(), Tensor::new(5000.0).cast(dtype));
    }
}

#[test]
fn in_the_backward_pass() {
    counts_every_use(|x| grad(x, |x| total(x, Tensor::clone)).unwrap());
    counts_every_use(|x| grad(x, |x| total(&x.sin(), Tensor::clone)).unwrap());
    counts_every_use(|x| grad(&Variable::new(x.clone()), |w| total(x, |_| w.read())).unwrap());
    counts_every_use(|x| function(|[x]| grad(x, |x| total(x, Tensor::clone))).call([x]).unwrap());
}

#[test]
fn through_slices_rows_and_products() {
    let first = Tensor::new([0i64]);
    counts_every_use(|x| grad(x, |x| total(x, |x| x.at(0))).unwrap());
    counts_every_use(|x| grad(x, |x| total(x, |x| x.take(&first, 0))).unwrap());
    counts_every_use(|x| grad(x, |x| total(x, |x| x.gather(&first, 0))).unwrap());
    counts_every_use(|x| grad(x, |x| total(x, |x| x.matmul(Tensor::ones([2, 1], x.dtype())))).unwrap());
}

#[test]
fn across_items_regions_and_sets_of_gradients() {
    let sum = |terms: Vec<Tensor>| terms.into_iter().reduce(|total, term| total + term).unwrap();
    counts_every_use(|x| grad(x, |x| sum(par_map(0..USES, |_| x.sin()))).unwrap());
    counts_every_use(|x| grad(x, |x| total(x, |x| recompute(|| x.sin()))).unwrap());
    counts_every_use(|x| grad(x, |x| recompute(|| total(x, Tensor::sin))).unwrap());
    counts_every_use(|x| {
        let w = Variable::new(x.clone());
        (0..USES).map(|_| ("w".to_owned(), w.clone(), x.ones_like())).collect::<Gradients>()[&w].clone()
    });
}

#[test]
fn in_forward_mode_and_at_second_order() {
    counts_every_use(|x| jvp(x, x.ones_like(), |x| total(x, Tensor::clone)).unwrap().1);
    let scaled = |x: &Tensor| (1..USES).fold(x.clone(), |total, _| (total * 1.0 + x).reshape([2]));
    counts_every_use(|x| jvp(x, x.ones_like(), scaled).unwrap().1);
    counts_every_use(|x| hvp(x, x.ones_like(), |x| total(x, |x| x.at(0).exp())).unwrap());
    counts_every_use(|x| grad(x, |x| grad(x, |x| total(x, Tensor::exp))).unwrap());
}
