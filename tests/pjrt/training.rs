//! Training steps, the trainer, replicas and memory.

#[allow(dead_code)]
#[path = "../devices/replicas.rs"]
mod replicas;

use gradtape::device::{Device, ReplicaGroup};
use gradtape::optim::{Adam, Optimizer, Sgd};
use gradtape::prelude::*;
use gradtape::train::Trainer;
use gradtape::{Result, nn};
use replicas::{Model, data, values};

use crate::{alone, empty_folder, options, start};

fn on_the_cpu(module: &dyn Module) -> Vec<Tensor> {
    values(module).iter().map(|value| value.to_device(&Device::cpu(0))).collect()
}

#[track_caller]
fn assert_close(got: &[Tensor], want: &[Tensor]) {
    assert_eq!(got.len(), want.len());
    got.iter().zip(want).for_each(|(got, want)| approx::assert_abs_diff_eq!(got, want, epsilon = 1e-9));
}

/// A model, an optimizer and a generator on a device, with a step that has draws and a check.
struct Job {
    model: nn::Linear,
    optimizer: Adam,
    rng: Rng,
    batch: [Tensor; 2],
}

impl Job {
    fn new(device: &Device) -> Self {
        let rng = Rng::new(0);
        let model = nn::Linear::new(30, 20, &rng);
        let batch = [rng.normal([8, 30], DType::F32), rng.integers([8], 0..20)].map(|x| x.to_device(device));
        let optimizer = Adam::new(&model, 0.01);
        [&model as &dyn Module, &optimizer, &rng].into_iter().for_each(|part| device.place(part).unwrap());
        Self { model, optimizer, rng, batch }
    }

    fn step(&self, x: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let tape = GradientTape::new();
        let loss = self.model.forward(&(x + self.rng.uniform(x.shape(), x.dtype()))).cross_entropy(labels);
        self.optimizer.step(&tape.gradient(&loss, &self.model)?);
        Ok(loss)
    }
}

#[test]
fn a_step_is_one_executable_that_donates_what_nothing_else_reads() {
    let (client, device) = start(&options("step"));
    let (here, there) = (Job::new(&Device::cpu(0)), Job::new(&device));
    let step = function(|[x, labels]| there.step(x, labels));
    let both = || {
        let before = client.statistics();
        step.call(there.batch.each_ref()).unwrap();
        here.step(&here.batch[0], &here.batch[1]).unwrap();
        let after = client.statistics();
        assert_eq!(after.executions, before.executions + 1);
        assert!(after.bytes_copied_out - before.bytes_copied_out <= 64, "only the checks' status is read");
        after.donations - before.donations
    };
    both();
    both();
    let variables = [&there.model as &dyn Module, &there.optimizer, &there.rng].map(|it| it.named_variables().len());
    let donations = both();
    // The learning rate is only read.
    assert_eq!(donations, variables.iter().sum::<usize>() - 1);

    let (held, copies) = (values(&there.model), on_the_cpu(&there.model));
    assert_eq!(both(), donations - held.len());
    assert!(held.iter().zip(&copies).all(|(held, copy)| held.to_device(&Device::cpu(0)) == *copy));
    for (got, want) in on_the_cpu(&there.model).iter().zip(&values(&here.model)) {
        approx::assert_abs_diff_eq!(got, want, epsilon = 1e-5);
    }
}

fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10
}

#[test]
fn memory_is_flat_over_ten_thousand_steps() {
    alone(&[], || {
        let (client, device) = start(&options("flat"));
        let job = Job::new(&device);
        let (step, x) = (function(|[x, labels]| job.step(x, labels)), job.batch[0].to_device(&Device::cpu(0)));
        let after = |steps: usize| {
            for _ in 0..steps {
                assert!(step.call([&x.to_device(&device), &job.batch[1]]).unwrap().item::<f32>().is_finite());
            }
            let counts = client.statistics();
            ((counts.buffers, counts.events, counts.executables), resident_bytes(), counts.bytes_in_use.unwrap_or(0))
        };
        let (early, late) = (after(1000), after(10_000));
        // A step makes some 9 kB of buffers, and a lost event alone would be 100 bytes.
        assert!(late.0 == early.0 && late.1 < early.1 + 800_000 && late.2 < early.2 + 100_000, "{early:?}, {late:?}");
    });
}

#[test]
fn running_out_of_memory_keeps_the_weights() {
    let (client, device) = start(&options("exhausted"));
    let job = Job::new(&device);
    // A sort cannot be fused away, so it needs memory for its whole operand.
    let step = function(|[x, labels, row]| {
        let table = row.unsqueeze(1) * row;
        job.step(&(x * table.sort(1).0.max(..)), labels)
    });
    // Main memory may be promised without limit, so there the table must be larger than the address space.
    let too_long = if client.statistics().bytes_in_use.is_some() { 1 << 18 } else { 1 << 24 };
    let [small, huge] = [4, too_long].map(|len| Tensor::ones([len], DType::F32).to_device(&device));
    let call = |row: &Tensor| step.call([&job.batch[0], &job.batch[1], row]);
    call(&small).unwrap();
    let before = [on_the_cpu(&job.model), on_the_cpu(&job.optimizer)];
    for _ in 0..2 {
        let error = call(&huge).unwrap_err();
        assert_eq!(error.code(), Code::ResourceExhausted, "{error}");
    }
    let inputs = [&huge.unsqueeze(1), &huge];
    let error = gradtape::run_op("Mul", &inputs, &gradtape::Attrs::new()).unwrap_err();
    assert_eq!(error.code(), Code::ResourceExhausted, "{error}");
    assert_eq!([on_the_cpu(&job.model), on_the_cpu(&job.optimizer)], before);
    call(&small).unwrap();
    assert_ne!(on_the_cpu(&job.model), before[0]);
}

/// A step that has run before, and donates, finds that other tensors have filled the device since.
#[test]
fn running_out_of_memory_later_keeps_the_weights() {
    let limited = if crate::is_cuda() { options("filled").set("memory_fraction", 0.02) } else { options("filled") };
    let (client, device) = start(&limited);
    let job = Job::new(&device);
    let step = function(|[x, labels, row]| job.step(&(x * (row.unsqueeze(1) * row).sort(1).0.max(..)), labels));
    // Main memory has no limit that a test could reach, so there the step only has to go on.
    let has_limit = client.statistics().bytes_in_use.is_some();
    let row = Tensor::ones([if has_limit { 1 << 13 } else { 1 << 4 }], DType::F32).to_device(&device);
    let call = || step.call([&job.batch[0], &job.batch[1], &row]);
    (0..3).for_each(|_| drop(call().unwrap()));
    let before = on_the_cpu(&job.model);
    if has_limit {
        let block = Tensor::ones([1 << 25], DType::F32);
        let ballast: Vec<_> = std::iter::from_fn(|| block.try_to_device(&device).ok()).collect();
        let error = call().unwrap_err();
        assert_eq!(error.code(), Code::ResourceExhausted, "{error}");
        drop(ballast);
    }
    assert_eq!(on_the_cpu(&job.model), before);
    call().unwrap();
    assert_ne!(on_the_cpu(&job.model), before);
}

#[test]
fn two_devices_end_with_the_weights_of_one() {
    let (client, device) = start(&options("replicas"));
    let group = ReplicaGroup::parallel(&client.devices()[..2]).unwrap();
    let fit = |home: &Device, group: Option<&ReplicaGroup>| {
        let model = Model::new(0);
        home.place(&model).unwrap();
        let optimizer = Adam::new(&model, 0.05);
        let trainer = Trainer::new(&model, &optimizer, |batch, _| model.loss(batch)).steps(12).clip_norm(0.5);
        group.into_iter().fold(trainer.traced().progress(false), Trainer::replicas).fit(&data(48, 12)).unwrap();
        on_the_cpu(&model)
    };
    let expected = fit(&Device::cpu(0), None);
    assert_close(&fit(&device, None), &expected);
    assert_close(&fit(&device, Some(&group)), &expected);
}

#[test]
fn a_checkpoint_moves_between_the_cpu_and_a_device() {
    let ((_, device), cpu) = (start(&options("resumed")), Device::cpu(0));
    let fit = |path: &str, legs: &[&Device]| {
        let (path, mut weights) = (empty_folder(path).join("run.safetensors"), Vec::new());
        for (leg, home) in (1..).zip(legs) {
            let model = Model::new(0);
            home.place(&model).unwrap();
            let optimizer = Sgd::new(&model, 0.1).momentum(0.9);
            let trainer = Trainer::new(&model, &optimizer, |batch, _| model.loss(batch)).traced().progress(false);
            let history = trainer.epochs(leg).checkpoint(path.as_path()).fit(&data(24, 12)).unwrap();
            assert_eq!((history.last().unwrap().steps, values(&model)[0].device()), (2 * leg, (*home).clone()));
            weights = on_the_cpu(&model);
        }
        weights
    };
    assert_close(&fit("moved", &[&cpu, &device, &cpu]), &fit("stayed", &[&cpu, &cpu, &cpu]));
}
