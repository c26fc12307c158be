//! Jobs of several processes. Cargo starts this program, which starts itself under `mpirun` for each scenario.

#[path = "../devices/collectives.rs"]
mod collectives;
#[path = "../devices/replicas.rs"]
mod replicas;

use std::cell::Cell;
use std::path::Path;
use std::process::Command;
use std::{env, fs, process};

use gradtape::device::{Device, ReplicaGroup};
use gradtape::optim::{Adam, Sgd};
use gradtape::prelude::*;
use gradtape::train::{Autosave, Checkpoint, Trainer};
use gradtape::{Error, Result};
use replicas::{Model, data, values};

/// Shared memory for the data, and loopback for `mpirun` itself. It may be root, and have fewer cores than ranks.
const MPIRUN: &str = "--allow-run-as-root --oversubscribe --bind-to none --host localhost:3 --mca pml ob1 \
    --mca btl self,vader --mca btl_vader_single_copy_mechanism none --mca oob_tcp_if_include lo \
    --mca mpi_yield_when_idle 1";
/// The status with which `timeout` reports that it had to end its command.
const TIMED_OUT: i32 = 124;

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[1..] {
        ["--rank", "check", size] => check(&ReplicaGroup::mpi()?, size.parse().unwrap()),
        ["--rank", "gather"] => gather(ReplicaGroup::mpi()?),
        ["--rank", "leave"] => leave(&ReplicaGroup::mpi()?),
        ["--rank", "train", folder, fate] => train(&ReplicaGroup::mpi()?, Path::new(folder), *fate == "killed"),
        _ => launch_all(),
    }
}

/// Whether the job succeeded, and all that it printed. It must end within 30 seconds.
fn mpirun(ranks: usize, arguments: &[&str]) -> (bool, String) {
    let mut command = Command::new("timeout");
    command.args(["30", "mpirun", "-n", &ranks.to_string()]).args(MPIRUN.split_whitespace());
    command.arg(env::current_exe().unwrap()).arg("--rank").args(arguments).env("GRADTAPE_THREADS", "1");
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_ne!(output.status.code(), Some(TIMED_OUT), "{arguments:?} hung:\n{text}");
    println!("{ranks} ranks, {arguments:?}: {}", output.status);
    (output.status.success(), text)
}

#[track_caller]
fn expect((succeeded, text): (bool, String), success: bool, mention: &str) {
    assert!(succeeded == success && text.contains(mention), "expected {mention:?} and success {success}:\n{text}");
}

fn launch_all() -> Result<()> {
    for ranks in [2, 3] {
        expect(mpirun(ranks, &["check", &ranks.to_string()]), true, &format!("task:{}/device:CPU:0 passed", ranks - 1));
    }
    expect(mpirun(3, &["gather"]), true, "rank 2 has left");
    expect(mpirun(2, &["leave"]), false, "rank 1 has left the job");

    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("mpi-{}", process::id()));
    let [unbroken, broken] = ["unbroken", "broken"].map(|name| root.join(name).display().to_string());
    expect(mpirun(3, &["train", &unbroken, "spared"]), true, "rank 2 started at step 0");
    expect(mpirun(3, &["train", &broken, "killed"]), false, "signal 9");
    expect(mpirun(3, &["train", &broken, "spared"]), true, "rank 2 started at step 6");
    let [unbroken, broken] = [unbroken, broken].map(|folder| {
        let files: Vec<_> = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().file_name()).collect();
        assert_eq!(files, ["rank-0.safetensors"]);
        let model = Model::new(0);
        Checkpoint::new(&model).load(Path::new(&folder).join(&files[0])).unwrap();
        values(&model)
    });
    assert_eq!(unbroken, broken);
    assert_ne!(unbroken, values(&Model::new(0)));
    Ok(fs::remove_dir_all(root)?)
}

fn check(group: &ReplicaGroup, size: usize) -> Result<()> {
    let (rank, name) = (group.rank(), format!("/job:worker/replica:0/task:{}/device:CPU:0", group.rank()));
    assert_eq!((group.size(), ReplicaGroup::mpi()?.local_replicas()), (size, rank..rank + 1));
    assert_eq!((Device::cpu(0).name(), Device::find(&name)?), (name.clone(), Device::cpu(0)));
    assert!(format!("{:?}", Tensor::new(1.0)).contains(&name));

    let error = group.all_reduce(&Tensor::zeros([1 + rank.min(1)], DType::F32)).unwrap_err();
    assert!(error.message().contains("rank 0 called AllReduce on f32[1], but rank 1 AllReduce on f32[2]"), "{error}");
    let sum = group.all_reduce(&Tensor::new([1.0]).to_device(&Device::cpu(1)))?;
    assert_eq!((sum.device(), sum), (Device::cpu(1), Tensor::new([size as f64])));

    collectives::check(group);
    replicas::check(group);
    a_parameter_that_one_rank_uses_is_updated_on_all(group)?;
    a_checkpoint_that_cannot_be_written_fails_every_rank(group);
    println!("{name} passed");
    Ok(())
}

fn a_parameter_that_one_rank_uses_is_updated_on_all(group: &ReplicaGroup) -> Result<()> {
    struct Experts {
        each: Vec<Variable>,
    }
    module!(Experts { each });
    let model = Experts { each: (0..=group.size()).map(|_| Variable::new(Tensor::new(0.0))).collect() };
    let optimizer = Sgd::new(&model, group.size() as f64);
    let trainer = Trainer::new(&model, &optimizer, |_, _| model.each[group.rank()].read());
    trainer.allow_unused(true).replicas(group).progress(false).fit(&data(6, 6))?;
    let expected: Vec<_> =
        (0..=group.size()).map(|at| Tensor::new(if at < group.size() { -1.0 } else { 0.0 })).collect();
    assert_eq!(values(&model), expected);
    Ok(())
}

fn a_checkpoint_that_cannot_be_written_fails_every_rank(group: &ReplicaGroup) {
    let model = Model::new(0);
    let optimizer = Sgd::new(&model, 0.1);
    let within_a_file = env::current_exe().unwrap().join("run.safetensors");
    let trainer = Trainer::new(&model, &optimizer, |batch, _| model.loss(batch)).checkpoint(within_a_file);
    let error = trainer.replicas(group).progress(false).fit(&data(6, 6)).unwrap_err();
    assert!(error.message().contains("on rank 0") && error.message().contains("run.safetensors"), "{error}");
}

/// Gathers more than fits in one message, and then leaves the job from another thread than joined it.
fn gather(group: ReplicaGroup) -> Result<()> {
    let part = |rank: usize| [rank as u8, 7, 8, 9, 10].repeat(5 << 20);
    let (all, rank) = (group.all_gather(&Tensor::from(part(group.rank())))?, group.rank());
    assert!(all.as_slice::<u8>() == Some(&(0..group.size()).map(part).collect::<Vec<_>>().concat()[..]));
    std::thread::spawn(move || drop(group)).join().unwrap();
    println!("rank {rank} has left");
    Ok(())
}

/// One rank returns an error while the other waits for it.
fn leave(group: &ReplicaGroup) -> Result<()> {
    match group.rank() {
        0 => group.all_reduce(&Tensor::new(1.0)).map(drop).inspect_err(|error| println!("{error}")),
        _ => Err(Error::new(Code::NotFound, "this rank has no data")),
    }
}

/// Each rank is given a path of its own, as on machines that share no disk.
fn train(group: &ReplicaGroup, folder: &Path, is_killed: bool) -> Result<()> {
    let (model, first_step) = (Model::new(group.rank() as u64), Cell::new(usize::MAX));
    let optimizer = Adam::new(&model, 0.05);
    let loss = |[x, labels]: &[Tensor; 2], mode: Mode| match mode {
        Mode::Train(rng) => model.loss(&[x.dropout(0.2, rng), labels.clone()]),
        _ => unreachable!("there is no validation"),
    };
    Trainer::new(&model, &optimizer, loss)
        .checkpoint(Autosave::new(folder.join(format!("rank-{}.safetensors", group.rank()))).every_steps(3))
        .on_step(|run, _| {
            first_step.set(first_step.get().min(run.steps() - 1));
            if is_killed && group.rank() == 1 && run.steps() == 7 {
                Command::new("sh").args(["-c", &format!("kill -KILL {}", process::id())]).status().unwrap();
            }
        })
        .steps(20)
        .replicas(group)
        .progress(false)
        .fit(&data(43, 12))?;
    println!("rank {} started at step {}", group.rank(), first_step.get());
    Ok(())
}
