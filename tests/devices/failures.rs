//! Whatever fails, and whenever, no update is left half made.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::SeqCst};

use gradtape::data::{Loader, TensorDataset};
use gradtape::device::{CustomDevice, Device, DeviceCall, ReplicaGroup};
use gradtape::nn::{BatchNorm, Linear};
use gradtape::optim::{Adam, Optimizer};
use gradtape::train::{Checkpoint, Trainer};
use gradtape::{Error, Result, Spec, prelude::*};

use crate::assert_mentions;

/// Fails one op or copy, when a count runs out.
#[derive(Default)]
struct Fuse {
    left: AtomicIsize,
    stays_dead: AtomicBool,
}

struct Fused(Arc<Fuse>);

impl Fuse {
    /// Lets this many calls pass first.
    fn light(&self, calls: usize) {
        self.left.store(calls as isize + 1, SeqCst);
    }

    /// Whether it had blown.
    fn put_out(&self) -> bool {
        self.left.swap(0, SeqCst) <= 0
    }

    fn pass(&self) -> Result<()> {
        let left = self.left.fetch_sub(1, SeqCst);
        let fails = left == 1 || (left < 1 && self.stays_dead.load(SeqCst));
        if fails { Err(Error::new(Code::Unavailable, "unplugged")) } else { Ok(()) }
    }
}

impl CustomDevice for Fused {
    type Buffer = Tensor;

    fn copy_in(&self, tensor: &Tensor) -> Result<Tensor> {
        self.0.pass().map(|()| tensor.clone())
    }

    fn copy_out(&self, buffer: &Tensor, _: &Spec) -> Result<Tensor> {
        self.0.pass().map(|()| buffer.clone())
    }

    fn execute(&self, call: &DeviceCall<Tensor>) -> Result<Vec<Tensor>> {
        self.0.pass()?;
        call.run_on_cpu(&Plain)
    }
}

/// The same buffers, with copies that never fail.
struct Plain;

impl CustomDevice for Plain {
    type Buffer = Tensor;

    fn copy_in(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.clone())
    }

    fn copy_out(&self, buffer: &Tensor, _: &Spec) -> Result<Tensor> {
        Ok(buffer.clone())
    }
}

fn fused(name: &str) -> (Device, Arc<Fuse>) {
    let fuse = Arc::<Fuse>::default();
    (Device::register(name, Fused(fuse.clone())).unwrap(), fuse)
}

struct Net {
    linear: Linear,
    norm: BatchNorm,
    rng: Rng,
}
module!(Net { linear, norm, rng });

impl Net {
    fn new(seed: u64) -> Self {
        Self { linear: Linear::new(2, 2, &Rng::new(seed)), norm: BatchNorm::new(2), rng: Rng::new(seed) }
    }

    fn loss(&self, [x, labels]: &[Tensor; 2], mode: Mode) -> Tensor {
        self.norm.forward(&self.linear.forward(x), mode).dropout(0.2, &self.rng).cross_entropy(labels)
    }
}

fn batch(last_label: i64) -> [Tensor; 2] {
    [Rng::new(5).normal([4, 2], DType::F32), Tensor::new([0, 1, 1, last_label])]
}

fn values(modules: &[&dyn Module]) -> Vec<Tensor> {
    let variables = modules.iter().flat_map(|module| module.named_variables());
    variables.map(|(_, variable)| variable.read().to_device(&Device::cpu(0))).collect()
}

/// Fails each call of the device within a step in turn, until a step gets through.
fn fail_in_turn(device: &Device, fuse: &Fuse, group: Option<&ReplicaGroup>, is_traced: bool) {
    let model = Net::new(0);
    let home = if group.is_some() { &Device::cpu(0) } else { device };
    home.place(&model).unwrap();
    let optimizer = Adam::new(&model, 0.1);
    let (before, calls) = (values(&[&model, &optimizer]), std::cell::Cell::new(0));
    let data = Loader::new(TensorDataset::new(batch(0)).unwrap(), 4);

    struct Lighter<'a>(&'a Fuse, &'a std::cell::Cell<usize>);
    impl gradtape::train::Callback for Lighter<'_> {
        fn on_start(&mut self, _: &gradtape::train::Run) -> Result<()> {
            self.0.light(self.1.get());
            Ok(())
        }
    }
    let loss = |batch: &[Tensor; 2], mode: Mode| match group {
        Some(_) => model.loss(batch, mode),
        None => model.loss(&batch.each_ref().map(|x| x.to_device(device)), mode),
    };
    let trainer = Trainer::new(&model, &optimizer, loss).callback(Lighter(fuse, &calls)).progress(false);
    let trainer = group.into_iter().fold(trainer.on_step(|_, _| assert!(!fuse.put_out())), Trainer::replicas);
    let mut trainer = if is_traced { trainer.traced() } else { trainer };
    while let Err(error) = trainer.fit(&data) {
        assert_mentions(&error, &["was not taken", "unplugged"]);
        assert_eq!(values(&[&model, &optimizer]), before, "after {error}");
        calls.set(calls.get() + 1);
    }
    assert!(calls.get() > 30, "a step made only {} calls", calls.get());
    assert_ne!(values(&[&model, &optimizer]), before);
}

#[test]
fn failing_each_call_of_a_step_in_turn_changes_nothing() {
    let (device, fuse) = fused("EACH:0");
    fail_in_turn(&device, &fuse, None, false);
    fail_in_turn(&device, &fuse, None, true);
}

#[test]
fn failing_each_call_of_a_step_on_replicas_in_turn_changes_nothing() {
    let (device, fuse) = fused("EACHREPLICA:0");
    let group = ReplicaGroup::parallel(&[Device::cpu(0), device.clone()]).unwrap();
    fail_in_turn(&device, &fuse, Some(&group), false);
}

#[test]
fn an_optimizer_and_a_load_change_all_or_nothing() {
    let ((device, fuse), model) = (fused("WHOLE:0"), Net::new(0));
    device.place(&model).unwrap();
    let (optimizer, tape) = (Adam::new(&model, 0.1), GradientTape::new());
    let loss = model.loss(&batch(0).map(|x| x.to_device(&device)), Mode::Eval);
    let gradients = tape.gradient(&loss, &model).unwrap();
    Checkpoint::new(&Net::new(1)).save("mem://whole.safetensors").unwrap();
    let step = || catch_unwind(AssertUnwindSafe(|| optimizer.step(&gradients))).is_ok();
    let load = || Checkpoint::new(&model).load("mem://whole.safetensors").is_ok();
    for change in [&step as &dyn Fn() -> bool, &load] {
        let before = values(&[&model, &optimizer]);
        let needed = (0..).find(|&calls| {
            fuse.light(calls);
            let succeeded = change();
            assert_eq!((fuse.put_out(), values(&[&model, &optimizer]) == before), (!succeeded, !succeeded));
            succeeded
        });
        assert!(needed > Some(4));
    }
}

#[test]
fn a_step_that_panics_puts_back_statistics_and_random_state() {
    let model = Net::new(0);
    let (optimizer, before) = (Adam::new(&model, 0.1), values(&[&model]));
    let data = Loader::new(TensorDataset::new(batch(7)).unwrap(), 4);
    let mut trainer = Trainer::new(&model, &optimizer, |batch, mode| model.loss(batch, mode)).progress(false);
    assert!(catch_unwind(AssertUnwindSafe(|| trainer.fit(&data))).is_err());
    assert_eq!(values(&[&model]), before);

    let group = ReplicaGroup::parallel(&[Device::cpu(0), Device::cpu(1)]).unwrap();
    assert_mentions(trainer.replicas(&group).fit(&data).unwrap_err(), &["was not taken", "label 7"]);
    assert_eq!(values(&[&model]), before);
}

#[test]
fn the_weights_outlive_a_replica() {
    for position in 0..2 {
        let (device, fuse) = fused(&format!("MORTAL:{position}"));
        let mut devices = vec![Device::cpu(1)];
        devices.insert(position, device);
        let (group, model) = (ReplicaGroup::parallel(&devices).unwrap(), Net::new(0));
        let (optimizer, last) = (Adam::new(&model, 0.1), std::cell::RefCell::new(Vec::new()));
        let trainer = Trainer::new(&model, &optimizer, |batch, mode| model.loss(batch, mode)).on_step(|_, _| {
            *last.borrow_mut() = values(&[&model, &optimizer]);
            fuse.stays_dead.store(true, SeqCst);
            fuse.light(20);
        });
        let data = Loader::new(TensorDataset::new(batch(0).map(|x| Tensor::concat(&[&x, &x], 0))).unwrap(), 4);
        assert_mentions(trainer.replicas(&group).progress(false).fit(&data).unwrap_err(), &["step 2", "unplugged"]);
        assert_eq!(model.named_variables()[0].1.device(), Device::cpu(0));
        assert_eq!(values(&[&model, &optimizer]), last.take());
        Checkpoint::new(&model).with("optimizer", &optimizer).save("mem://survivor.safetensors").unwrap();
    }
}
