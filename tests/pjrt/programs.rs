//! Whole functions: their text, control flow, checks, and what is left to the host.

use gradtape::Profiler;
use gradtape::device::Device;
use gradtape::function::{cond, scan, while_loop};
use gradtape::pjrt::{self, Options};
use gradtape::prelude::*;

use crate::{options, start};

#[test]
fn the_text_has_the_options_and_none_of_the_users_words() {
    let (x, w) = (Tensor::ones([2, 2], DType::F32), Variable::new(Tensor::ones([2, 2], DType::F32)));
    let step = function(|[x]| x.matmul(&w).check_numerics("\"}) secret").map(|product| w.assign(product)));
    let programs = step.trace([&x]).unwrap().programs(&[x.spec().clone()]).unwrap();
    let [exact, quick] = [false, true].map(|tf32| pjrt::stablehlo(&programs[0], &Options::new().tf32(tf32)).unwrap());
    assert!(
        ["@main", "stablehlo.dot_general", "HIGHEST", "aliasing_output"].iter().all(|it| exact.contains(it)),
        "{exact}"
    );
    assert_eq!(quick, exact.replace("HIGHEST", "DEFAULT"));
    assert!(!exact.contains("secret") && !exact.contains(".rs"), "{exact}");
}

#[test]
fn control_flow_and_its_derivatives_are_one_executable() {
    let (client, device) = start(&options("control"));
    let value = |x: &Tensor| {
        let (total, running) = scan(x.at(0), x.clone(), |total, row| (total.sin() * &row, total + row))?;
        let grown = while_loop(total.abs() + 0.1, |y| y.sum(..).lt(20.0), |y| y * 1.5 + x.at(1).square())?;
        cond(&x.sum(..).gt(0.0), || grown.sum(..) * running.sum(..), || grown.max(..).exp())
    };
    let everything = function(|[x]| {
        let tape = GradientTape::new();
        tape.watch(x);
        let y = value(x)?;
        Ok([tape.gradient(&y, x)?, y])
    });
    for sign in [1.0, -1.0] {
        let x = Tensor::new([[0.5, 1.0], [0.25, -0.5], [2.0, 0.75]]) * sign;
        let (there, before) = (x.to_device(&device), client.statistics().executions);
        let results = everything.call([&there]).unwrap();
        assert_eq!(client.statistics().executions, before + 1);
        for (got, want) in results.iter().zip(everything.call([&x]).unwrap()) {
            approx::assert_relative_eq!(got.to_device(&Device::cpu(0)), want, max_relative = 1e-10);
        }
    }
}

#[test]
fn an_index_out_of_range_is_the_cpus_error_and_changes_nothing() {
    let (_, device) = start(&options("checked"));
    let messages = [Device::cpu(0), device].map(|device| {
        let w = Variable::new(Tensor::new([1.0, 2.0, 3.0]).to_device(&device));
        let step = function(|[at]| w.assign(w.read().take(at, 0) * 2.0));
        let call = |at: [i64; 3]| step.call([&Tensor::new(at).to_device(&device)]);
        call([2, 1, 0]).unwrap();
        let error = call([0, 7, 1]).unwrap_err();
        assert_eq!(w.read().to_vec::<f64>(), [6.0, 4.0, 2.0]);
        call([0, 0, 1]).unwrap();
        assert_eq!(w.read().to_vec::<f64>(), [12.0, 12.0, 8.0]);
        (error.code(), error.message().rsplit_once("): ").unwrap().1.to_owned())
    });
    assert!(messages[1].0 == messages[0].0 && messages[1].1.ends_with(&messages[0].1), "{messages:?}");
}

#[test]
fn a_factorisation_runs_on_the_host_and_the_profiler_shows_it() {
    let (_, device) = start(&options("host"));
    let (x, largest) = (Tensor::new([[3.0, 0.0], [0.0, -4.0]]), function(|[x]| Ok((x * 2.0).svdvals()?.max(..))));
    let (there, profiler) = (x.to_device(&device), Profiler::new());
    let result = largest.call([&there]).unwrap();
    let on_host: Vec<_> = profiler.finish().rows().iter().filter(|row| row.on_host > 0).map(|row| row.op).collect();
    assert_eq!((result.device(), result.item::<f64>(), on_host.len()), (device, 8.0, 1), "{on_host:?}");
}
