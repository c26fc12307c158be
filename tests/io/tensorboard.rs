//! Event files. That TensorBoard reads them back is tested in `tests/interop`.

use gradtape::io::{EventWriter, fs};
use gradtape::{Code, DType, Tensor};

use crate::mock::Awkward;
use crate::{assert_fails, ramp};

/// The whole records of each file in a run.
fn records(folder: &str) -> Vec<Vec<Vec<u8>>> {
    let split = |name| {
        let bytes = fs::read(format!("{folder}/{name}")).unwrap();
        let mut rest = &bytes[..];
        let next = || {
            let len = u64::from_le_bytes(*rest.first_chunk()?) as usize;
            Some(rest.split_off(..len + 16)?[12..][..len].to_vec())
        };
        std::iter::from_fn(next).collect()
    };
    fs::list(folder).unwrap().into_iter().map(split).collect()
}

#[test]
fn a_scalar_is_written_at_once() {
    let mut log = EventWriter::create("mem://runs/scalar").unwrap();
    log.scalar("loss", 0.5, 3).unwrap();
    let events = &records("mem://runs/scalar")[0];
    // Each starts with 9 bytes of time.
    assert_eq!(&events[0][9..], b"\x1a\x0dbrain.Event:2");
    assert_eq!(&events[1][9..], b"\x10\x03\x2a\x0d\x0a\x0b\x0a\x04loss\x15\0\0\0\x3f");
}

#[test]
fn what_cannot_be_drawn_is_refused() {
    let mut log = EventWriter::create("mem://runs/refused").unwrap();
    let broken = Tensor::new([1.0, f64::NAN, f64::INFINITY]);
    assert_fails(log.histogram("w", &broken, 0), Code::InvalidArgument, &["\"w\"", "2 of the 3"]);
    assert_fails(log.image("x", &ramp(&[8, 8, 3], DType::U8), 0), Code::InvalidArgument, &["channels", "[8, 8, 3]"]);
    assert_fails(log.image("x", &ramp(&[0, 8], DType::U8), 0), Code::InvalidArgument, &["[0, 8]"]);
    assert_eq!(records("mem://runs/refused")[0].len(), 1);
}

#[test]
fn logging_goes_on_in_a_new_file_after_a_torn_record() {
    let disk = Awkward::register("torn");
    let mut log = EventWriter::create("torn://run").unwrap();
    disk.set_room(Some(20));
    assert_fails(log.scalar("loss", 1.0, 0), Code::ResourceExhausted, &["torn://run"]);
    disk.set_room(None);
    log.scalar("loss", 2.0, 1).unwrap();
    assert_eq!(records("torn://run").iter().map(Vec::len).collect::<Vec<_>>(), [1, 2]);
}

#[cfg(feature = "train")]
#[test]
fn the_callback_logs_losses_and_gradient_norms() {
    use gradtape::data::{Loader, TensorDataset};
    use gradtape::train::{TensorBoard, Trainer};
    use gradtape::{Rng, nn::Linear, optim::Sgd};

    // The gradients are [2, 2] and 1, so each step lowers the loss by 9 times the rate.
    let model = Linear::new(2, 1, &Rng::new(0));
    [&model.weight, model.bias.as_ref().unwrap()].iter().for_each(|variable| variable.assign(0.0));
    let data = Loader::new(TensorDataset::new([Tensor::full([3, 2], 2.0, DType::F32)]).unwrap(), 1);
    let optimizer = Sgd::new(&model, 1.0);
    let trainer = Trainer::new(&model, &optimizer, |[x], _| model.forward(x).mean(..)).validate(&data).progress(false);
    trainer.callback(TensorBoard::create("mem://runs/callback").unwrap().every(2)).fit(&data).unwrap();

    // Small steps and short tags are always at these places in an event.
    let describe = |event: &Vec<u8>| {
        let (tag, value) = (&event[17..][..event[16] as usize], f32::from_le_bytes(*event.last_chunk().unwrap()));
        format!("{} {} {value:.3}", event[10], tag.escape_ascii())
    };
    let logged: Vec<_> = records("mem://runs/callback")[0][1..].iter().map(describe).collect();
    let norms = ["2 gradient_norm/weight 2.828", "2 gradient_norm/bias 1.000", "2 gradient_norm 3.000"];
    let means = ["3 train_epoch/loss -9.000", "3 validation/loss -27.000"];
    assert_eq!(logged, [&["2 train/loss -9.000"][..], &norms, &means].concat());
}

#[cfg(feature = "train")]
#[test]
fn a_resumed_run_tells_tensorboard_where_it_starts() {
    use gradtape::data::{Loader, TensorDataset};
    use gradtape::train::{TensorBoard, Trainer};
    use gradtape::{Rng, nn::Linear, optim::Sgd};

    let model = Linear::new(2, 1, &Rng::new(0));
    let data = Loader::new(TensorDataset::new([ramp(&[3, 2], DType::F32)]).unwrap(), 1);
    let optimizer = Sgd::new(&model, 0.1);
    for epochs in [1, 2] {
        let trainer = Trainer::new(&model, &optimizer, |[x], _| model.forward(x).mean(..)).progress(false);
        let trainer = trainer.epochs(epochs).checkpoint("mem://runs/resumed.safetensors");
        trainer.callback(TensorBoard::create("mem://runs/resumed").unwrap()).fit(&data).unwrap();
    }
    let starts = |file: &Vec<Vec<u8>>| file.iter().filter(|event| &event[9..] == b"\x10\x04\x3a\x02\x08\x01").count();
    assert_eq!(records("mem://runs/resumed").iter().map(starts).collect::<Vec<_>>(), [0, 2]);
}
