use gradtape::{GridOptions, Reduction};

use super::bindings;
use super::layers::{pool, reduction};
use super::products::{bias, conv};
use crate::arguments::Arguments;

bindings! { |a|
    conv3d => a[0].conv3d(&a[1], bias(a), conv(a));
    conv_transpose3d => a[0].conv_transpose3d(&a[1], bias(a), conv(a));
    max_pool3d => a[0].max_pool3d(pool(a));
    avg_pool3d => a[0].avg_pool3d(pool(a));
    grid_sample => a[0].grid_sample(&a[1], grid(a));
    scatter => a[0].scatter(&a[1], &a[2], a.get("axis"));
    scatter_max => a[0].scatter_max(&a[1], &a[2], a.get("axis"));
    masked_select => a[0].masked_select(&a[1]);
    nonzero => a[0].nonzero();
    repeat_interleave => a[0].repeat_interleave(repeats(a), a.get("axis"));
    unfold => a[0].unfold(a.get("axis"), count(a, "size"), count(a, "step"));
    pixel_shuffle => a[0].pixel_shuffle(count(a, "factor"));
    ctc_loss => a[0].ctc_loss_with(&a[1], &a[2], &a[3], Reduction::None);
    kl_div => a[0].kl_div_with(&a[1], Reduction::None);
    l1 => a[0].l1_with(&a[1], reduction(a));
    cosine_similarity => a[0].cosine_similarity(&a[1], a.get("axis"));
}

fn count(a: &Arguments, name: &str) -> usize {
    a.count(name).unwrap_or_else(|| a.get(name))
}

fn repeats(a: &Arguments) -> Vec<i64> {
    a.inputs.get(1).map_or_else(|| a.get("repeats"), |counts| counts.to_vec())
}

fn grid(a: &Arguments) -> GridOptions {
    let options = GridOptions::new().align_corners(a.or("align_corners", false));
    match a.or("padding", "zeros".to_owned()).as_str() {
        "zeros" => options,
        "border" => options.border(true),
        other => a.unknown(&format!("padding = {other}")),
    }
}
