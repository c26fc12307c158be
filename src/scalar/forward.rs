//! Forward mode.

use std::array;
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ndarray::Array2;

use super::Real;
use super::active::{Active, Derivative, HOW_TO_NEST};

/// A number that carries its derivatives along `N` directions, side by side so that they fill vector registers.
///
/// It needs no tape, so it may be sent to other threads. [`derivative`] and [`jvp`] use one direction, and
/// [`Dual::<N>::jacobian`](Active::jacobian) and its like use `N`.
///
/// # Panics
/// Computing with the numbers of two different calls panics. A constant belongs to no call.
pub type Dual<const N: usize = 1, T = f64> = Active<T, Tangents<N, T>>;

#[derive(Clone, Copy)]
pub struct Tangents<const N: usize, T> {
    lanes: [T; N],
    /// Which call they belong to. A constant has 0, and zeros in its lanes.
    tag: u64,
}

fn new_tag() -> u64 {
    /// A thread takes so many at once, so that threads do not wait for each other.
    const BLOCK: u64 = 1 << 16;
    static NEXT_BLOCK: AtomicU64 = AtomicU64::new(BLOCK);
    thread_local!(static NEXT: Cell<u64> = const { Cell::new(0) });
    let tag = if NEXT.get().is_multiple_of(BLOCK) { NEXT_BLOCK.fetch_add(BLOCK, Relaxed) } else { NEXT.get() };
    NEXT.set(tag + 1);
    tag
}

#[cold]
fn confused() -> ! {
    panic!("`Dual` scalars of two different calls have met. {HOW_TO_NEST}")
}

impl<const N: usize, T: Real> Tangents<N, T> {
    #[inline(always)]
    fn merged(mut self, other: Self, merge: impl Fn(T, T) -> T) -> Self {
        if self.tag != other.tag {
            confused();
        }
        for lane in 0..N {
            self.lanes[lane] = merge(self.lanes[lane], other.lanes[lane]);
        }
        self
    }
}

impl<const N: usize, T: Real> Derivative<T> for Tangents<N, T> {
    const TAPES: usize = 0;

    #[inline(always)]
    fn none() -> Self {
        Self { lanes: [T::zero(); N], tag: 0 }
    }

    #[inline(always)]
    fn is_none(&self) -> bool {
        self.tag == 0
    }

    #[inline(always)]
    fn unchanged(self) -> Self {
        self
    }

    #[inline(always)]
    fn scaled(self, slope: T) -> Self {
        self.merged(self, |x, _| x * slope)
    }

    #[inline(always)]
    fn combined(self, slope: T, other: Self, other_slope: T) -> Self {
        self.merged(other, |x, y| x * slope + y * other_slope)
    }

    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        self.merged(other, |x, y| x + y)
    }

    #[inline(always)]
    fn minus(self, other: Self) -> Self {
        self.merged(other, |x, y| x - y)
    }
}

impl<const N: usize, T: Real> Dual<N, T> {
    /// Runs `function` on inputs with the given tangents, and shows `visit` each output's value and tangents.
    #[inline]
    fn push_forward<R: IntoIterator<Item = Self>>(
        inputs: impl Iterator<Item = (T, [T; N])>,
        function: impl FnOnce(&[Self]) -> R,
        mut visit: impl FnMut(T, &[T; N]),
    ) {
        let tag = new_tag();
        let inputs: Vec<_> =
            inputs.map(|(primal, lanes)| Self { primal, derivative: Tangents { lanes, tag } }).collect();
        for Self { primal, derivative } in function(&inputs) {
            if !derivative.is_none() && derivative.tag != tag {
                confused();
            }
            visit(primal, &derivative.lanes);
        }
    }

    /// What `function` returns at a point, and each output's derivatives along `N` directions at once. `tangents` has
    /// each input's part of those directions.
    ///
    /// # Panics
    /// Unless there are tangents for each input.
    #[track_caller]
    pub fn jvp<R: IntoIterator<Item = Self>>(
        at: &[T],
        tangents: &[[T; N]],
        function: impl FnOnce(&[Self]) -> R,
    ) -> (Vec<T>, Vec<[T; N]>) {
        assert!(tangents.len() == at.len(), "there are {} tangents for {} inputs", tangents.len(), at.len());
        let mut results = (Vec::new(), Vec::new());
        let inputs = at.iter().copied().zip(tangents.iter().copied());
        Self::push_forward(inputs, function, |value, &lanes| results.extend([(value, lanes)]));
        results
    }

    /// The Jacobian of `function` at a point, with a row for each output. The closure runs once for every `N` inputs.
    ///
    /// ```
    /// use gradtape::{ndarray::array, scalar::Dual};
    ///
    /// let j = Dual::<2>::jacobian(&[2.0, 3.0], |x| [x[0] * x[1], -x[1], x[0]]);
    /// assert_eq!(j, array![[3.0, 2.0], [0.0, -1.0], [1.0, 0.0]]);
    /// ```
    ///
    /// # Panics
    /// If the number of outputs changes from one run to the next.
    #[track_caller]
    pub fn jacobian<R: IntoIterator<Item = Self>>(at: &[T], mut function: impl FnMut(&[Self]) -> R) -> Array2<T> {
        const { assert!(N > 0, "a Jacobian needs at least one tangent") };
        let (columns, mut entries, mut rows) = (at.len(), Vec::with_capacity(2 * at.len()), 0);
        for first in (0..columns.max(1)).step_by(N) {
            let unit = |input| array::from_fn(|lane| T::of(if first + lane == input { 1.0 } else { 0.0 }));
            let (width, mut row) = (N.min(columns - first), 0);
            Self::push_forward(at.iter().copied().zip((0..).map(unit)), &mut function, |_, lanes| {
                if first == 0 {
                    entries.resize((row + 1) * columns, T::zero());
                    rows += 1;
                }
                if row < rows {
                    entries[row * columns + first..][..width].copy_from_slice(&lanes[..width]);
                }
                row += 1;
            });
            assert!(row == rows, "the closure returns {rows} outputs at first, and then {row}");
        }
        Array2::from_shape_vec((rows, columns), entries).expect("each output has a row")
    }

    /// The gradient of `function` at a point. The closure runs once for every `N` inputs.
    pub fn grad(at: &[T], mut function: impl FnMut(&[Self]) -> Self) -> Vec<T> {
        Self::jacobian(at, |x| [function(x)]).into_raw_vec_and_offset().0
    }
}

/// The derivative of a function of one number, by forward mode.
///
/// ```
/// use gradtape::scalar::{Float, derivative};
///
/// assert_eq!(derivative(2.0, |x| derivative(x, |x| x.powi(3))), 12.0);
/// ```
pub fn derivative<T: Real>(at: T, function: impl FnOnce(Dual<1, T>) -> Dual<1, T>) -> T {
    let tag = new_tag();
    let output = function(Active { primal: at, derivative: Tangents { lanes: [T::one()], tag } }).derivative;
    if !output.is_none() && output.tag != tag {
        confused();
    }
    output.lanes[0]
}

/// What `function` returns at a point, and its derivative along `direction`, by forward mode.
///
/// # Panics
/// Unless `direction` is as long as the point.
#[track_caller]
pub fn jvp<T: Real, R: IntoIterator<Item = Dual<1, T>>>(
    at: &[T],
    direction: &[T],
    function: impl FnOnce(&[Dual<1, T>]) -> R,
) -> (Vec<T>, Vec<T>) {
    let (values, tangents) = Dual::jvp(at, direction.as_chunks().0, function);
    (values, tangents.into_flattened())
}
