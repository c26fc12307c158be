//! The small core to which every op decomposes.

/// What a node of a [decomposed](crate::function::Function::decomposed) graph computes. A back end is one `match`
/// over it. The shapes and dtypes of the operands and results are in the graph, and are not repeated here.
///
/// These hold unless a variant says otherwise:
/// - There is one result, and it has the one dtype of the operands. Any axis may be empty.
/// - The operands of an elementwise primitive, from `Neg` to `Imag`, broadcast as in NumPy. No others do.
/// - Floats follow IEEE 754 and C's library, at NaN and the infinities too. Halves are computed on and added up in
///   f32, and rounded once. Terms may be added in any order. Integers wrap.
/// - Arithmetic on complex numbers is decomposed into that on their parts. So they reach only `Select`, the primitives
///   that arrange, `Take`, `Gather`, control flow, and those that say so.
/// - A primitive never fails, and may be run on the garbage that follows a failed check.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Primitive {
    /// The operand itself.
    Identity,

    /// `-x`, for floats and integers.
    Neg,
    /// `|x|`, for floats and signed integers. That of the least integer is itself.
    Abs,
    /// -1, 0 or 1, for floats and signed integers. That of NaN is NaN, and that of -0 is either zero.
    Sign,
    /// A float, rounded down.
    Floor,
    /// A float, rounded up.
    Ceil,
    /// The whole number nearest to a float, and the even one at a tie.
    Round,
    /// The square root of a float.
    Sqrt,
    /// `1 / sqrt(x)`, for floats.
    Rsqrt,
    /// `eˣ`, for floats.
    Exp,
    /// `eˣ - 1`, for floats. It is accurate near 0.
    Expm1,
    /// The natural logarithm of a float.
    Log,
    /// `log(1 + x)`, for floats. It is accurate near 0.
    Log1p,
    /// The sine of a float.
    Sin,
    /// The cosine of a float.
    Cos,
    /// The tangent of a float.
    Tan,
    /// The hyperbolic tangent of a float.
    Tanh,
    /// The error function of a float.
    Erf,
    /// `1 - erf(x)`, for floats. It is accurate for large `x`.
    Erfc,
    /// `log |Γ(x)|`, for floats. It is +∞ at the poles and at both infinities.
    Lgamma,
    /// The derivative of `Lgamma`. It is ∓∞ at ±0, and NaN at the other poles and at -∞.
    Digamma,
    /// Of `x` and `order`, a whole number held as a float: that derivative of `Digamma`, which is order 0. At the poles
    /// a higher order is +∞ if it is odd, and -∞ if it is even.
    Polygamma,

    /// `x + y`, for floats and integers.
    Add,
    /// `x - y`, for floats and integers.
    Sub,
    /// `x · y`, for floats and integers.
    Mul,
    /// `x / y`, for floats.
    Div,
    /// The exact remainder of `x / y` rounded toward zero, for floats, as C's `fmod`.
    Rem,
    /// `xʸ`, for floats, as C's `pow`.
    Pow,
    /// Of `y` and `x`, floats: the angle of the point (`x`, `y`), as C's `atan2`.
    Atan2,
    /// The larger of two floats or integers, or NaN if either is. Of -0 and +0 it is either.
    Maximum,
    /// The smaller of two floats or integers, or NaN if either is. Of -0 and +0 it is either.
    Minimum,

    /// Whether both of two bools are true, or the bits that two i64s share.
    And,
    /// Whether either of two bools is true.
    Or,
    /// Whether a bool is false.
    Not,
    /// Of two i64s: the bits of the first, moved down by the second, which is from 0 to 63. Zeros come in at the top.
    ShiftRight,
    /// A bool, from two operands of any one dtype. NaN makes all but `NotEqual` false, -0 equals +0, and false is less
    /// than true.
    Compare(Comparison),
    /// Of a bool, `x` and `y`: `x` where it is true, and `y` elsewhere. What is not chosen has no effect.
    Select,
    /// The operand in the result's dtype, as by Rust's `as`. A float becomes an integer by rounding toward zero: it
    /// saturates, and NaN gives 0. An integer becomes a narrower one by wrapping. All but zero is true, NaN included.
    Cast,
    /// The same bits in the result's dtype: f32 as i32, f64 as i64, or the other way.
    Bitcast,
    /// Complex numbers, from their real and imaginary parts: c64 from f32s, and c128 from f64s.
    Complex,
    /// The real part of a complex number.
    Real,
    /// The imaginary part of a complex number.
    Imag,

    /// With no operand, the vector 0, 1, 2 and so on, of i32 or i64.
    Iota,
    /// From the i64s `[key, draw]`, i64s in the result's shape. In row-major order, elements `2n` and `2n + 1` are the
    /// block `[a, b, c, d]` of Philox4x32-10, as `a | b << 32` and `c | d << 32`. Its key is `key`, and its counter `n`
    /// and then `draw`, each as two words with the low one first.
    ///
    /// If the operand has more axes than its last, the result begins with them, and has such a draw for each pair.
    RandomBits,

    /// The same elements, in row-major order, in the result's shape.
    Reshape,
    /// The operand, repeated to fill the result's shape by NumPy's rule.
    Broadcast,
    /// The operand with its axes in another order.
    Permute {
        /// For each axis of the result, the operand's.
        axes: Vec<usize>,
    },
    /// The operand with the order of its elements reversed along some axes.
    Reverse {
        /// In rising order.
        axes: Vec<usize>,
    },
    /// Evenly spaced elements along each axis, as many as the result has. All lie within the operand.
    Slice {
        /// For each axis, the first position. It is 0 where the result is empty.
        starts: Vec<usize>,
        /// For each axis, the distance to the next, at least 1.
        steps: Vec<usize>,
    },
    /// The first operand, with a block replaced by the second, which has its rank and fits within it.
    UpdateSlice {
        /// For each axis, where the block begins.
        starts: Vec<usize>,
    },
    /// The first operand, surrounded and spaced out by copies of the second, a scalar.
    Pad {
        /// For each axis, how many come before the first element.
        before: Vec<usize>,
        /// For each axis, how many come after the last.
        after: Vec<usize>,
        /// For each axis, how many come between two neighbours.
        between: Vec<usize>,
    },
    /// One or more operands, joined.
    Concat {
        /// The only axis along which their sizes may differ.
        axis: usize,
    },

    /// Of `x` and `indices`, i32 or i64 of any shape: the slices of `x` at those positions, as NumPy's `take`.
    ///
    /// Here and in the next three, decompositions keep each index in range. One that is not may stand for any other,
    /// or add nothing.
    Take {
        /// The axis of `x`, never empty, that the axes of `indices` replace.
        axis: usize,
    },
    /// Of `x`, `indices` and `values`: `x`, with `values` added where `Take` would read them. Repeated indices add up.
    /// The dtype is neither bool nor a half.
    TakeAdd {
        /// As for `Take`.
        axis: usize,
    },
    /// Of `x` and `indices`, i32 or i64: an element for each index, as NumPy's `take_along_axis`.
    Gather {
        /// The axis of `x`, never empty, that is indexed. Along all others the two have equal sizes.
        axis: usize,
    },
    /// Of `x`, `indices` and `values`: `x`, with `values` added where `Gather` would read them. Repeated indices add
    /// up. The dtype is neither bool nor a half.
    ScatterAdd {
        /// As for `Gather`.
        axis: usize,
    },

    /// The elements along some axes, combined. The result lacks those axes.
    Reduce {
        /// How they are combined. For `Max` and `Min` none of the axes is empty.
        reducer: Reducer,
        /// At least one, in rising order.
        axes: Vec<usize>,
    },
    /// Each element, combined with all before it along an axis.
    Cumulate {
        /// `Sum` or `Product`.
        reducer: Reducer,
        /// The axis.
        axis: usize,
    },
    /// The floats under each place of a window, combined. Padding counts as 0 in a sum, and as -∞ in a maximum.
    ReduceWindows {
        /// `Sum` or `Max`.
        reducer: Reducer,
        /// One for each of the last axes. No padding is negative.
        stencils: Vec<Stencil>,
    },
    /// The i64 position of the largest element, of any dtype: the first NaN, or else the first of equals.
    ArgMax {
        /// The axis, never empty, which the result lacks.
        axis: usize,
    },
    /// The i64 position of the smallest element, of any dtype: the first NaN, or else the first of equals.
    ArgMin {
        /// The axis, never empty, which the result lacks.
        axis: usize,
    },
    /// The i64 positions that put elements of any dtype in order. Equals keep their order, in either direction. The two
    /// zeros are equal, and all NaNs are equal and larger than +∞.
    ArgSort {
        /// The axis. Where the result is shorter along it, it has the first so many positions.
        axis: usize,
        /// Whether the largest comes first.
        descending: bool,
    },

    /// Sums of products of two tensors of floats or integers. The result has the batch axes, then the left operand's
    /// remaining axes, and then the right one's.
    Contract {
        /// The axes of the left operand and of the right that go together, pair by pair, and are kept.
        batch: [Vec<usize>; 2],
        /// Those that go together, and are summed over.
        summed: [Vec<usize>; 2],
    },
    /// Slides the floats `[filters, channels / groups, taps..]`, the second operand, over `[batch, channels, sizes..]`
    /// without flipping them, to give `[batch, filters, places..]`. Padding is zeros.
    Convolution {
        /// One for each spatial axis. Padding at the end may be negative.
        stencils: Vec<Stencil>,
        /// How many runs of channels and filters there are that do not mix.
        groups: usize,
    },
    /// From a tensor like a `Convolution`'s result, and its weight: the gradient for its input, whose last position,
    /// with the padding, is the last that a window covers.
    ConvolutionTranspose {
        /// Those of that convolution.
        stencils: Vec<Stencil>,
        /// That of that convolution.
        groups: usize,
    },
    /// From a `Convolution`'s input, and a tensor like its result: the gradient for its weight.
    ConvolutionWeightGradient {
        /// Those of that convolution.
        stencils: Vec<Stencil>,
        /// That of that convolution.
        groups: usize,
    },

    /// The discrete Fourier transform of complex numbers: `y[k] = Σ x[t] exp(-2πi k t / n)` along each of some axes.
    Fft {
        /// Any number, in rising order. None is empty.
        axes: Vec<usize>,
    },

    /// The lower triangular `L`, with zeros above, for which `L Lᵀ` is a symmetric matrix. If that is not positive
    /// definite, some element of the diagonal is NaN or not positive.
    ///
    /// This and the next five take f64 matrices that are not empty, in the last two axes. Any others are a batch.
    /// `Lu`, `Eigh` and `Svd` also take c128 ones. Then the matrix of `Eigh` is Hermitian, `Svd` gives `Vᴴ`, vectors have
    /// any phase, and eigenvalues and singular values are f64.
    Cholesky,
    /// Of a triangular `a` and of `b`, with equal batches: the `x` for which `a x = b`. A zero on the diagonal gives
    /// any values.
    SolveTriangular {
        /// Whether `a` is the upper triangle or the lower. The other is not read.
        upper: bool,
    },
    /// Elimination with partial pivoting, of a square matrix. It goes on past a column of zeros. The three results are
    /// `L` and `U` in one matrix, without the ones on the diagonal of `L`; for each row of `L U`, the i64 row of the
    /// operand that it equals; and the sign of that permutation, as f64.
    Lu,
    /// The thin factors `Q` and `R` of a finite matrix that is not wide. `R` has zeros below, and any signs on, its
    /// diagonal.
    Qr,
    /// The eigenvalues of a finite symmetric matrix, in rising order.
    Eigh {
        /// Whether a second result has the eigenvectors as columns, of any sign.
        vectors: bool,
    },
    /// The singular values `S` of a finite matrix, in falling order.
    Svd {
        /// Whether the results are the thin `U`, `S` and `Vᵀ`, with vectors of any sign.
        vectors: bool,
    },

    /// Runs one of the node's two bodies: the first if the first operand, a single bool, is true. The other operands
    /// are its arguments.
    Cond,
    /// Runs the node's body for each position along the first axis of the scanned operands. The body takes what is
    /// carried, a slice of each of those, and the remaining operands. It returns what is carried on, and then values
    /// that are stacked by position. The results are what is carried at the end, and those stacks.
    Scan {
        /// How many operands, from the first, are carried from step to step.
        carried: usize,
        /// How many after those are scanned, at least one.
        scanned: usize,
        /// Whether it goes from the last position to the first.
        reverse: bool,
    },
    /// Runs the node's second body for as long as the last result of its first, a single bool, is true. Both take all
    /// the operands, and return new values for the first few. The results are the last values of those that the second
    /// body returns.
    While,
}

/// The relation that [`Primitive::Compare`] tests, of its first operand to its second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Comparison {
    /// `==`.
    Equal,
    /// `!=`.
    NotEqual,
    /// `<`.
    Less,
    /// `<=`.
    LessEqual,
    /// `>`.
    Greater,
    /// `>=`.
    GreaterEqual,
}

/// How a [`Primitive`] combines many elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reducer {
    /// Adds them, from 0. The dtype is neither bool nor a half.
    Sum,
    /// Multiplies them, from 1. The dtype is neither bool nor a half.
    Product,
    /// The largest, or NaN if there is one. Of bools, whether any is true.
    Max,
    /// The smallest, or NaN if there is one. Of bools, whether all are true.
    Min,
}

/// How a window of a [`Primitive`] slides along one axis. It takes every place at which it fits the padded axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Stencil {
    /// How many taps it has, at least 1.
    pub size: usize,
    /// The distance between neighbouring places, at least 1.
    pub stride: usize,
    /// The distance between neighbouring taps, at least 1.
    pub dilation: usize,
    /// How many positions are added at the start and at the end. A negative number cuts some off.
    pub padding: [isize; 2],
}
