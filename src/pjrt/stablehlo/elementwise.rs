//! Elementwise primitives that are more than one op.

use super::value::Value;
use crate::eager::Comparison;
use crate::tensor::{DType, Spec};

/// CHLO's has NaN at zero, where ours has an infinity.
pub(super) fn digamma(x: Value) -> Value {
    x.equals(0.0).select(x.filled(-1.0) / x, x.map("chlo.digamma", &[]))
}

/// `±order!` times Hurwitz's zeta function. CHLO's series for that holds only to the right of about -9, so a negative
/// argument is reflected as in `kernels::math`.
pub(super) fn polygamma<'w>(x: Value<'w>, order: Value<'w>) -> Value<'w> {
    let (zero, one, power) = (x.filled(0.0), x.filled(1.0), order + 1.0);
    let sign = order.map("remainder", &[x.filled(2.0)]) * 2.0 - 1.0;
    let zeta = |from: Value<'w>| power.map("chlo.zeta", &[from]);
    let (is_positive, floor) = (x.compare(Comparison::Greater, zero), x.map("floor", &[]));
    let negative_terms = sign * (zeta(x.map("ceil", &[]) - x) - zeta(one - x));
    let sum = zeta(is_positive.select(x, x - floor)) + is_positive.select(zero, negative_terms);
    let is_pole = (x - floor).equals(0.0) & is_positive.map("not", &[]);
    let sum = is_pole.select(x.filled(f64::INFINITY), x.equals(f64::INFINITY).select(zero, sum));
    let factorial = power.map("chlo.lgamma", &[]).map("exponential", &[]);
    order.equals(0.0).select(digamma(x), sign * sum.equals(0.0).select(zero, factorial * sum))
}

/// Words of Philox4x32-10, as in `kernels::random`, for each of some streams. XLA's own generator counts its blocks in
/// another way. Each 32-bit word is held in an i64, which has room for their products.
pub(super) fn random_bits<'w>(streams: Value<'w>, result: &Spec) -> Value<'w> {
    const LOW_HALF: f64 = u32::MAX as f64;
    const MULTIPLIERS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
    const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];
    fn halves(word: Value) -> [Value; 2] {
        [word & LOW_HALF, word >> 32.0]
    }
    let count = streams.spec().numel() / 2;
    let shape = [count, result.numel() / count];
    let column = |at| halves(streams.reshape(&[count, 2]).slice(&[0, at], &[1, 1], &[count, 1]));
    // Both words of a block compute all of it, which lets XLA fuse them into whatever uses them.
    let position = Value::iota(streams.writer, Spec::new(shape, DType::I64), 1);
    let (mut key, [mut a, mut b]) = (column(0), halves(position >> 1.0));
    let [mut c, mut d] = column(1).map(|half| half.broadcast(&shape));
    for _ in 0..10 {
        let (left, right) = (halves(a * f64::from(MULTIPLIERS[0])), halves(c * f64::from(MULTIPLIERS[1])));
        let [first, second] = key.map(|half| half.broadcast(&shape));
        [a, b, c, d] = [right[1] ^ b ^ first, right[0], left[1] ^ d ^ second, left[0]];
        key = [0, 1].map(|at| (key[at] + f64::from(KEY_STEPS[at])) & LOW_HALF);
    }
    (position & 1.0).equals(0.0).select(a | (b << 32.0), c | (d << 32.0)).reshape(result.shape())
}
