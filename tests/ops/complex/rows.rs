//! Given complex numbers, each row of the table is right in every way, or says that it does not take them.

use std::cell::RefCell;
use std::collections::BTreeSet;

use gradtape::function::Function;
use gradtape::prelude::*;
use gradtape::testing::{ProgramDevice, views};

use super::caught;
use crate::results::{assert_close, weights};
use crate::table::{Case, Round, for_each_case, is_whole_table};

/// Rows that may not refuse.
const TAKE_THEM: &str = "neg abs sign square recip sqrt rsqrt exp expm1 log log1p log2 sin cos tan asin acos atan sinh cosh \
    tanh asinh acosh atanh add sub mul div pow eq ne is_nan is_finite select check_numerics check_close sum mean prod \
    cumsum cumprod var std matmul linear einsum take gather scatter_add concat pad inverse solve cholesky_solve det \
    slogdet cholesky eigh eigvalsh svd svdvals";

fn differentiable(tensors: &[Tensor]) -> Vec<Tensor> {
    tensors.iter().filter(|x| x.dtype().is_float() || x.dtype().is_complex()).cloned().collect()
}

fn seed(like: &Tensor) -> Tensor {
    let real = weights(&like.real());
    if like.dtype().is_complex() { Tensor::complex(&real, real.square() - 0.25) } else { real }
}

/// The outputs, and two orders of gradients.
fn results(case: &Case, inputs: &[Tensor]) -> Vec<Tensor> {
    let (tape, sources) = (GradientTape::new(), differentiable(inputs));
    tape.watch(&sources);
    let mut all = (case.function)(inputs);
    let mut latest = differentiable(&all);
    for _ in 0..2 {
        let seeds: Vec<_> = no_grad(|| latest.iter().map(seed).collect());
        let targets: Vec<_> = latest.iter().zip(&seeds).map(|(y, g)| Seeded(y, g)).collect();
        latest = tape.gradient_retained(targets, OrZeros(&sources)).unwrap();
        all.extend(latest.iter().cloned());
    }
    all
}

fn each_float(case: &Case, change: impl FnMut(&Tensor) -> Tensor) -> Vec<Tensor> {
    let mut changed = differentiable(&case.inputs).iter().map(change).collect::<Vec<_>>().into_iter();
    case.inputs.iter().map(|x| if x.dtype().is_float() { changed.next().unwrap() } else { x.clone() }).collect()
}

#[test]
fn every_row_is_right_or_refuses() {
    let (taken, device) = (RefCell::new(BTreeSet::new()), ProgramDevice::new().register());
    for_each_case(&[Round::Lowest], |row, case, d| {
        let inputs = each_float(case, |x| Tensor::complex(x, d.within(x.shape(), 0.05..0.25) * weights(x).sign()));
        if differentiable(&inputs).is_empty() {
            return;
        }
        let outputs = match caught(|| (case.function)(&inputs)) {
            Err(message) => return assert!(message.contains("c128") && !message.contains("internal"), "{message}"),
            Ok(outputs) => outputs,
        };
        taken.borrow_mut().insert(row.name);
        if !row.alters_gradients && !differentiable(&outputs).is_empty() {
            gradcheck(&inputs, |inputs| (case.function)(inputs)).unwrap();
        }
        let on_axis = (case.function)(&each_float(case, |x| x.cast(DType::C128)));
        assert_close(&Vec::from_iter(on_axis.iter().map(Tensor::real)), &(case.function)(&case.inputs), 1e-10);

        let want = results(case, &inputs);
        let agrees = |change: &mut dyn FnMut(&Tensor) -> Tensor, tolerance| {
            assert_close(&results(case, &Vec::from_iter(inputs.iter().map(change))), &want, tolerance);
        };
        agrees(&mut |x| if x.dtype().is_complex() { x.cast(DType::C64) } else { x.clone() }, 1e-4);
        agrees(&mut |x| d.pick(views(x.clone())), 1e-10);

        let specs: Vec<_> = inputs.iter().map(|x| x.spec().clone()).collect();
        let traced = Function::trace(&specs, |inputs| results(case, inputs)).unwrap();
        for function in [&traced, &traced.decomposed().unwrap()] {
            assert_close(&function.call(&Vec::from_iter(&inputs)).unwrap(), &want, 1e-10);
        }
        if !row.uses_state && !row.name.starts_with("device_") {
            let there = Vec::from_iter(inputs.iter().map(|x| x.to_device(&device)));
            assert_close(&(case.function)(&there), &outputs, 1e-10);
            let batch = Vec::from_iter(inputs.iter().map(|x| Tensor::stack(&[x, x], 0)));
            let mapped = vmap(batch, |inputs| results(case, &inputs)).unwrap();
            assert_close(&Vec::from_iter(mapped.iter().map(|y| y.at(1))), &want, 1e-10);
        }
    });
    let refusing = Vec::from_iter(TAKE_THEM.split_whitespace().filter(|name| !taken.borrow().contains(name)));
    assert!(refusing.is_empty() || !is_whole_table(), "{refusing:?} should take complex numbers");
}
