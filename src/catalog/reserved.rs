//! The names of the ops of version 0.1. These lists never change: a user may already have any other name.

/// `register_op` refuses these.
const LISTED: &str = "
    Abs Acos Acosh AdamUpdate Add AllGather AllReduce ArgMax ArgMin ArgSort Asin Asinh Assign AssignAdd AssignSlice
    AssignSub Atan Atan2 Atanh Attention AttentionGradient AvgPool AvgPoolGrad BatchNorm BatchNormGrad Broadcast
    BroadcastTo Cast Ceil CheckClose CheckNumerics CheckRange CheckShape Cholesky Clamp ClipGradient Cofactors
    Concat Contiguous Contract Conv ConvTranspose ConvWeightGradient Cos Cosh CrossEntropy CrossEntropyGrad CumProd
    CumSum Det DiagEmbed Diagonal Digamma Div Eigh Eigvalsh Elu Equal Erf Erfc Exp Expm1 Flip Floor Gather Gelu
    GeluGrad GeluTanh GeluTanhGrad Greater GreaterEqual GroupNorm GroupNormGrad Hypot Inverse IsFinite IsNan
    LayerNorm LayerNormGrad LeakyRelu Less LessEqual Lgamma Linear Log Log1p Log2 LogAddExp LogSigmoid LogSoftmax
    LogSoftmaxGrad LogSumExp LogicalAnd LogicalNot LogicalOr MatMul Max MaxPool MaxPoolGrad MaxPoolGradGrad Maximum
    Mean Min Minimum Mul Neg NextStream Norm NotEqual OneHot Pack Permute Polygamma Pow Prod Qr RandomBernoulli
    RandomBits RandomCategorical RandomIntegers RandomNormal RandomUniform ReadVariable Recip Recurrence Relu
    ReluGrad Reshape Resize ResizeGrad RmsNorm RmsNormGrad RmsPropUpdate Round Rsqrt SLogDet ScaleGradient
    ScatterAdd Select SgdUpdate Sigmoid SigmoidGrad Sign Silu Sin Sinh Slice SliceAdd SliceAssign Softmax
    SoftmaxGrad Softplus Solve SolveTriangular Split Sqrt Square StopGradient Sub Sum Svd Svdvals Take TakeAdd Tan
    Tanh TanhGrad ToDevice Unpack XLogY";

/// `register_op` takes these, but a graph has always had the built-in ops under them.
const OF_GRAPHS: [&str; 5] = ["Cond", "Derivative", "NewVariable", "Scan", "While"];

pub(super) fn is_reserved(name: &str) -> bool {
    LISTED.split_whitespace().any(|reserved| reserved == name)
}

pub(super) fn is_reserved_in_graphs(name: &str) -> bool {
    OF_GRAPHS.contains(&name)
}
