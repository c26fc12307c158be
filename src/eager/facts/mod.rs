//! What an op's definition states beside its inference and kernel. Transformations read these facts, and know no op
//! by its name.

mod axes;
mod batch;
mod call_spec;
mod forward;

pub(crate) use axes::{AxisMap, Share, Way};
pub use batch::Batch;
pub(crate) use call_spec::CallSpec;
pub use forward::Forward;
pub(crate) use forward::tangent_of_first;

use super::attrs::Attrs;
use crate::error::Result;
use crate::kernels::loops::Loop;
use crate::tensor::{DType, Tensor};

pub(crate) type BatchingRule = fn(&mut Batch) -> Result<Option<Vec<Tensor>>>;
pub(crate) type TangentRule = fn(&Forward) -> Result<Vec<Option<Tensor>>>;
/// The same outputs by other ops. It is traced.
pub(crate) type Rewriting = fn(&[Tensor], &Attrs) -> Result<Vec<Tensor>>;

pub(crate) struct Facts {
    /// Whether it is one of the catalog's own ops.
    pub(crate) is_built_in: bool,
    /// `None` if the definition does not say.
    pub(crate) axes: Option<AxisMap>,
    pub(crate) batching: Option<BatchingRule>,
    /// The attribute that holds the output's shape, and so must change when an axis does.
    pub(crate) shape_attr: Option<&'static str>,
    /// For a call that takes a mean: the same as a sum and a division, since stripes can share out a sum.
    pub(crate) as_sum: Option<fn(&Attrs) -> Option<Rewriting>>,
    pub(crate) linearity: Linearity,
    pub(crate) tangent: Option<TangentRule>,
    /// Whether the Jacobian for each input is its own transpose, as an elementwise op's diagonal one is.
    pub(crate) has_symmetric_jacobian: bool,
    pub(crate) view: View,
    pub(crate) flops: fn(&CallSpec) -> u128,
    pub(crate) identities: &'static [Identity],
    pub(crate) autocast: Autocast,
    /// For an op that is elementwise though it has a kernel of its own: its loop from one dtype to another.
    pub(crate) element_loop: Option<fn(DType, DType) -> Loop>,
    pub(crate) crossing: Option<Crossing>,
    /// Whether its kernel only runs other ops, and so serves every device.
    pub(crate) needs_no_kernel: bool,
    /// Whether the sizes of its outputs depend on the values of its inputs.
    pub(crate) has_data_dependent_shapes: bool,
    pub(crate) on_complex: Option<Rewriting>,
    /// An output of `on_complex` that is real.
    pub(crate) real_output: Option<usize>,
}

impl Facts {
    /// What is safe to assume of any op.
    pub(crate) const UNKNOWN: Self = Self {
        is_built_in: false,
        axes: None,
        batching: None,
        shape_attr: None,
        as_sum: None,
        linearity: Linearity::None,
        tangent: None,
        has_symmetric_jacobian: false,
        view: View::Never,
        flops: one_for_each_element,
        identities: &[],
        autocast: Autocast::Follows,
        element_loop: None,
        crossing: None,
        needs_no_kernel: false,
        has_data_dependent_shapes: false,
        on_complex: None,
        real_output: None,
    };
}

/// In which of its float inputs an op is linear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Linearity {
    None,
    /// In all of them together.
    Joint,
    /// The same, and it adds the others to a part of the first, so it costs only that part.
    AddsToFirst,
    /// In each of two factors. A third input is added to their product.
    Product,
    /// In this one, while the others stay as they are.
    In(usize),
}

/// Whether the outputs share the first input's memory.
#[derive(Clone, Copy)]
pub(crate) enum View {
    Never,
    /// The op shows elements as they are, and copies them only if no strides can.
    AsARule(ViewLayout),
    /// The op has work to do, but some calls have none.
    ByChance(ViewLayout),
}

/// Given whether the input is contiguous: whether the outputs are, or `None` if this call makes a copy.
pub(crate) type ViewLayout = fn(&CallSpec, bool) -> Option<bool>;

impl View {
    /// The output is the input.
    pub(crate) const WHOLE: Self = Self::AsARule(|_, is_contiguous| Some(is_contiguous));
    /// The output has strides of its own.
    pub(crate) const STRIDED: Self = Self::AsARule(|_, _| Some(false));

    pub(crate) fn is_the_rule(self) -> bool {
        matches!(self, Self::AsARule(_))
    }

    pub(crate) fn layout(self, call: &CallSpec, is_contiguous: bool) -> Option<bool> {
        match self {
            Self::Never => None,
            Self::AsARule(layout) | Self::ByChance(layout) => layout(call, is_contiguous),
        }
    }
}

/// An equation that holds for every value, NaN, the infinities and -0 among them.
#[derive(Clone, Copy)]
pub(crate) enum Identity {
    /// Outputs that have the specs of the first inputs are those inputs.
    SameIfAlike,
    /// With this value in one of two real inputs, the output is the other.
    Neutral { input: usize, value: f64 },
    /// Two calls in a row undo each other.
    Involution,
    /// From the output of that op, it gives this input back.
    TakesBack(&'static super::Op, usize),
    /// Two calls in a row are one, with the attributes that this gives from those of the first and the second.
    Composes(fn(&Attrs, &Attrs) -> Attrs),
    /// With attributes that pass this test, the output is the input.
    SameIf(fn(&Attrs) -> bool),
    /// The output repeats the input, as an elementwise op would by itself.
    Broadcasts,
}

/// The dtype in which an op should run when a model runs in mixed precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Autocast {
    /// That of its inputs.
    Follows,
    /// The half float: it is faster so, and adds up in f32 anyway.
    Half,
    /// f32: its result needs the range or the precision.
    Full,
}

/// Where an op that moves tensors between devices leaves its outputs.
#[derive(Clone, Copy)]
pub(crate) enum Crossing {
    /// On the device in this attribute.
    To(&'static str),
    /// One on each component of the device in this attribute.
    ToComponentsOf(&'static str),
    /// Where its input is.
    AndBack,
}

/// One FLOP for each element of the largest input or output.
fn one_for_each_element(call: &CallSpec) -> u128 {
    call.inputs.iter().copied().chain(call.outputs).map(|spec| spec.numel() as u128).max().unwrap_or(0)
}
