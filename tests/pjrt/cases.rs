//! The conformance cases on the plug-in. `tests/conformance/README.md` describes them.
//!
//! `GRADTAPE_SAMPLE` picks some: a number `n` for every `n`th, or names of functions with commas between.

use std::env;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gradtape::Result;
use gradtape::device::Device;
use gradtape::function::Function;
use gradtape::prelude::*;
use rayon::prelude::*;

use crate::arguments::Arguments;
use crate::case::{Case, Tensors, read_all, refused_by_a_trace};
use crate::derivatives::{self, pull, push};
use crate::ways::Way;
use crate::{Outcome, bindings, options, start};

/// What the name of an op that may run on the host has in it.
const FACTORISATIONS: [&str; 5] = ["Lu", "Qr", "Eigh", "Eigvalsh", "Svd"];

#[test]
fn conformance() {
    let ((client, device), cases) = (start(&options("conformance")), sample());
    // Panics are expected of some cases, and are reported with the id for the rest. Other tests' are still shown.
    let show = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if rayon::current_thread_index().is_none() {
            show(panic);
        }
    }));
    let failures: Vec<_> = cases.par_iter().with_max_len(1).filter_map(|case| run(case, &device).err()).collect();
    failures.iter().for_each(|failure| println!("{failure}"));
    let (on_host, total) = (client.host_ops(), cases.len());
    println!("ops that ran on the host: {on_host:?}");
    println!("conformance: {} of {total} cases pass", total - failures.len());
    assert!(total > 0 && failures.is_empty());
    let computed = cases.iter().flatten().filter(|case| !case.must_fail && !case.needs_values()).count();
    assert!(client.statistics().executions >= computed, "the cases did not run on the plug-in");
    let is_factorisation = |op: &&str| FACTORISATIONS.iter().any(|name| op.contains(name));
    assert!(on_host.iter().all(is_factorisation), "only factorisations may run on the host");
}

/// Each op of these, and of their derivatives, is a program of its own, so a few must do.
#[test]
fn eager_ops_and_tapes_agree_with_the_cases() {
    let (_, device) = start(&options("eager"));
    let cases: Vec<_> = read_all().into_iter().flatten().filter(|case| !case.must_fail).collect();
    for case in cases.iter().step_by(cases.len().div_ceil(6)) {
        let scope = device.scope();
        let inputs: Vec<_> = case.inputs.iter().map(|x| x.to_device(&device)).collect();
        let function =
            |inputs: &[Tensor]| bindings::find(&case.function).unwrap()(&Arguments::new(inputs, &case.attrs));
        let sources: Tensors = inputs.iter().map(|x| x.dtype().is_float().then(|| x.clone())).collect();
        let outputs = || Ok(function(&inputs)?.into_iter().map(Some).collect());
        let mut fields = vec![("outputs", outputs().unwrap())];
        if case.has("vjp") {
            fields.push(("vjp", pull(&sources, case.field("seeds").unwrap(), &outputs).unwrap()));
        }
        drop(scope);
        compare(case, Way::F64, fields).unwrap_or_else(|failure| panic!("{}: {failure}", case.id));
    }
}

fn sample() -> Vec<Outcome<Case>> {
    let (cases, sample) = (read_all().into_iter(), env::var("GRADTAPE_SAMPLE").unwrap_or_else(|_| "1".into()));
    let is_named = |case: &Case| sample.split(',').any(|name| name == case.function);
    match sample.parse() {
        Ok(step) => cases.step_by(step).collect(),
        Err(_) => cases.filter(|case| case.as_ref().map_or(true, is_named)).collect(),
    }
}

fn run(case: &Outcome<Case>, device: &Device) -> Outcome {
    let case = case.as_ref()?;
    for way in [Way::F64, Way::F32] {
        caught(|| check(case, way, device)).flatten().map_err(|failure| format!("{}, {way:?}: {failure}", case.id))?;
    }
    Ok(())
}

fn caught<T>(body: impl FnOnce() -> T) -> Outcome<T> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|panic| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(panic) => panic.downcast_ref::<&str>().copied().unwrap_or_default().to_owned(),
    })
}

/// Compiles the values and all the derivatives of a case as one function, whose arguments are its inputs, seeds and
/// tangents.
fn check(case: &Case, way: Way, device: &Device) -> Outcome {
    let binding = bindings::find(&case.function).ok_or_else(|| format!("unknown function {}", case.function))?;
    let on_the_cpu = Arguments::new(&case.inputs, &case.attrs);
    let finished = caught(|| binding(&on_the_cpu).is_ok()).unwrap_or(false);
    on_the_cpu.understood(finished)?;

    let [seeds, tangents] = ["seeds", "tangents"].map(|name| case.field(name).cloned().unwrap_or_default());
    let given = case.inputs.iter().chain(seeds.iter().flatten()).chain(tangents.iter().flatten());
    let arguments: Vec<_> = given.map(|x| way.prepare(x).to_device(device)).collect();
    let specs: Vec<_> = arguments.iter().map(|x| x.spec().clone()).collect();
    let mut traced = Vec::new();
    let everything = |symbols: &[Tensor]| -> Result<Vec<Tensor>> {
        let (inputs, rest) = symbols.split_at(case.inputs.len());
        let mut rest = rest.iter().cloned();
        let [seeds, tangents] = [&seeds, &tangents].map(|like| refilled(like, &mut rest));
        traced = fields(case, inputs, &seeds, &tangents, &|inputs| binding(&Arguments::new(inputs, &case.attrs)))?;
        Ok(traced.iter().flat_map(|(_, tensors)| tensors).flatten().cloned().collect())
    };
    let outcome = caught(|| {
        let function = Function::trace(&specs, everything)?;
        let _scope = device.scope();
        function.call(&arguments.iter().collect::<Vec<_>>())
    });
    let outcome = outcome.and_then(|outcome: Result<_>| outcome.map_err(|error| error.to_string()));
    if case.needs_values() {
        return refused_by_a_trace(outcome);
    }
    match (outcome, case.must_fail) {
        (Ok(_), true) => Err("error: the call succeeded".into()),
        // Our own messages begin with the op and its inputs. Any other failure is a bug rather than a refusal.
        (Err(message), true) if message.contains("): ") && !message.contains("compiling") => Ok(()),
        (Err(message), _) => Err(message),
        (Ok(results), false) => {
            let mut results = results.into_iter();
            compare(case, way, traced.iter().map(|(name, like)| (*name, refilled(like, &mut results))).collect())
        }
    }
}

/// What we compute for each field that a case has. `hvp` comes by reverse and then by forward mode over reverse.
fn fields(
    case: &Case,
    inputs: &[Tensor],
    seeds: &Tensors,
    tangents: &Tensors,
    function: derivatives::Function,
) -> Result<Vec<(&'static str, Tensors)>> {
    let sources: Tensors = inputs.iter().map(|x| x.dtype().is_float().then(|| x.clone())).collect();
    let outputs = || Ok(function(inputs)?.into_iter().map(Some).collect());
    let vjp = || pull(&sources, seeds, &outputs);
    let mut fields = vec![("outputs", outputs()?)];
    if case.has("vjp") {
        fields.push(("vjp", vjp()?));
    }
    if case.has("jvp") {
        fields.push(("jvp", push(&sources, tangents, &outputs)?));
    }
    if case.has("hvp") {
        fields.extend([("hvp", pull(&sources, tangents, &vjp)?), ("hvp", push(&sources, tangents, &vjp)?)]);
    }
    Ok(fields)
}

/// The next of `values` in each place where `like` has a tensor.
fn refilled(like: &Tensors, values: &mut impl Iterator<Item = Tensor>) -> Tensors {
    like.iter().map(|tensor| tensor.as_ref().and_then(|_| values.next())).collect()
}

fn compare(case: &Case, way: Way, fields: Vec<(&str, Tensors)>) -> Outcome {
    fields.into_iter().try_for_each(|(name, tensors)| {
        let got: Tensors = tensors.into_iter().map(|x| x.map(|x| x.to_device(&Device::cpu(0)))).collect();
        way.compare(name, &got, case.field(name)?)
    })
}
