//! Under `vmap`, what the examples share is not repeated for each, and neither is its gradient.

use gradtape::function::Function;
use gradtape::prelude::*;
use gradtape::testing::bytes_allocated;
use gradtape::{CrossEntropyOptions, Result, run_op};

use crate::{assert_all_close, assert_close, normal, op_names};

const EXAMPLES: usize = 100;
const ROWS: usize = 1000;

type Use = fn(&Tensor, Tensor) -> Tensor;

/// Each with the shared operand's shape. An example is an index below 100.
const USES: &[(&str, &[usize], Use)] = &[
    ("gather of a scalar", &[ROWS], |table, i| table.gather(i, 0)),
    ("gather", &[ROWS], |table, i| table.gather(i.unsqueeze(0), 0)),
    ("gather along rows", &[2, ROWS], |table, i| table.gather(i.broadcast_to([2, 1]), 1)),
    ("take", &[ROWS, 2], |table, i| table.take(i, 0)),
    ("take along rows", &[2, ROWS], |table, i| table.take(i, 1)),
    ("labels", &[2, ROWS], |logits, i| {
        logits.cross_entropy_with(i.broadcast_to([2]), CrossEntropyOptions::new().label_smoothing(0.1))
    }),
    ("keys", &[1, 2, 8, 64], |keys, i| {
        let query = (i.cast(DType::F64) / 99.0).broadcast_to([1, 2, 2, 64]);
        query.attention(keys, keys.at((.., .., .., ..2)), AttentionOptions::new().causal_offset(3))
    }),
    ("matrix", &[50, 50], |a, i| a.solve(i.cast(DType::F64).broadcast_to([50]) / 99.0).unwrap()),
    ("image", &[1, 1, 32, 32], |image, i| {
        image.conv2d((i.cast(DType::F64) / 99.0).broadcast_to([1, 1, 2, 2]), None, ConvOptions::new().stride(16))
    }),
];

#[test]
fn the_gradient_of_a_shared_operand_is_made_once() -> Result<()> {
    let ids = Rng::new(0).integers([EXAMPLES], 0..100);
    for &(name, shape, using) in USES {
        let shared = Rng::new(1).normal(shape, DType::F64);
        let looped = |x: &Tensor| Tensor::stack(&Vec::from_iter(ids.unstack(0).into_iter().map(|i| using(x, i))), 0);
        let mapped = Function::trace(&[shared.spec().clone(), ids.spec().clone()], |given| {
            let (tape, shared) = (GradientTape::new(), &given[0]);
            tape.watch(shared);
            let y = vmap(given[1].clone(), |i| using(shared, i))?;
            Result::Ok([tape.gradient(&y, shared)?, y])
        })?;
        assert_all_close(&mapped.call(&[&shared, &ids])?, &[grad(&shared, looped)?, looped(&shared)]);
        for node in mapped.graph().nodes() {
            let sizes =
                node.outputs().map(|value| mapped.graph().shape(value).into_iter().flatten().product::<usize>());
            assert!(sizes.max() < Some(EXAMPLES * shared.numel() / 2), "{name}: {:?} repeats it", node.op());
        }
    }
    Ok(())
}

#[test]
fn many_lookups_in_a_large_table_take_the_memory_of_the_batched_form() {
    let (table, ids) = (normal(0, [16_000]), Rng::new(0).integers([16_000, 1], 0..16_000));
    let bytes = |lookup: &dyn Fn(&Tensor) -> Tensor| bytes_allocated(|| drop(grad(&table, lookup).unwrap()));
    let mapped = bytes(&|table| vmap(ids.clone(), |i| table.gather(i, 0)).unwrap());
    let batched = bytes(&|table| table.gather(ids.flatten(..), 0));
    assert!(mapped <= 2 * batched, "{mapped} bytes, against {batched}");
}

#[test]
fn a_bad_index_or_label_of_one_example_is_still_an_error() {
    let (table, ids) = (normal(0, [2, 3]), Tensor::new([0i64, 3]));
    let both = (table.clone(), ids.clone());
    assert_eq!(vmap(both, |(row, i)| row.try_take(i, 0)).unwrap_err().code(), Code::OutOfRange);
    assert_eq!(vmap(ids.clone(), |i| table.at(0).try_gather(i, 0)).unwrap_err().code(), Code::OutOfRange);
    assert_eq!(vmap(ids, |i| table.at(0).cross_entropy(i)).unwrap_err().code(), Code::InvalidArgument);
}

#[test]
fn random_ops_draw_from_a_batch_of_streams_as_a_loop_would() -> Result<()> {
    let shaped = gradtape::Attrs::new().with("shape", vec![3usize, 1]);
    let draws = |(stream, p): (Tensor, Tensor)| -> Result<Vec<Tensor>> {
        let draws = [
            run_op("RandomBits", &[&stream], &shaped)?,
            run_op("RandomUniform", &[&stream], &shaped.clone().with("dtype", DType::F32))?,
            run_op("RandomNormal", &[&stream], &shaped.clone().with("dtype", DType::F64))?,
            run_op("RandomIntegers", &[&stream], &shaped.clone().with("low", -5).with("high", 50))?,
            run_op("RandomBernoulli", &[&stream, &p], &shaped)?,
            run_op("RandomCategorical", &[&stream, &(normal(0, [6, 5]) * &p)], &Default::default())?,
        ];
        Ok(draws.concat().iter().map(|draw| draw.cast(DType::F64)).collect())
    };
    let (streams, ps) = (Rng::new(0).integers([4, 2], 0..1000), Tensor::new([0.1, 0.4, 0.6, 0.9]));
    type Varying<'a> = &'a dyn Fn((Tensor, Tensor)) -> Result<Vec<Tensor>>;
    let bodies: [Varying; 3] = [&draws, &|(s, _)| draws((s, ps.at(1))), &|(_, p)| draws((streams.at(1), p))];
    for body in bodies {
        let mapped = Function::trace(&[streams.spec().clone(), ps.spec().clone()], |x| {
            vmap((x[0].clone(), x[1].clone()), body)
        })?;
        assert!(!op_names(mapped.graph()).contains(&"Scan"));
        let got = mapped.call(&[&streams, &ps])?;
        for example in 0..4 {
            let want = body((streams.at(example), ps.at(example)))?;
            got.iter().zip(&want).for_each(|(got, want)| assert_close(&got.at(example), want));
        }
    }
    Ok(())
}
