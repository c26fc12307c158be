//! Saving, loading and resuming.

use gradtape::io::{LoadOptions, Metadata, TensorFile, fs, write_safetensors};
use gradtape::nn::{LayerNorm, Linear, Sequential};
use gradtape::prelude::*;
use gradtape::train::{Autosave, Checkpoint, EarlyStopping};

use crate::job::Job;
use crate::{assert_says, mock, put, values};

fn stored_names(path: &str) -> Vec<String> {
    TensorFile::open(path).unwrap().entries().iter().map(|entry| entry.name().to_owned()).collect()
}

#[test]
fn a_run_that_is_stopped_anywhere_and_resumed_ends_the_same() {
    let finish = |job: &Job, path: &str, stop_at: usize| {
        let average = job.model.deep_copy();
        let trainer = job.trainer().epochs(3).checkpoint(path).with_state("average", &average).on_step(|run, _| {
            average.blend_toward(&job.model, 0.1);
            if run.steps() == stop_at {
                run.stop()
            }
        });
        // The worst epoch counts as the best, so that the kept weights are old ones.
        let rule = EarlyStopping::new(5).maximize("loss").restore_best(true);
        let history = trainer.early_stopping(rule).fit(&job.data).unwrap();
        (history, job.state(), values(&average), fs::read(path).unwrap())
    };
    let unbroken = finish(&Job::new(0), "mem://unbroken", 0);
    for stop_at in [1, 4, 6, 12, 13] {
        let path = format!("mem://stopped/{stop_at}");
        finish(&Job::new(0), &path, stop_at);
        assert!(finish(&Job::new(1), &path, 0) == unbroken, "after stopping at {stop_at}");
    }
}

#[test]
fn a_limit_on_steps_can_be_raised_later() {
    let (short, longer, unbroken) = (Job::new(0), Job::new(1), Job::new(0));
    let history = short.trainer().steps(6).checkpoint("mem://raised").fit(&short.data).unwrap();
    assert_eq!(longer.trainer().steps(6).checkpoint("mem://raised").fit(&longer.data).unwrap(), history);
    let history = longer.trainer().steps(9).checkpoint("mem://raised").fit(&longer.data).unwrap();
    assert_eq!(history, unbroken.trainer().steps(9).fit(&unbroken.data).unwrap());
    assert_eq!(longer.state(), unbroken.state());
}

#[test]
fn a_trainer_never_writes_over_what_it_cannot_resume() {
    let job = Job::new(0);
    job.trainer().steps(2).checkpoint("mem://partway").fit(&job.data).unwrap();
    Checkpoint::new(&job.model).save("mem://weights").unwrap();
    let saved = fs::read("mem://partway").unwrap();
    let cases = [
        ("mem://partway", "is now 29 examples in 4 batches of 8, shuffled by seed 2"),
        ("mem://weights", "no trainer saved it"),
        (put("mem://cut", &saved[..saved.len() - 1]), "mem://cut"),
    ];
    for (path, reason) in cases {
        let (job, before) = (Job::new(1), fs::read(path).unwrap());
        assert_says(job.trainer().checkpoint(path).fit(&job.data.clone().shuffle(2)).unwrap_err(), &[path, reason]);
        assert_eq!((job.state(), fs::read(path).unwrap()), (Job::new(1).state(), before));
    }
}

#[test]
fn a_truncated_or_corrupt_checkpoint_changes_nothing() {
    let (model, other) = (Job::new(0).model, Job::new(1).model);
    Checkpoint::new(&model).save("mem://whole").unwrap();
    let (mut bytes, before) = (fs::read("mem://whole").unwrap(), values(&other));
    *bytes.last_mut().unwrap() ^= 1;
    for len in (0..bytes.len()).step_by(23).chain([bytes.len()]) {
        let error = Checkpoint::new(&other).load(put("mem://damaged", &bytes[..len])).unwrap_err();
        assert_eq!((error.code(), values(&other)), (Code::DataLoss, before.clone()), "{len} bytes: {error}");
    }
}

#[test]
fn a_full_disk_is_an_error_and_the_last_checkpoint_survives() {
    let disk = mock::Awkward::register("small");
    let (job, resumed, unbroken) = (Job::new(0), Job::new(1), Job::new(0));
    let autosave = Autosave::new("small://runs/job").every_steps(3);
    let trainer = job.trainer().epochs(2).checkpoint(autosave.clone());
    let error = trainer.on_step(|run, _| disk.set_room((run.steps() > 4).then_some(1000))).fit(&job.data).unwrap_err();
    assert_eq!(error.code(), Code::ResourceExhausted);
    assert_eq!(fs::list("small://runs").unwrap(), ["job"]);
    assert_eq!(disk.calls.lock().unwrap()[..3], ["create", "sync", "rename"]);

    disk.set_room(None);
    let mut steps = Vec::new();
    resumed.trainer().epochs(2).checkpoint(autosave).on_step(|run, _| steps.push(run.steps())).fit(&job.data).unwrap();
    unbroken.trainer().epochs(2).fit(&job.data).unwrap();
    assert_eq!((steps, resumed.state()), (vec![5, 6, 7, 8], unbroken.state()));
}

#[test]
fn a_model_loads_alone_from_a_trainers_checkpoint_or_from_plain_weights() {
    let job = Job::new(0);
    job.trainer().checkpoint("mem://trained").fit(&job.data).unwrap();
    write_safetensors("mem://plain", values(&job.model), &Metadata::new()).unwrap();
    for path in ["mem://trained", "mem://plain"] {
        let model = Job::new(1).model;
        Checkpoint::new(&model).load(path).unwrap();
        assert_eq!(values(&model), values(&job.model));
    }
}

#[test]
fn every_misfit_is_listed_at_once_and_nothing_changes() {
    let rng = Rng::new(0);
    let saved = Sequential::new().layer(Linear::new(2, 3, &rng)).layer(Linear::new(3, 3, &rng));
    Checkpoint::new(&saved).save("mem://misfit").unwrap();
    let model = Sequential::new().layer(Linear::new(4, 3, &rng)).layer(Linear::new(3, 3, &rng).without_bias());
    let (model, before) = (model.clone().layer(LayerNorm::new(3)), values(&model));
    let error = Checkpoint::new(&model).with("rng", &rng).load("mem://misfit").unwrap_err();
    assert_says(
        error,
        &["missing: 2.weight, 2.bias, rng.state", "unexpected: 1.bias", "0.weight is [3, 2] for [3, 4]"],
    );
    assert_eq!(values(&model)[..3], before);
}

#[test]
fn another_version_is_refused() {
    let model = LayerNorm::new(2);
    let metadata = Metadata::from([("gradtape.checkpoint.version".into(), "3".into())]);
    write_safetensors("mem://future", values(&model), &metadata).unwrap();
    assert_says(Checkpoint::new(&model).load("mem://future").unwrap_err(), &["version \"3\"", "reads version 1"]);
}

#[test]
fn only_what_training_changes_need_be_saved() {
    let (model, base) = (Job::new(0).model, Job::new(1).model);
    model.freeze("*").and(model.unfreeze("4.bias")).unwrap();
    Checkpoint::new(&model).trainable_only(true).save("mem://adapter").unwrap();
    assert_eq!(stored_names("mem://adapter"), ["1.num_batches_tracked", "1.running_mean", "1.running_var", "4.bias"]);

    assert_says(Checkpoint::new(&base).load("mem://adapter").unwrap_err(), &["missing: 0.weight"]);
    let lenient = LoadOptions::new().allow_missing("*.weight").allow_missing("0.*").allow_missing("1.bias");
    Checkpoint::new(&base).load_with("mem://adapter", lenient).unwrap();
    assert_eq!(values(&base).last(), values(&model).last());
    assert_ne!(values(&base)[0], values(&model)[0]);
    Checkpoint::new(&model).trainable_only(true).load("mem://adapter").unwrap();
}

#[test]
fn tied_weights_are_stored_once_and_dtypes_can_be_cast() {
    let twice = |layer: Linear| Sequential::new().layer(layer.clone()).layer(layer);
    let [model, other] = [0, 1].map(|seed| twice(Linear::new(2, 2, &Rng::new(seed)).without_bias()));
    Checkpoint::new(&model).save_as(DType::BF16).note("step", 7).save("mem://half").unwrap();
    assert_eq!(stored_names("mem://half"), ["0.weight"]);
    assert_says(Checkpoint::new(&other).load("mem://half").unwrap_err(), &["bf16", "cast"]);
    let notes = Checkpoint::new(&other).load_with("mem://half", LoadOptions::new().cast(true)).unwrap();
    assert_eq!(notes, Metadata::from([("step".into(), "7".into())]));
    assert_eq!(values(&other)[1].1, values(&model)[0].1.cast(DType::BF16).cast(DType::F32));
}
