//! Lookups and slices cost what they touch, however large the tensor that they come from.

use gradtape::prelude::*;
use gradtape::testing::bytes_allocated;

const ROWS: usize = 400;
const WIDTH: usize = 64;
const USES: usize = 50;

type Use = fn(&Tensor, usize) -> Tensor;

const USES_OF_A_ROW: [(&str, Use); 5] = [
    ("take", |table, row| table.take(Tensor::new([row as i64, 0]), 0)),
    ("take along axis 1", |table, row| table.take(Tensor::new([row as i64]), 1)),
    ("gather", |table, row| table.gather(Tensor::new([[row as i64; 4]]), 0)),
    ("at", |table, row| table.at(row)),
    ("narrow", |table, row| table.narrow(1, row, 1)),
];

#[test]
fn many_lookups_and_slices_build_one_dense_gradient() {
    for dtype in [DType::F32, DType::BF16] {
        let (plain, transposed) = (Tensor::ones([ROWS, WIDTH], dtype), Tensor::ones([WIDTH, ROWS], dtype).t());
        for (name, part) in USES_OF_A_ROW {
            for table in [&plain, &transposed].map(|table| Variable::new(table.clone())) {
                let bytes = bytes_allocated(|| {
                    let tape = GradientTape::new();
                    let parts: Vec<_> = (0..USES).map(|row| part(&table.read(), row)).collect();
                    let total = tape.gradient(&parts, &table).unwrap().cast(DType::F32).sum(..).item::<f32>();
                    assert_eq!(total, (USES * parts[0].numel()) as f32);
                });
                let tables = bytes as f64 / (ROWS * WIDTH * dtype.size()) as f64;
                assert!(tables < USES as f64 / 3.0, "{name} in {dtype} allocated as much as {tables} tables");
            }
        }
    }
}

#[test]
fn taking_a_tensor_apart_costs_in_proportion_to_it() {
    let ways: [fn(&Tensor) -> Vec<Tensor>; 2] =
        [|x| x.unstack(0), |x| (0..x.shape()[0]).map(|row| x.at(row)).collect()];
    for parts in ways {
        let [short, long] = [50, 400].map(|rows| {
            let (tape, x) = (GradientTape::new(), Tensor::ones([rows, WIDTH], DType::F32));
            tape.watch(&x);
            let squares: Vec<_> = parts(&x).iter().map(Tensor::square).collect();
            bytes_allocated(|| drop(tape.gradient(&squares, &x).unwrap()))
        });
        assert!(short > 0 && long <= 9 * short, "8 times the rows took {long} bytes, up from {short}");
    }
}

#[test]
fn assigning_a_slice_works_in_place_but_never_changes_a_read() {
    let cache = Variable::new(Tensor::zeros([ROWS, WIDTH], DType::F32));
    let before = cache.read();
    cache.assign_slice(0, 1.0);
    let bytes = bytes_allocated(|| (1..ROWS).for_each(|row| cache.assign_slice((row, ..2), Tensor::new([2f32, 3.0]))));
    assert!(bytes < ROWS * WIDTH * 4, "it allocated {bytes} bytes");
    assert_eq!(cache.read().at((Step(.., 399), ..3)), Tensor::new([[1f32, 1.0, 1.0], [2.0, 3.0, 0.0]]));
    assert_eq!(before, before.zeros_like());
}

#[test]
fn narrow_dtypes_are_reduced_with_no_wide_copy() {
    let numbers = Rng::new(0).integers([1 << 12], 0..2).tile([1 << 8]).with_slice(777_777, 3);
    for dtype in [DType::U8, DType::Bool, DType::BF16] {
        let x = numbers.cast(dtype);
        let exact = x.cast(DType::F32);
        for (shape, axis) in [([1, 1 << 20], 1), ([1 << 7, 1 << 13], 0), ([1 << 13, 1 << 7], 1)] {
            let reductions: [&dyn Fn(&Tensor) -> Tensor; 3] = [&|x| x.max(axis), &|x| x.sum(axis), &|x| x.argmax(axis)];
            for reduction in reductions {
                let mut got = x.clone();
                let bytes = bytes_allocated(|| got = reduction(&x.reshape(shape)));
                assert!(bytes < 3 << 20, "reducing {dtype}{shape:?} took {bytes} bytes");
                let want = reduction(&exact.reshape(shape)).cast(DType::I64).cast(got.dtype());
                assert_eq!(got, want, "{dtype}{shape:?}");
            }
        }
        assert!(bytes_allocated(|| assert_eq!(x.top_k(3, 0).0.at(0), x.max(0))) < 3 << 20);
    }
    let bytes = numbers.cast(DType::U8).reshape([-1, 2048]);
    assert!(bytes_allocated(|| drop(bytes.cumsum(0))) <= bytes.numel());
    assert_eq!(bytes.cumsum(0).at(-1), bytes.sum(0));
}

/// A `Vec` that cannot grow would end the process.
#[test]
fn a_shape_that_memory_cannot_hold_is_refused() {
    const HUGE: usize = 1 << 50;
    let calls: [fn(&Tensor); 12] = [
        |x| drop(x.unstack(0)),
        |x| drop(x.chunk(HUGE, 0)),
        |x| drop(x.unsqueeze(1).at((.., ..0)).unstack(0)),
        |x| drop(x.reshape([HUGE, 1, 1]).at((.., ..0, ..0)).det()),
        |x| drop(x.sum(0)),
        |x| drop(x.argmax(0)),
        |x| drop(x.sort(0)),
        |x| drop(x.cumsum(0)),
        |x| drop(x.pad_edge([[1, 1]])),
        |x| drop(x.at(..2).unsqueeze(0).resize([HUGE], gradtape::Interpolation::Linear)),
        |x| drop(x.reshape([1, 1, HUGE]).avg_pool2d(1)),
        |x| drop(x.unsqueeze(1).attention(x.unsqueeze(1), x.unsqueeze(1), AttentionOptions::new())),
    ];
    for (index, call) in calls.into_iter().enumerate() {
        let panic = std::panic::catch_unwind(|| call(&Tensor::new(1f32).broadcast_to([HUGE]))).unwrap_err();
        let message = panic.downcast_ref::<String>().unwrap();
        assert!(message.contains("cannot allocate"), "call {index}: {message}");
    }
}
