//! Training as WebAssembly, where there is no thread, clock or process. `.ci/platforms` builds it and runs it in Node.

use gradtape::data::{Loader, TensorDataset};
use gradtape::function::scan;
use gradtape::io::{EventWriter, fs};
use gradtape::nn::{Conv2d, Dropout, Flatten, Linear, Sequential};
use gradtape::optim::Adam;
use gradtape::prelude::*;
use gradtape::train::{EpochReport, Loss, TensorBoard, Trainer, accuracy};
use gradtape::{Profiler, Result, with_thread_count};

#[link(wasm_import_module = "host")]
unsafe extern "C" {
    fn print(text: *const u8, len: usize);
}

fn say(text: &str) {
    // SAFETY: the host only reads these bytes.
    unsafe { print(text.as_ptr(), text.len()) }
}

/// Traps if a check fails.
#[unsafe(no_mangle)]
pub extern "C" fn run() {
    std::panic::set_hook(Box::new(|panic| say(&panic.to_string())));
    training_learns_resumes_and_logs().unwrap();
    what_would_use_threads_or_a_clock_runs_without().unwrap();
}

/// Learns which half of a picture is brighter.
fn train(seed: u64, steps: usize, checkpoint: &str) -> Result<(Vec<EpochReport>, Vec<Tensor>)> {
    let pictures = Rng::new(100).normal([128, 1, 4, 4], DType::F32);
    let labels = pictures.reshape([128, 2, 8]).sum(2).argmax(1);
    let data = Loader::new(TensorDataset::new([pictures, labels])?, 16).shuffle(1);
    let rng = Rng::new(seed);
    let features = Sequential::new().layer(Conv2d::new(1, 4, 3, ConvOptions::new(), &rng)).function(Tensor::tanh);
    let model = features.layer(Flatten).layer(Dropout::new(0.1)).layer(Linear::new(16, 2, &rng));
    let optimizer = Adam::new(&model, 0.03);
    let trainer = Trainer::new(&model, &optimizer, |[x, labels], mode| {
        let logits = model.forward(x, mode);
        Loss::new(logits.cross_entropy(labels)).metric("accuracy", accuracy(&logits, labels))
    });
    let trainer = trainer.traced().steps(steps).validate(&data).checkpoint(checkpoint);
    let history = trainer.callback(TensorBoard::create("mem://runs/trainer")?).fit(&data)?;
    Ok((history, model.named_variables().iter().map(|(_, variable)| variable.read()).collect()))
}

fn training_learns_resumes_and_logs() -> Result<()> {
    let unbroken = train(0, 48, "mem://unbroken")?;
    train(0, 21, "mem://broken")?;
    assert_eq!(train(1, 48, "mem://broken")?, unbroken);
    let accuracy = unbroken.0[5].validation.as_ref().unwrap()["accuracy"];
    say(&format!("accuracy {accuracy:.3}"));
    assert!(accuracy > 0.9);

    EventWriter::create("mem://runs/own")?.scalar("accuracy", accuracy, 48)?;
    let events = fs::read(format!("mem://runs/own/{}", fs::list("mem://runs/own")?[0]))?;
    assert!(events.windows(8).any(|bytes| bytes == b"accuracy"));
    Ok(())
}

fn what_would_use_threads_or_a_clock_runs_without() -> Result<()> {
    let (profiler, x) = (Profiler::new(), Tensor::new([1.0, 2.0]));
    let slope = with_thread_count(4, || grad(&x, |x| par_map(0..3, |_| x.square()).into_iter().sum::<Tensor>()))?;
    assert_eq!(slope, Tensor::new([6.0, 12.0]));
    assert!(profiler.finish().rows().iter().any(|row| row.op == "Square"));

    let large = with_thread_count(4, || Tensor::ones([1 << 18], DType::F32).square().sum(..));
    assert_eq!(large, Tensor::new(262_144f32));
    let product = function(|[xs]| grad(xs, |xs| Result::Ok(scan(Tensor::new(1.0), xs.clone(), |p, x| (p * x, ()))?.0)));
    assert_eq!(product.call([&x])?, Tensor::new([2.0, 1.0]));
    assert_eq!(x.diag_embed(0).svdvals()?, Tensor::new([2.0, 1.0]));
    Ok(())
}
