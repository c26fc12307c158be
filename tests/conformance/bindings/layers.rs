use gradtape::{BceOptions, CrossEntropyOptions, Interpolation, Pool, Reduction, Tensor};

use super::bindings;
use crate::arguments::Arguments;

bindings! { |a|
    softmax => a[0].softmax(a.get("axis"));
    log_softmax => a[0].log_softmax(a.get("axis"));
    layer_norm => a[0].layer_norm(&a[1], &a[2], a.get("eps"));
    rms_norm => a[0].rms_norm(&a[1], a.get("eps"));
    group_norm => a[0].group_norm(a.count("groups").unwrap_or_else(|| a.get("groups")), &a[1], &a[2], a.get("eps"));
    batch_norm => a[0].batch_norm(&a[1], &a[2], a.get("eps"));
    max_pool1d => a[0].max_pool1d(pool(a));
    max_pool2d => a[0].max_pool2d(pool(a));
    avg_pool2d => a[0].avg_pool2d(pool(a));
    adaptive_avg_pool2d => adaptive_avg_pool2d(a);
    resize => a[0].resize(a.get::<Vec<i64>>("size"), interpolation(a));
    cross_entropy => cross_entropy(a);
    bce_with_logits => a[0].bce_with_logits_with(&a[1], a.inputs.get(2).into_iter().fold(reduction(a).into(), BceOptions::weight));
    mse => a[0].mse_with(&a[1], reduction(a));
    huber => a[0].huber_with(&a[1], a.or("delta", 1.0), reduction(a));
}

pub fn pool(a: &Arguments) -> Pool {
    let window: Vec<i64> = a.get("window");
    let pool = Pool::new(&window)
        .stride(a.optional("stride").filter(|stride: &Vec<i64>| !stride.is_empty()).unwrap_or(window))
        .padding(a.or("padding", vec![0i64]))
        .dilation(a.or("dilation", vec![1i64]))
        .ceil_mode(a.or("ceil_mode", false))
        .count_include_pad(a.or("count_include_pad", true));
    a.count("divisor_override").into_iter().fold(pool, Pool::divisor_override)
}

/// A null keeps that axis's size.
fn adaptive_avg_pool2d(a: &Arguments) -> Tensor {
    let size: Vec<Option<i64>> = a.get("size");
    let old = |axis: usize| a[0].shape()[a[0].rank() - 2 + axis] as i64;
    a[0].adaptive_avg_pool2d(Vec::from_iter(
        size.iter().enumerate().map(|(axis, len)| len.unwrap_or_else(|| old(axis))),
    ))
}

/// What PyTorch refuses here, an `Interpolation` cannot express.
fn interpolation(a: &Arguments) -> Interpolation {
    match (a.get::<String>("mode").as_str(), a[0].rank(), a.optional("align_corners")) {
        ("nearest", _, None) => Interpolation::Nearest,
        ("nearest-exact", _, None) => Interpolation::NearestExact,
        ("area", _, None) => Interpolation::Area,
        ("linear", 3, Some(true)) | ("bilinear", 4, Some(true)) | ("trilinear", 5, Some(true)) => {
            Interpolation::LinearAligned
        }
        ("linear", 3, _) | ("bilinear", 4, _) | ("trilinear", 5, _) => Interpolation::Linear,
        ("bicubic", 4, Some(true)) => Interpolation::CubicAligned,
        ("bicubic", 4, _) => Interpolation::Cubic,
        (mode, rank, align) => panic!("mode({mode}): there is none for rank {rank} and align_corners {align:?}"),
    }
}

pub fn reduction(a: &Arguments) -> Reduction {
    match a.or("reduction", "mean".to_owned()).as_str() {
        "mean" => Reduction::Mean,
        "sum" => Reduction::Sum,
        "none" => Reduction::None,
        other => panic!("reduction({other}): there is no such `Reduction`"),
    }
}

fn cross_entropy(a: &Arguments) -> Tensor {
    let options = CrossEntropyOptions::from(reduction(a))
        .ignore_index(a.or("ignore_index", -100))
        .label_smoothing(a.or("label_smoothing", 0.0));
    a[0].cross_entropy_with(&a[1], a.inputs.get(2).into_iter().fold(options, CrossEntropyOptions::weight))
}
