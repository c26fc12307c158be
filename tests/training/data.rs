//! Datasets and loaders.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::channel;

use gradtape::data::{Dataset, Loader, TensorDataset};
use gradtape::prelude::*;
use gradtape::{Error, Result};

use crate::{assert_says, panic_message};

fn numbers(count: i64) -> TensorDataset<1> {
    TensorDataset::new([Tensor::from_vec((0..count).collect(), [count as usize]).unwrap()]).unwrap()
}

fn listed(batches: impl Iterator<Item = Result<[Tensor; 1]>>) -> Vec<Vec<i64>> {
    batches.map(|batch| batch.unwrap()[0].to_vec()).collect()
}

/// A dataset of 100 examples that a closure makes.
struct Made<F>(F);

impl<F: Fn(usize) -> Result<Tensor> + Send + Sync> Dataset<1> for Made<F> {
    fn len(&self) -> usize {
        100
    }

    fn example(&self, index: usize) -> Result<[Tensor; 1]> {
        Ok([self.0(index)?])
    }
}

#[test]
fn batches_keep_the_order_and_the_last_may_be_short() {
    let loader = Loader::new(numbers(5), 2);
    assert_eq!(listed(loader.epoch(3)), [vec![0, 1], vec![2, 3], vec![4]]);
    assert_eq!(listed(loader.drop_last(true).epoch(0)), [[0, 1], [2, 3]]);
    assert_eq!(Loader::new(numbers(0), 2).shuffle(0).epoch(0).count(), 0);
    assert_eq!(listed(Loader::new(numbers(2), usize::MAX).prefetch(usize::MAX).epoch(0)), [[0, 1]]);
}

#[test]
fn each_seed_and_epoch_has_its_own_order_of_every_example() {
    let order = |seed, epoch| listed(Loader::new(numbers(50), 7).shuffle(seed).epoch(epoch)).concat();
    let orders = [order(0, 0), order(0, 1), order(1, 0), order(1, 1), (0..50).collect()];
    assert_eq!(orders[1], order(0, 1));
    for (index, order) in orders.iter().enumerate() {
        assert!(
            !orders[..index].contains(order) && (0..50).all(|example| order.contains(&example)) && order.len() == 50
        );
    }
}

#[test]
fn a_batch_and_its_augmentation_depend_on_neither_the_start_nor_the_prefetch() {
    let noisy = |[x]: [Tensor; 1], rng: &Rng| [rng.integers(x.shape(), 0..1000) * 100 + x];
    let loader = Loader::new(numbers(20), 3).shuffle(5).map(noisy);
    let whole = listed(loader.epoch(2));
    assert_ne!(whole[0][0] / 100, whole[1][0] / 100);
    for (first, prefetch) in [(0, 0), (2, 1), (6, 5), (7, 2)] {
        assert_eq!(listed(loader.clone().prefetch(prefetch).epoch_from(2, first)), whole[first..]);
    }
}

#[test]
fn prefetching_reads_ahead_by_so_much_and_ends_with_the_iterator() {
    let (reads, (sender, receiver)) = (Arc::new(AtomicUsize::new(0)), channel());
    let counter = reads.clone();
    let dataset = Made(move |index| {
        counter.fetch_add(1, SeqCst);
        sender.send(index).unwrap();
        Ok(Tensor::new(0.0))
    });
    let batches = Loader::new(dataset, 1).prefetch(3).epoch(0);
    assert_eq!(receiver.iter().take(3).collect::<Vec<_>>(), [0, 1, 2]);
    drop(batches);
    assert_eq!((reads.load(SeqCst), Arc::strong_count(&reads)), (3, 1));
}

#[test]
fn a_datasets_errors_and_panics_reach_the_caller() {
    let fails =
        Made(|index| if index == 3 { Err(Error::new(Code::NotFound, "no picture")) } else { Ok(Tensor::new(0.0)) });
    let error = Loader::new(fails, 2).epoch(0).nth(1).unwrap().unwrap_err();
    assert_eq!((error.code(), error.message()), (Code::NotFound, "example 3: no picture"));

    let ragged = Made(|index| Ok(Tensor::zeros([index], DType::F32)));
    assert_says(ragged.batch(&[4, 6]).unwrap_err(), &["example 6", "[6]", "example 4", "[4]"]);

    let panics = Made(|index| if index == 5 { panic!("a bug") } else { Ok(Tensor::new(0.0)) });
    assert_eq!(panic_message(|| Loader::new(panics, 2).epoch(0).count()), "a bug");
}

#[test]
fn tensors_must_agree_and_a_hold_out_splits_them() {
    let uneven = TensorDataset::new([Tensor::new([1.0, 2.0]), Tensor::new([1.0])]);
    assert_says(uneven.unwrap_err(), &["[[2], [1]]"]);
    assert_eq!(numbers(3).example(3).unwrap_err().code(), Code::OutOfRange);
    assert_eq!(numbers(3).hold_out(4, 0).unwrap_err().code(), Code::OutOfRange);

    let (rest, held) = numbers(10).hold_out(3, 0).unwrap();
    let all = Tensor::concat(&[&rest.tensors()[0], &held.tensors()[0]], 0);
    assert_eq!((held.len(), &all.sort(0).0), (3, &numbers(10).tensors()[0]));
}

#[test]
fn several_threads_read_at_once_and_give_the_same_batches() {
    let noisy = |[x]: [Tensor; 1], rng: &Rng| [rng.integers(x.shape(), 0..1000) * 100 + x];
    let loader = Loader::new(numbers(20), 3).shuffle(5).map(noisy);
    let whole = listed(loader.epoch(2));
    for (first, threads) in [(0, 2), (1, 3), (5, 9), (7, 2)] {
        assert_eq!(listed(loader.clone().threads(threads).epoch_from(2, first)), whole[first..]);
    }

    let meeting = std::sync::Barrier::new(3);
    let dataset = Made(move |index| {
        if index < 3 {
            meeting.wait();
        }
        assert!(index < 5, "at {index}");
        Ok(Tensor::new(index as i64))
    });
    let mut batches = Loader::new(dataset, 1).threads(3).epoch(0);
    assert_eq!(listed(batches.by_ref().take(5)).concat(), [0, 1, 2, 3, 4]);
    assert_eq!(panic_message(|| batches.next()), "at 5");
}
