//! Bad input is refused in the name of the function that was called, and ops are recorded at the caller's line.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gradtape::prelude::*;

#[track_caller]
pub fn refused<R>(call: impl FnOnce() -> R, start: &str, why: &str) {
    let panic = catch_unwind(AssertUnwindSafe(call)).err().expect("the call should be refused");
    let message = panic.downcast_ref::<String>().unwrap();
    assert!(message.starts_with(start) && message.contains(why), "{message}");
}

#[test]
fn a_wrong_axis_or_shape_names_the_function() {
    let x = Tensor::zeros([2, 3], DType::F32);
    refused(|| x.var(2, 0), "Var(f32[2, 3])", "axis 2");
    refused(|| x.cast(DType::I32).std(0, 0), "Std(i32[2, 3])", "cast");
    refused(|| x.any([0, -2]), "Any(", "twice");
    refused(|| x.norm(f64::NAN, 0), "Norm(", "NaN");
    refused(|| x.at(..0).argmax(0), "ArgMax(", "no elements");
    refused(|| x.sort(-3), "Sort(", "axis -3");
    refused(|| x.top_k(4, 1), "TopK(", "4 of the 3");
    refused(|| x.roll(1, 2), "Roll(", "axis 2");
    refused(|| x.tile([-1]), "Tile(", "negative");
    refused(|| x.tile([i64::MAX, 4]), "Tile(", "overflows");
    refused(|| x.chunk(0, 0), "Chunk(", "0 parts");
    refused(|| x.unstack(5), "Unstack(", "axis 5");
    refused(|| x.flatten(3..), "Flatten(", "axis 3");
    refused(|| Tensor::stack(&[&x, &x, &x.t()], 0), "Stack(f32[2, 3], f32[3, 2])", "parts 0 and 2");
    refused(|| x.at(0).tril(0), "Tril(", "two axes");
    refused(|| x.diag_embed(isize::MIN), "DiagEmbed(", "overflows");
    refused(|| x.pad([[1, 1]], 0.0), "Pad(", "each axis");
    refused(|| x.pad([[0, 0], [i64::MAX, i64::MAX]], 0.0), "Pad(", "overflows");
    refused(|| x.pad_edge([[-2, -1], [0, 0]]), "Pad(", "cut off");
    refused(|| x.pad_reflect([[2, 0], [0, 0]]), "Pad(", "too short");
}

#[test]
fn a_wrong_index_is_named() {
    let (x, variable) = (Tensor::zeros([2, 3], DType::F32), Variable::new(Tensor::zeros([2], DType::F32)));
    refused(|| x.at((0, -4)), "At(", "-4 is outside axis 1");
    refused(|| x.at((0, 0, 0)), "At(", "3 subscripts");
    refused(|| x.at(Step(.., 0)), "At(", "step");
    refused(|| x.with_slice(0, &x), "WithSlice(", "[3]");
    refused(|| variable.assign_slice(2, 1.0), "AssignSlice(", "2 is outside");
    refused(|| variable.assign_slice(0, Tensor::new(1.0)), "AssignSlice(", "dtypes");
    refused(|| x.gather(Tensor::new([[0], [0], [0]]), 1), "Gather(", "larger");
    refused(|| x.scatter_add(Tensor::new([[-1]]), 1.0, 1), "ScatterAdd(", "index -1");
    refused(|| Tensor::new([0, 3]).one_hot(3, DType::F32), "OneHot(", "index 3, at position 1");
    assert_eq!(x.try_gather(Tensor::new([[3]]), 1).unwrap_err().code(), Code::OutOfRange);
}

#[test]
fn impossible_sequences_and_distributions_are_refused() {
    let rng = Rng::new(0);
    refused(|| Tensor::arange(0, 1, 0, DType::F32), "Arange(", "steps of 0");
    refused(|| Tensor::arange(0, 257, 1, DType::U8), "Arange(", "256 does not fit u8");
    refused(|| Tensor::linspace(0.0, 1.0, 3, DType::I32), "Linspace(", "i32");
    refused(|| rng.integers([1], 3..3), "RandomIntegers(", "empty");
    refused(|| rng.bernoulli([1], 1.5), "RandomBernoulli(", "1.5");
    refused(|| rng.categorical(Tensor::new([[0.0], [f64::NAN]])), "RandomCategorical(", "row 1");
}

#[test]
fn composed_functions_record_the_callers_line() {
    let (tape, x) = (GradientTape::new(), Tensor::new([1.0, 2.0]));
    tape.watch(&x);
    for (cut, line) in [(x.sort(0).1, line!()), (x.any(..), line!())] {
        let error = tape.gradient_retained(&cut.cast(DType::F64), &x).unwrap_err();
        assert!(error.message().contains(&format!("{}:{line}:", file!())), "{error}");
    }
}
