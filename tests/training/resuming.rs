//! The ways in which saving and resuming could lose work.

use std::cell::{Cell, RefCell};

use gradtape::data::{Loader, TensorDataset};
use gradtape::io::{LoadOptions, Metadata, TensorFile, fs, write_safetensors};
use gradtape::nn::{BatchNorm, Linear};
use gradtape::optim::{Adam, Optimizer, RmsProp, Sgd};
use gradtape::prelude::*;
use gradtape::train::{Autosave, Checkpoint, EarlyStopping, Loss, ReduceOnPlateau, Trainer};

use crate::job::Job;
use crate::{assert_says, put, values};

fn is_finite(path: &str) -> bool {
    TensorFile::open(path).unwrap().read_all().unwrap().values().all(|it| it.check_numerics("stored").is_ok())
}

/// Two batches whose means are 0, but for the last of the second epoch, which is scaled by `spike` and shifted.
fn spiked(spike: f64) -> Loader<1> {
    let reads = std::sync::atomic::AtomicUsize::new(0);
    let data = TensorDataset::new([Tensor::new([[1f32], [-1.0], [2.0], [-2.0]])]).unwrap();
    Loader::new(data, 2).prefetch(0).map(move |[x], _| {
        [if reads.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 3 {
            x.abs() * spike + x * spike / 2
        } else {
            x
        }]
    })
}

#[test]
fn state_that_overflows_is_never_saved_over_a_good_checkpoint() {
    type Make = fn(&Linear) -> Box<dyn Optimizer>;
    let cases: [(Make, &str); 3] = [
        (|model| Box::new(Adam::new(model, 0.1)), "weight"),
        (|model| Box::new(RmsProp::new(model, 0.1)), "weight"),
        (|model| Box::new(Sgd::new(model, 1e10)), "`weight`"),
    ];
    for (index, (make, culprit)) in cases.into_iter().enumerate() {
        for (every, kept) in [(1, "step 3 is kept"), (100, "step 2 is kept")] {
            let (model, path) = (Linear::new(1, 1, &Rng::new(0)), format!("mem://overflow/{index}/{every}"));
            let optimizer = make(&model);
            let loss = |[x]: &[Tensor; 1], _: Mode| model.forward(x).mean(..);
            let trainer = Trainer::new(&model, &*optimizer, loss).epochs(2).progress(false);
            let error = trainer.checkpoint(Autosave::new(&path).every_steps(every)).fit(&spiked(1e30)).unwrap_err();
            assert_says(error, &["by step 4", culprit, kept]);
            assert!(is_finite(&path));
        }
    }
}

#[test]
fn a_buffer_that_overflows_is_an_error_with_no_checkpoint_too() {
    let model = BatchNorm::new(1);
    let optimizer = Sgd::new(&model, 0.1);
    let loss = |[x]: &[Tensor; 1], mode: Mode| {
        model.running_var.assign_add(x.square().sum(0));
        model.forward(&x.tanh(), mode).mean(..)
    };
    let error = Trainer::new(&model, &optimizer, loss).epochs(2).progress(false).fit(&spiked(1e30)).unwrap_err();
    assert_says(&error, &["by step 4", "`running_var` has 1"]);
    assert!(!error.message().contains(".rs"), "{error}");
}

#[test]
fn a_mask_of_infinities_may_stay_but_not_turn_to_nan() {
    let (job, mask) = (Job::new(0), BatchNorm::new(1));
    mask.running_mean.assign(f64::NEG_INFINITY);
    let trainer = || job.trainer().with_state("mask", &mask).checkpoint("mem://masked");
    trainer().fit(&job.data).unwrap();
    let spoilt = trainer().epochs(2).on_epoch(|_, _| mask.running_mean.assign(f64::NAN)).fit(&job.data);
    assert_says(spoilt.unwrap_err(), &["mask.running_mean", "NaN", "step 4 is kept"]);
}

#[test]
fn a_layer_that_is_trained_and_then_frozen_stays_in_the_checkpoint() {
    let fit = |job: &Job, epochs| {
        let autosave = Autosave::new("mem://frozen-later").trainable_only(true);
        job.trainer().epochs(epochs).checkpoint(autosave).fit(&job.data).unwrap()
    };
    let first = Job::new(0);
    fit(&first, 1);
    for epochs in [2, 3, 4] {
        let job = Job::new(1);
        job.model.freeze("0").unwrap();
        fit(&job, epochs);
        assert_eq!(values(&job.model)[..2], values(&first.model)[..2]);
    }
}

#[test]
fn so_does_one_that_is_thawed_and_frozen_again_between_saves() {
    let run = |epochs| {
        let job = Job::new(0);
        job.model.freeze("0").and(job.model.freeze("4.bias")).unwrap();
        let autosave = Autosave::new("mem://thawed").trainable_only(true);
        let thaw = |steps| if steps == 1 { job.model.unfreeze("0") } else { job.model.freeze("0") }.map(drop);
        job.trainer().epochs(epochs).checkpoint(autosave).on_step(|run, _| thaw(run.steps())).fit(&job.data).unwrap();
        values(&job.model)
    };
    let trained = run(1);
    assert_ne!(trained[0], values(&Job::new(0).model)[0]);
    assert_eq!((&run(2)[0], &run(3)[0]), (&trained[0], &trained[0]));
    assert!(TensorFile::open("mem://thawed").unwrap().entry("4.bias").is_none());
}

#[test]
fn so_does_one_in_a_loop_written_by_hand() {
    let (trained, path) = (Job::new(0).model, "mem://by-hand");
    Checkpoint::new(&trained).trainable_only(true).save(path).unwrap();
    for seed in [1, 2] {
        let model = Job::new(seed).model;
        model.freeze("0").unwrap();
        let checkpoint = Checkpoint::new(&model).trainable_only(true);
        checkpoint.load(path).and(checkpoint.save(path)).unwrap();
        assert_eq!(values(&model), values(&trained));
    }
}

#[test]
fn training_does_not_go_on_from_other_frozen_values() {
    let autosave = Autosave::new("mem://base").trainable_only(true);
    let fit = |seed, epochs, autosave: &Autosave| {
        let job = Job::new(seed);
        job.model.freeze("0").unwrap();
        let before = job.state();
        let outcome = job.trainer().epochs(epochs).checkpoint(autosave.clone()).fit(&job.data);
        outcome.inspect_err(|_| assert_eq!(job.state(), before))
    };
    fit(0, 1, &autosave).and(fit(0, 2, &autosave)).unwrap();
    assert_says(fit(1, 3, &autosave).unwrap_err(), &["mem://base", "0.weight", "allow_other_base"]);
    fit(1, 3, &autosave.allow_other_base(true)).unwrap();

    let adapted = Job::new(2).model;
    adapted.freeze("0").unwrap();
    Checkpoint::new(&adapted).trainable_only(true).load("mem://base").unwrap();
}

/// Each epoch lowers the slope by 10. The metrics `early` and `late` are least at -20 and at -30.
fn slope_after(path: &str, epochs: usize, rule: EarlyStopping) -> gradtape::Result<f64> {
    let model = Linear { weight: Variable::new(Tensor::new([[0.0]])), bias: None };
    let (optimizer, data) = (Sgd::new(&model, 1.0), Loader::new(TensorDataset::new([Tensor::new([[10.0]])])?, 1));
    let trainer = Trainer::new(&model, &optimizer, |[x], _| {
        let loss = Loss::new(model.forward(x).mean(..));
        loss.metric("early", (&model.weight + 20.0).abs()).metric("late", (&model.weight + 30.0).abs())
    });
    trainer.epochs(epochs).validate(&data).early_stopping(rule).checkpoint(path).progress(false).fit(&data)?;
    Ok(model.weight.read().item())
}

#[test]
fn the_best_weights_are_those_of_todays_rule_or_an_error() {
    let rule = |metric| EarlyStopping::new(9).minimize(metric).restore_best(true);
    assert_eq!(slope_after("mem://best/a", 4, rule("early")), Ok(-20.0));
    assert_says(slope_after("mem://best/a", 5, rule("late")).unwrap_err(), &["`late` is 3", "kept epoch 2"]);
    assert_says(slope_after("mem://best/a", 5, rule("early").min_delta(15.0)).unwrap_err(), &["is 1", "epoch 2"]);
    assert_eq!(slope_after("mem://best/a", 5, rule("early")), Ok(-20.0));

    // The latest weights are there too.
    slope_after("mem://best/b", 3, rule("early")).unwrap();
    assert_eq!(slope_after("mem://best/b", 6, rule("late")), Ok(-30.0));
    slope_after("mem://best/c", 3, EarlyStopping::new(9)).unwrap();
    assert_says(slope_after("mem://best/c", 6, rule("early")).unwrap_err(), &["without `restore_best`"]);
    assert_eq!(slope_after("mem://best/c", 6, rule("late")), Ok(-30.0));
}

#[test]
fn the_best_weights_include_a_layer_that_was_thawed_later() {
    let run = |path: &str, epochs| {
        let (job, after_first) = (Job::new(0), RefCell::new(None));
        job.model.freeze("0").unwrap();
        let trainer = job.trainer().epochs(epochs).checkpoint(path).on_epoch(|_, _| {
            after_first.borrow_mut().get_or_insert(values(&job.model));
            job.model.unfreeze("0").map(drop)
        });
        trainer.early_stopping(EarlyStopping::new(9).min_delta(1e9).restore_best(true)).fit(&job.data).unwrap();
        (values(&job.model), after_first.take().unwrap())
    };
    let (restored, after_first) = run("mem://best/thawed", 3);
    assert_eq!(restored, after_first);
    assert_eq!(run("mem://best/thawed", 4).0, after_first);
}

#[test]
fn figures_of_training_are_not_compared_with_those_of_validation() {
    let job = Job::new(0);
    let trainer = |epochs| {
        let loss = |[x, labels]: &[Tensor; 2], mode: Mode| {
            job.model.forward(x, mode).cross_entropy(labels) + if mode.is_training() { 0.0 } else { 100.0 }
        };
        let trainer = Trainer::new(&job.model, &job.optimizer, loss).epochs(epochs).checkpoint("mem://validated");
        trainer.early_stopping(EarlyStopping::new(2)).progress(false)
    };
    trainer(1).fit(&job.data).unwrap();
    assert_eq!(trainer(5).validate(&job.data).fit(&job.data).unwrap().len(), 5);
}

#[test]
fn the_stored_rate_wins_with_a_notice_unless_it_is_overridden() {
    let resume = |rate: f64, epochs, autosave: Autosave| {
        let (job, notices) = (Job::new(0), RefCell::new(String::new()));
        job.optimizer.learning_rate().assign(rate);
        let trainer = job.trainer().epochs(epochs).checkpoint(autosave);
        trainer.on_epoch(|run, _| *notices.borrow_mut() = run.notices().concat()).fit(&job.data).unwrap();
        (job.optimizer.learning_rate().read().item::<f64>(), notices.take())
    };
    let autosave = || Autosave::new("mem://rate");
    assert_eq!([resume(0.1, 1, autosave()), resume(0.1, 2, autosave())], [(0.1, String::new()), (0.1, String::new())]);
    let (rate, notice) = resume(1e-4, 3, autosave());
    assert_eq!(rate, 0.1);
    assert_says(notice, &["0.1", "0.0001", "override_learning_rate"]);
    assert_eq!(resume(1e-4, 4, autosave().override_learning_rate(true)), (1e-4, String::new()));
}

#[test]
fn state_that_a_resumed_run_drops_gets_a_notice() {
    let (job, own, told) = (Job::new(0), Rng::new(0), Cell::new(false));
    job.trainer().with_state("own", &own).checkpoint("mem://dropped").fit(&job.data).unwrap();
    let trainer = job.trainer().epochs(2).checkpoint("mem://dropped");
    trainer.on_epoch(|run, _| told.set(run.notices()[0].contains("`own`"))).fit(&job.data).unwrap();
    assert!(told.get());
}

#[test]
fn any_flipped_bit_of_the_metadata_or_the_history_is_data_loss() {
    let model = Linear::new(1, 1, &Rng::new(0));
    let (optimizer, data) = (Sgd::new(&model, 0.1), spiked(1.0));
    let fit = |path| {
        let trainer = Trainer::new(&model, &optimizer, |[x], _| model.forward(x).square().mean(..));
        trainer.steps(3).progress(false).checkpoint(path).fit(&data)
    };
    fit("mem://flips/whole").unwrap();
    let whole = fs::read("mem://flips/whole").unwrap();
    let find = |text: &[u8]| whole.windows(text.len()).position(|window| window == text).unwrap();
    let data_start = 8 + u64::from_le_bytes(*whole.first_chunk().unwrap()) as usize;
    for at in (find(b"__metadata__")..find(b"},\"bias\"")).chain(data_start..data_start + 24) {
        let mut damaged = whole.clone();
        damaged[at] ^= 1 << (at % 7);
        let error = fit(put("mem://flips/damaged", &damaged)).unwrap_err();
        assert_eq!(error.code(), Code::DataLoss, "byte {at}: {error}");
    }
}

#[test]
fn notes_come_back_as_they_were_and_a_tool_may_add_its_own() {
    let (model, path) = (Linear::new(1, 1, &Rng::new(0)), "mem://notes");
    for (key, format) in [("epoch", "pt"), ("format", "mine")] {
        Checkpoint::new(&model).note(key, "mine").save(path).unwrap();
        let mut metadata = TensorFile::open(path).unwrap().metadata().clone();
        assert_eq!(metadata["format"], format);
        metadata.insert("licence".into(), "MIT".into());
        write_safetensors(path, values(&model), &metadata).unwrap();
        let expected = Metadata::from([(key.into(), "mine".into()), ("licence".into(), "MIT".into())]);
        assert_eq!(Checkpoint::new(&model).load(path).unwrap(), expected);
    }
}

#[test]
fn a_value_that_does_not_fit_the_dtype_is_refused_by_name() {
    let model = Linear { weight: Variable::new(Tensor::new([[f64::INFINITY, 1e5]])), bias: None };
    Checkpoint::new(&model).save_as(DType::BF16).save("mem://narrow").unwrap();
    let error = Checkpoint::new(&model).save_as(DType::F16).save("mem://narrow").unwrap_err();
    assert_says(error, &["`weight`", "1e5", "[0, 1]", "f16"]);
    let half = model.deep_copy().into_dtype(DType::F16);
    let error = Checkpoint::new(&half).load_with("mem://narrow", LoadOptions::new().cast(true)).unwrap_err();
    assert_says(error, &["out of range: weight", "f16"]);
    model.weight.assign(1e300);
    assert_says(Checkpoint::new(&model).save_as(DType::F32).save("mem://narrow").unwrap_err(), &["1e300", "f32"]);
}

#[test]
fn the_history_adds_only_its_figures_to_a_checkpoint() {
    let model = Linear::new(1, 1, &Rng::new(0));
    let (optimizer, data) =
        (Sgd::new(&model, 0.0), Loader::new(TensorDataset::new([Tensor::new([[1f32]])]).unwrap(), 1));
    let sizes = |epochs| {
        let trainer = Trainer::new(&model, &optimizer, |[x], _| model.forward(x).mean(..));
        assert_eq!(trainer.epochs(epochs).progress(false).checkpoint("mem://long").fit(&data).unwrap().len(), epochs);
        let text: usize = TensorFile::open("mem://long").unwrap().metadata().values().map(String::len).sum();
        (text, fs::read("mem://long").unwrap().len())
    };
    let (short, long) = (sizes(20), sizes(80));
    assert!(long.0 < short.0 + 10 && long.1 < short.1 + 60 * 24 + 50, "{short:?} became {long:?}");
}

#[test]
fn an_epoch_whose_validation_fails_is_not_trained_again() {
    let (job, resumed, unbroken) = (Job::new(0), Job::new(1), Job::new(0));
    let unreadable = job.data.clone().map(|_, _| Err(gradtape::Error::new(Code::NotFound, "no such file")));
    let failed = job.trainer().validate(&unreadable).checkpoint("mem://unvalidated").fit(&job.data);
    assert_says(failed.unwrap_err(), &["in validation"]);
    let trainer =
        resumed.trainer().checkpoint("mem://unvalidated").on_step(|_, _| -> () { panic!("a step was taken") });
    assert_eq!({ trainer }.fit(&job.data), unbroken.trainer().fit(&job.data));
    assert_eq!(resumed.state(), unbroken.state());
}

#[test]
fn a_layer_that_is_thawed_between_runs_joins_the_stored_state() {
    let train = |frozen_first: bool, path: &str| {
        let stage = |frozen: bool, epochs| {
            let mut job = Job::new(0);
            job.model.freeze("0").unwrap();
            if frozen_first {
                job.optimizer = Adam::new(&job.model, 0.05);
                if !frozen {
                    job.model.unfreeze("0").unwrap();
                    job.optimizer = job.optimizer.include_thawed();
                }
            } else {
                job.model.unfreeze("0").unwrap();
                job.optimizer = Adam::new(&job.model, 0.05);
                job.model.variables_matching("0").iter().for_each(|(_, it)| it.set_trainable(!frozen));
            }
            job.trainer().epochs(epochs).checkpoint(Autosave::new(path).trainable_only(true)).fit(&job.data).unwrap();
            values(&job.model)
        };
        [stage(true, 1), stage(false, 2)]
    };
    let [frozen, thawed] = train(true, "mem://thaw/late");
    assert_ne!(frozen[0], thawed[0]);
    assert_eq!([frozen, thawed], train(false, "mem://thaw/early"));
}

#[test]
fn the_rate_falls_on_a_plateau_as_in_pytorch_wherever_the_run_is_resumed() {
    // From PyTorch's `ReduceLROnPlateau(factor=0.5, patience=1, cooldown=1, min_lr=0.2)`, at a rate of 1.
    let losses = [5.0, 4.0, 4.0, 3.9999, 4.0, 4.0, 3.0, 3.0, 3.0, 3.0, 3.0, 3.0];
    let expected = [1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.2];
    for stop in 0..losses.len() {
        let mut rates = Vec::new();
        for epochs in [stop, losses.len()] {
            let (model, epoch) = (Linear::new(1, 1, &Rng::new(0)).into_dtype(DType::F64), Cell::new(rates.len()));
            let (optimizer, data) =
                (Sgd::new(&model, 1.0), Loader::new(TensorDataset::new([Tensor::new([[1.0]])]).unwrap(), 1));
            Trainer::new(&model, &optimizer, |[x], _| model.forward(x).mean(..) * 0.0 + losses[epoch.get()])
                .callback(ReduceOnPlateau::new(&optimizer, 1).factor(0.5).cooldown(1).min_rate(0.2))
                .on_epoch(|_, report| {
                    epoch.set(report.epoch);
                    rates.push(optimizer.current_rate().item::<f64>())
                })
                .epochs(epochs)
                .checkpoint(format!("mem://plateau/{stop}"))
                .progress(false)
                .fit(&data)
                .unwrap();
        }
        assert_eq!(rates, expected, "stopped after {stop}");
    }
}
