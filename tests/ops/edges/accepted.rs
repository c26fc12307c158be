//! Where a result is not its limit, and why. docs/ops.md states these to users.

use super::Edge::*;
use super::Outcome::*;
use super::Place::*;
use super::{Finding, Kind};

pub struct Accepted {
    pub reason: &'static str,
    pub rows: &'static [&'static str],
    pub(super) covers: fn(&Finding) -> bool,
}

pub const ACCEPTED: &[Accepted] = &[
    Accepted {
        reason: "a product of 0 and ∞ is NaN, as IEEE 754 has it",
        rows: &[
            "mul",
            "leaky_relu",
            "elu",
            "matmul",
            "matmul of vectors",
            "dot",
            "outer",
            "kron",
            "linear",
            "einsum",
            "conv2d",
            "device_all_reduce",
            "device_all_gather",
            "device_broadcast",
            "device_repeat",
        ],
        covers: |it| matches!(it.place, BesideZeros(_)) && it.outcome == Nan,
    },
    Accepted {
        reason: "the row multiplies its input by the zeros of `one_hot`",
        rows: &["one_hot"],
        covers: |it| it.edge == Infinite && it.outcome == Nan,
    },
    Accepted {
        reason: "a convolution also multiplies by the zeros of its padding and of the gaps between its strides",
        rows: &["conv1d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"],
        covers: |it| it.edge == Infinite && it.outcome == Nan,
    },
    Accepted {
        reason: "attention multiplies an infinite query, key or value by zeros, unless a mask hides it",
        rows: &["attention", "attention with masks"],
        covers: |it| {
            let is_multiplied = matches!(it.place, BesideZeros(_)) || it.kind == Kind::Tangent || it.input == 2;
            it.edge == Infinite && it.input < 3 && it.outcome == Nan && is_multiplied
        },
    },
    Accepted {
        reason: "attention's tangents store the scores, which overflow",
        rows: &["attention"],
        covers: |it| it.edge == Largest && it.kind == Kind::Tangent,
    },
    Accepted {
        reason: "the mean or the mean square of a set with an infinity is infinite, and ∞ - ∞ and ∞ / ∞ are NaN",
        rows: &["var", "var with ddof", "std", "layer_norm", "group_norm", "batch_norm"],
        covers: |it| it.edge == Infinite && it.input == 0 && it.outcome == Nan,
    },
    Accepted {
        reason: "a vector with an infinity is divided by an infinite length",
        rows: &["cosine_similarity"],
        covers: |it| it.edge == Infinite && it.outcome == Nan,
    },
    Accepted {
        reason: "a number this far above 0 is no log-probability",
        rows: &["ctc_loss"],
        covers: |it| matches!((it.edge, it.place), (Infinite, First(1.0) | BesideZeros(1.0)) | (Largest, Throughout)),
    },
    Accepted {
        reason: "a normalisation's weight multiplies terms that are zero or that cancel",
        rows: &["layer_norm", "group_norm", "batch_norm"],
        covers: |it| matches!(it.edge, Infinite | Largest) && it.input == 1 && !it.is_finite,
    },
    Accepted {
        reason: "two values normalise to ±1, so their gradient is only what rounding leaves of terms that cancel",
        rows: &["group_norm"],
        covers: |it| it.edge == Large && it.input == 0 && it.kind == Kind::Gradient && it.is_finite,
    },
    Accepted {
        reason: "a derivative is a sum or a product of terms, and one of them, or a result that it reads, overflows",
        rows: &["div", "xlogy", "lgamma", "mse", "var with ddof", "det", "eigh", "svd"],
        covers: |it| matches!(it.edge, Largest | Smallest) && it.kind != Kind::Value && !it.is_finite,
    },
    Accepted {
        reason: "the sums within a product overflow when a partial sum does",
        rows: &["matmul", "linear", "einsum", "cross", "conv1d", "conv2d", "conv3d", "conv_transpose3d", "lstsq"],
        covers: |it| it.edge == Largest && !it.is_finite,
    },
    Accepted {
        reason: "the sums within a Fourier transform overflow when a partial sum does",
        rows: &["fft", "fft, inverse", "fft, real"],
        covers: |it| it.edge == Largest && !it.is_finite,
    },
    Accepted {
        reason: "a Fourier transform multiplies an infinite part by the zero parts of its waves",
        rows: &["fft, real inverse"],
        covers: |it| it.edge == Infinite && it.outcome == Nan,
    },
    Accepted {
        reason: "elimination subtracts infinities, whether they were given or came from an overflow",
        rows: &["det", "det's gradient", "solve", "solve_triangular, lower", "solve_triangular, upper", "lstsq"],
        covers: |it| matches!(it.edge, Infinite | Largest | Subnormal) && !it.is_finite && it.outcome != Refused,
    },
    Accepted {
        reason: "a matrix that is not finite has no factors",
        rows: &["cholesky", "eigh", "eigvalsh", "svd", "svdvals", "qr", "lstsq", "pinv"],
        covers: |it| it.edge == Infinite && it.outcome == Refused,
    },
    Accepted {
        reason: "the matrix is singular",
        rows: &[
            "inverse",
            "slogdet",
            "solve",
            "solve_triangular, lower",
            "solve_triangular, upper",
            "cholesky_solve",
            "qr",
            "lstsq",
        ],
        covers: |it| it.edge == Zero && it.outcome == Refused,
    },
    Accepted {
        reason: "an eigenvalue is exact only to the rounding of the largest",
        rows: &["eigh"],
        covers: |it| it.edge == Largest && it.outcome == Differs,
    },
    Accepted {
        reason: "zeros throughout are a tie, which a convention settles",
        rows: &["eigh", "svd", "pinv", "max_pool", "max_pool's gradient", "max_pool3d", "min", "top_k"],
        covers: |it| (it.edge, it.place, it.outcome) == (Zero, Throughout, Differs),
    },
    Accepted {
        reason: "it exists to tell this edge from the numbers near it",
        rows: &["is_finite", "check_numerics", "norm 0"],
        covers: |it| matches!(it.edge, Infinite | Zero) && it.kind == Kind::Value && it.outcome != Nan,
    },
    Accepted {
        reason: "whether a matrix fails changes at these edges",
        rows: &["cholesky_each"],
        covers: |it| matches!(it.edge, Infinite | Subnormal),
    },
    Accepted {
        reason: "it has a pole at each negative integer, and so no limit at -∞",
        rows: &["polygamma"],
        covers: |it| it.edge == Infinite && it.outcome == Nan,
    },
    Accepted {
        reason: "division by zero leaves NaN, and the slope by the divisor is the quotient, which may overflow",
        rows: &["remainder"],
        covers: |it| !it.is_finite && (it.edge == Zero || it.kind != Kind::Value),
    },
    Accepted {
        reason: "-∞ has no gradient, even where there is nothing else",
        rows: &["logcumsumexp"],
        covers: |it| it.edge == Infinite && it.kind != Kind::Value && it.is_finite,
    },
    Accepted {
        reason: "`categorical` refuses a logit of +∞",
        rows: &["random choices"],
        covers: |it| it.edge == Infinite && it.outcome == Refused,
    },
    Accepted {
        reason: "a probability of zero that hides an infinite term has no gradient",
        rows: &["cross_entropy, weighted", "kl_div"],
        covers: |it| it.input == 0 && matches!(it.place, BesideZeros(_)) && it.kind != Kind::Value && it.is_finite,
    },
    Accepted {
        reason: "a weighted mean is ∞ / ∞ or 0 / 0 when its weights overflow or vanish, and ∞ is no probability",
        rows: &["cross_entropy, weighted"],
        covers: |it| it.input >= 2 && matches!(it.edge, Infinite | Largest | Zero) && !it.is_finite,
    },
    Accepted {
        reason: "a target this far outside 0 to 1 is no probability",
        rows: &["bce_with_logits"],
        covers: |it| it.input == 0 && matches!(it.edge, Infinite | Largest) && it.outcome == Nan,
    },
    Accepted {
        reason: "a second input this far outside 0 to 1 is no probability",
        rows: &["kl_div"],
        covers: |it| it.input == 1 && matches!(it.edge, Infinite | Largest) && it.outcome == Nan,
    },
    Accepted {
        reason: "the row is a formula of five ops, and what passes between them overflows",
        rows: &["scalar operands"],
        covers: |it| it.kind != Kind::Value,
    },
];
