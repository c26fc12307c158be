//! Rotary embeddings and the key cache.

use approx::assert_abs_diff_eq;
use gradtape::nn::{KeyCache, Rotary};
use gradtape::prelude::*;

use crate::{assert_says, panic_message};

fn turned(x: &Tensor, start: usize) -> Tensor {
    Rotary::new(&Tensor::arange(start, start + x.shape()[2], 1, DType::I64), x.shape()[3], 100.0).apply(x)
}

#[test]
fn a_rotation_pairs_each_feature_with_the_one_half_way_on() {
    let got = Rotary::new(&Tensor::new([3]), 4, 100.0).apply(&Tensor::new([[1.0, 2.0, 3.0, 4.0]]));
    let ((s0, c0), (s1, c1)) = (3f64.sin_cos(), 0.3f64.sin_cos());
    let want = Tensor::new([[c0 - 3.0 * s0, 2.0 * c1 - 4.0 * s1, 3.0 * c0 + s0, 4.0 * c1 + 2.0 * s1]]);
    assert_abs_diff_eq!(got, want, epsilon = 1e-14);
}

#[test]
fn scores_depend_only_on_distance_even_far_along_a_text() {
    let x = Rng::new(0).normal([1, 2, 5, 8], DType::F32);
    let scores = |start| turned(&x, start).matmul(turned(&x, start).t());
    assert_abs_diff_eq!(scores(0), scores(1_000_000), epsilon = 1e-5);
    let rounded = x.cast(DType::BF16);
    assert_eq!(turned(&rounded, 7), turned(&rounded.cast(DType::F32), 7).cast(DType::BF16));
}

#[test]
fn a_cache_gives_the_values_and_gradients_of_one_pass() {
    let inputs = [4, 2, 2].map(|heads| Rng::new(heads as u64).normal([2, heads, 7, 6], DType::F64)).to_vec();
    let in_pieces = |x: &[Tensor]| {
        let mut cache = KeyCache::new();
        let piece = |len| {
            let start = cache.len();
            let [query, key, value] = [0, 1, 2].map(|index| x[index].narrow(2, start, len));
            cache.attend(&turned(&query, start), &turned(&key, start), &value, AttentionOptions::new())
        };
        Tensor::concat(&[3, 1, 2, 1].map(piece), 2).sin().sum(..)
    };
    let at_once = |x: &[Tensor]| {
        turned(&x[0], 0).attention(turned(&x[1], 0), &x[2], AttentionOptions::new().causal(true)).sin().sum(..)
    };
    assert_abs_diff_eq!(in_pieces(&inputs), at_once(&inputs), epsilon = 1e-12);
    for (got, want) in grad(&inputs, in_pieces).unwrap().into_iter().zip(grad(&inputs, at_once).unwrap()) {
        assert_abs_diff_eq!(got, want, epsilon = 1e-12);
    }
}

#[test]
fn what_does_not_fit_is_refused() {
    let (x, mut cache) = (Tensor::ones([1, 1, 3, 4], DType::F32), KeyCache::new());
    let message = panic_message(|| cache.attend(&x.narrow(2, 0, 1), &x, &x, AttentionOptions::new()));
    assert_says(message, &["each new key needs its query"]);
    assert!(cache.is_empty());
    assert_says(panic_message(|| Rotary::new(&Tensor::new([0]), 4, 100.0).apply(&x)), &["[1, 4]", "[1, 1, 3, 4]"]);
    assert_says(panic_message(|| Rotary::new(&Tensor::new([0]), 3, 100.0)), &["pairs"]);
}
