//! Saving a function, and running it without its source.

use std::path::PathBuf;
use std::process::Command;

use gradtape::Result;
use gradtape::function::{Function, Graph, cond, scan, while_loop};
use gradtape::io::{Metadata, TensorFile, read_npy, write_npy, write_safetensors};
use gradtape::prelude::*;

use crate::{assert_all_close, assert_mentions, normal};

pub fn path(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("function-{name}"))
}

/// A step with state, random draws, a constant, a cut, and every kind of control flow with its gradient.
fn step() -> Result<Function> {
    let (w, rng) = (Variable::new(normal(0, [3])).named("w"), Rng::new(1));
    let step = function(|[xs]| {
        let tape = GradientTape::new();
        let (h, ()) = scan(normal(2, [3]), xs.dropout(0.2, &rng), |h, x| ((h * &w + x).tanh(), ()))?;
        let h = while_loop(h, |h| h.abs().sum(..).lt(5.0), |h| h * 2.0)?;
        let h = cond(&h.sum(..).gt(0.0), || h.pad([[1, 0]], f64::NEG_INFINITY).max(..), || h.sum(..))?;
        let loss = h * no_grad(|| xs.sum(..));
        w.assign_sub(tape.gradient(&loss, &w)? * 0.01);
        Result::Ok(loss)
    });
    step.trace([&normal(3, [4, 3])])
}

fn three_steps(step: &Function) -> Result<Tensor> {
    Ok(Tensor::stack(&(0..3).map(|seed| step.call(&[&normal(seed, [4, 3])])).collect::<Result<Vec<_>>>()?.concat(), 0))
}

#[test]
fn another_process_runs_a_saved_function() -> Result<()> {
    const CHILD: &str = "GRADTAPE_TEST_LOADS_FUNCTION";
    if std::env::var_os(CHILD).is_some() {
        return write_npy(path("losses.npy"), &three_steps(&Function::load(path("step"))?)?);
    }
    let step = step()?;
    step.save(path("step"))?;
    let child = Command::new(std::env::current_exe()?).arg("another_process_runs").env(CHILD, "1").output()?;
    assert!(child.status.success(), "{}", String::from_utf8_lossy(&child.stdout));
    assert_eq!(read_npy(path("losses.npy"))?, three_steps(&step)?);
    Ok(std::fs::remove_file(path("losses.npy"))?)
}

#[test]
fn a_loaded_function_keeps_its_gradients_variables_and_shapes() -> Result<()> {
    let (step, xs) = (step()?, normal(5, [4, 3]));
    step.save(path("kept"))?;
    let loaded = Function::load(path("kept"))?;
    let slope = |f: &Function| grad(&xs, |xs| f.call(&[xs]).map(|mut all| all.remove(0)));
    assert_all_close(&[slope(&loaded)?], &[slope(&step)?]);
    let states =
        |f: &Function| f.variables().iter().map(|it| (it.name(), it.is_trainable(), it.read())).collect::<Vec<_>>();
    assert_eq!(states(&loaded), states(&step));
    assert_mentions(loaded.call(&[&normal(0, [5, 3])]).unwrap_err(), &["f64[5, 3]", "f64[4, 3]"]);

    let open = crate::graphs::layer(&Variable::new(normal(0, [3, 2])))?;
    open.save(path("open"))?;
    assert_eq!(Function::load(path("open"))?.call(&[&xs])?, open.call(&[&xs])?);
    Ok(())
}

#[test]
fn a_damaged_file_is_an_error() -> Result<()> {
    let (layer, x) = (crate::graphs::layer(&Variable::new(normal(0, [3, 2])))?, normal(1, [2, 3]));
    layer.save(path("whole"))?;
    let (bytes, want) = (std::fs::read(path("whole"))?, layer.call(&[&x])?);
    for at in (0..bytes.len()).step_by(3) {
        std::fs::write(path("damaged"), &bytes[..at])?;
        assert!(Function::load(path("damaged")).is_err(), "cut at {at}");
        std::fs::write(path("damaged"), [&bytes[..at], &[bytes[at] ^ 1], &bytes[at + 1..]].concat())?;
        // The header has padding and names that mean nothing.
        assert!(Function::load(path("damaged")).is_err() || Function::load(path("damaged"))?.call(&[&x])? == want);
    }
    Ok(())
}

#[test]
fn a_file_that_holds_no_sound_function_says_why() -> Result<()> {
    crate::graphs::layer(&Variable::new(normal(0, [3, 2])))?.save(path("sound"))?;
    let file = TensorFile::open(path("sound"))?;
    let text = String::from_utf8(file.read("graph")?.to_vec()).unwrap();
    let refusal = |from: &str, to: &str, metadata: &Metadata| {
        assert!(text.contains(from));
        let tensors = [("graph", Tensor::from(text.replace(from, to).into_bytes())), ("0", file.read("0").unwrap())];
        write_safetensors(path("unsound"), tensors, metadata).unwrap();
        Function::load(path("unsound")).unwrap_err()
    };
    let newer = Metadata::from([("gradtape.function".into(), "4".into())]);
    assert_mentions(refusal("", "", &newer), &["function-unsound", "version 4"]);
    assert_mentions(refusal("", "", &Metadata::new()), &["no function"]);
    assert_eq!(refusal("Tanh", "Unheard", file.metadata()).code(), Code::NotFound);
    for (from, to) in [("[0,2]", "[0,9]"), ("[null,3]", "[null,4]"), ("false", "7"), ("steps", "stops")] {
        assert_eq!(refusal(from, to, file.metadata()).code(), Code::DataLoss, "{to}");
    }
    Ok(())
}

#[test]
fn rust_code_cannot_be_saved() -> Result<()> {
    let f = function(|[x]| custom_gradient([x], |[x]| x.round(), |b| [b.upstream(0).clone()]));
    assert_mentions(
        f.trace([&Tensor::new(1.0)])?.save(path("code")).unwrap_err(),
        &["CustomGradient", "cannot be saved"],
    );
    Ok(())
}

#[test]
fn a_variable_that_a_graph_holds_twice_is_loaded_as_one() -> Result<()> {
    let total = Variable::buffer(Tensor::new(0.0));
    let count = Function::trace(&[], |_| (total.assign_add(1.0), total.read()).1)?;
    let mut graph = Graph::new();
    let outputs = [graph.call(&count, &[])?, graph.call(&count, &[])?].concat();
    graph.finish(&outputs)?.save(path("twice"))?;
    let loaded = Function::load(path("twice"))?;
    assert_eq!(loaded.call(&[])?, [1.0, 2.0].map(Tensor::new));
    assert!(matches!(loaded.variables(), [only] if only.is_buffer()));
    Ok(())
}
