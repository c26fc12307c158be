//! Every row gives the same values and derivatives when it is traced, and under `vmap`.

use gradtape::function::Function;
use gradtape::prelude::*;

use crate::results::{assert_close, in_dtype, results, weights};
use crate::table::{Case, Round, for_each_case};

/// These show each example to a closure of the user's, which is their purpose.
const SHOWS_EACH_EXAMPLE: [&str; 2] = ["Inspect", "InspectGradient"];

fn traced(inputs: &[Tensor], body: impl Fn(&[Tensor]) -> Vec<Tensor>) -> Case {
    let function = Function::trace(&inputs.iter().map(|x| x.spec().clone()).collect::<Vec<_>>(), body).unwrap();
    let call = move |inputs: &[Tensor]| function.call(&inputs.iter().collect::<Vec<_>>()).unwrap();
    Case { inputs: inputs.to_vec(), function: std::sync::Arc::new(call) }
}

#[test]
fn a_trace_equals_eager_code_with_the_tape_inside_or_outside() {
    for_each_case(&[Round::Small, Round::Lowest, Round::Empty], |_, case, _| {
        for inputs in [case.inputs.clone(), in_dtype(&case.inputs, DType::BF16)] {
            let want = results(case, &inputs, 2, &mut weights);
            assert_close(&results(&traced(&inputs, &*case.function), &inputs, 2, &mut weights), &want, 0.0);
            let whole = traced(&inputs, |inputs| results(case, inputs, 2, &mut weights));
            assert_close(&(whole.function)(&inputs), &want, 1e-12);
        }
    });
}

#[test]
fn a_map_equals_a_loop_and_needs_none_whichever_inputs_vary() {
    for_each_case(&[Round::Small, Round::Lowest, Round::Empty], |row, case, _| {
        if row.uses_state {
            return;
        }
        let count = case.inputs.len();
        let choices = (0..count).map(|index| vec![index]).chain((count > 1).then(|| (0..count).collect()));
        for varied in choices {
            let evaluate = |example: Vec<Tensor>| {
                let mut inputs = case.inputs.clone();
                varied.iter().zip(example).for_each(|(&index, x)| inputs[index] = x);
                results(case, &inputs, 2, &mut weights)
            };
            // These stay within the op's domain.
            let other = |x: &Tensor| if x.dtype().is_float() { x * 1.001 } else { x.flip(Vec::from_iter(0..x.rank())) };
            let first: Vec<_> = varied.iter().map(|&index| case.inputs[index].clone()).collect();
            let second: Vec<_> = first.iter().map(other).collect();
            let stacked =
                |a: &[Tensor], b: &[Tensor]| a.iter().zip(b).map(|(a, b)| Tensor::stack(&[a, b], 0)).collect();
            let (batch, want): (Vec<_>, Vec<_>) =
                (stacked(&first, &second), stacked(&evaluate(first), &evaluate(second)));
            assert_close(&vmap(batch.clone(), evaluate).unwrap(), &want, 1e-9);

            let specs: Vec<_> = batch.iter().map(|x| x.spec().clone()).collect();
            let mapped = Function::trace(&specs, |batch| vmap(batch.to_vec(), evaluate)).unwrap();
            let looped = mapped.graph().nodes().iter().filter_map(|node| node.attrs().object::<Function>("body"));
            let mut looped: Vec<_> =
                looped.flat_map(|body| body.graph().nodes()).map(|node| node.op().name()).collect();
            looped.retain(|name| !SHOWS_EACH_EXAMPLE.contains(name));
            assert!(looped.is_empty(), "{looped:?} run in a loop when inputs {varied:?} vary");
        }
    });
}
