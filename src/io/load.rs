//! Loading named tensors into a module's variables.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;

use super::bytes::about_tensor;
use super::cast::cast_in_range;
use super::{Entry, TensorFile};
use crate::error::{Fallible, error};
use crate::state::name_matches;
use crate::{Code, Module, Result, Tensor, TensorId, Variable, no_grad};

type Rename<'a> = Box<dyn Fn(&str) -> Result<Option<String>> + 'a>;
type Transform<'a> = Box<dyn Fn(&str, Tensor) -> Result<Tensor> + 'a>;

/// How stored tensors are matched to a module's variables. By default names, shapes and dtypes must all agree.
///
/// A variable with several names, such as a tied weight, needs only one of them. As in PyTorch, a batch norm's
/// `num_batches_tracked` may be missing. In a pattern, `*` stands for any run of characters.
///
/// ```
/// use gradtape::Tensor;
/// use gradtape::io::LoadOptions;
///
/// // Keras stores `dense/kernel` as [in, out], where a layer here has `dense.weight` as [out, in].
/// let options = LoadOptions::new()
///     .rename(|stored| Some(stored.replace("kernel", "weight").replace('/', ".")))
///     .transform(|name, t: Tensor| if name.ends_with("weight") { t.transpose(0, 1) } else { t })
///     .allow_unexpected("optimizer.*");
/// ```
#[derive(Default)]
pub struct LoadOptions<'a> {
    missing: Vec<String>,
    unexpected: Vec<String>,
    cast: bool,
    rename: Option<Rename<'a>>,
    transform: Option<Transform<'a>>,
}

impl<'a> LoadOptions<'a> {
    /// The strict default.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets variables that match `pattern` have no stored tensor, and keep their values. Calls add up.
    #[must_use]
    pub fn allow_missing(mut self, pattern: impl Into<String>) -> Self {
        self.missing.push(pattern.into());
        self
    }

    /// Lets tensors that match `pattern`, once renamed, have no variable. They are not read. Calls add up.
    #[must_use]
    pub fn allow_unexpected(mut self, pattern: impl Into<String>) -> Self {
        self.unexpected.push(pattern.into());
        self
    }

    /// Whether to convert each tensor to its variable's dtype. Values are rounded, and one that does not fit is refused.
    #[must_use]
    pub fn cast(mut self, cast: bool) -> Self {
        self.cast = cast;
        self
    }

    /// Gives each stored name to `rename`, which returns the name of a variable, or `None` to leave the tensor out.
    #[must_use]
    pub fn rename<R: Fallible<Option<String>>>(mut self, rename: impl Fn(&str) -> R + 'a) -> Self {
        self.rename = Some(Box::new(move |name| rename(name).into_result()));
        self
    }

    /// Passes each tensor, with its variable's name, through `transform` before its shape is checked.
    #[must_use]
    pub fn transform<R: Fallible<Tensor>>(mut self, transform: impl Fn(&str, Tensor) -> R + 'a) -> Self {
        self.transform = Some(Box::new(move |name, tensor| transform(name, tensor).into_result()));
        self
    }
}

impl fmt::Debug for LoadOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut options = f.debug_struct("LoadOptions");
        options.field("missing", &self.missing).field("unexpected", &self.unexpected).field("cast", &self.cast);
        options.finish_non_exhaustive()
    }
}

/// What a load left out, as its options allowed.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// The variables that kept their values.
    pub missing: Vec<String>,
    /// The stored names of the tensors that went to no variable.
    pub unused: Vec<String>,
}

impl TensorFile {
    /// Assigns each of a module's variables the tensor of its name, or, if that fails for any, none.
    ///
    /// The strings in a TensorFlow checkpoint are never unexpected: TensorFlow keeps its own notes in them.
    ///
    /// # Errors
    /// Those of [`load_tensors`] and [`Entry::read`].
    pub fn load_into(&self, module: &dyn Module, options: &LoadOptions<'_>) -> Result<LoadReport> {
        let stored = self.entries().iter().map(|entry| (entry.name().to_owned(), Stored::InFile(entry)));
        load(module, stored.collect(), options, &format!("{} does", self.location))
    }
}

/// Assigns each of a module's variables the tensor of its name, or, if that fails for any, none.
///
/// # Errors
/// [`Code::InvalidArgument`], listing every name that is missing, unexpected or
/// repeated, or has another shape or dtype; and those of the options' closures.
pub fn load_tensors(
    module: &dyn Module,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<Tensor>)>,
    options: &LoadOptions<'_>,
) -> Result<LoadReport> {
    let stored = tensors.into_iter().map(|(name, t)| (name.as_ref().to_owned(), Stored::InMemory(t.as_ref().clone())));
    load(module, stored.collect(), options, "the tensors do")
}

enum Stored<'a> {
    InFile(&'a Entry),
    InMemory(Tensor),
}

impl Stored<'_> {
    /// The entry, if its dtype is one that we lack.
    fn unreadable(&self) -> Option<&Entry> {
        match self {
            Self::InFile(entry) if entry.dtype().is_none() => Some(entry),
            _ => None,
        }
    }

    fn read(self) -> Result<Tensor> {
        match self {
            Self::InFile(entry) => entry.read(),
            Self::InMemory(tensor) => Ok(tensor),
        }
    }
}

fn load(
    module: &dyn Module,
    stored: Vec<(String, Stored)>,
    options: &LoadOptions,
    subject: &str,
) -> Result<LoadReport> {
    let variables = module.named_variables();
    let by_name: HashMap<&str, &Variable> = variables.iter().map(|(name, variable)| (&name[..], variable)).collect();
    let mut plan = Plan::default();
    no_grad(|| stored.into_iter().try_for_each(|(name, tensor)| plan.add(name, tensor, &by_name, options)))?;
    let given: HashSet<_> = plan.sources.keys().map(|name| by_name[&name[..]].id()).collect();
    for (name, variable) in variables.iter().filter(|(_, variable)| !given.contains(&variable.id())) {
        // Weights from before PyTorch 0.4.1 lack this count, and many converters drop it.
        let is_batch_count = variable.is_buffer() && name.rsplit('.').next() == Some("num_batches_tracked");
        if is_batch_count || matches_any(&options.missing, name) {
            plan.report.missing.push(name.clone());
        } else {
            plan.problems.entry("missing").or_default().push(name.clone());
        }
    }
    if !plan.problems.is_empty() {
        let lines = plan.problems.iter().map(|(kind, names)| format!("\n  {kind}: {}", names.join(", ")));
        let lines: String = lines.collect();
        return Err(error!(InvalidArgument, "{subject} not fit the module, so nothing was loaded{lines}"));
    }
    // A copy to a device may fail, so all are made before any variable changes.
    let mut placed = Vec::new();
    for (name, variable) in &variables {
        if let Some((_, value)) = plan.values.get(&variable.id()).filter(|(first_name, _)| first_name == name) {
            let value = no_grad(|| value.try_to_device(&variable.device()));
            placed.push((
                variable,
                value.map_err(|error| error.context(format_args!("`{name}`, so nothing was loaded")))?,
            ));
        }
    }
    placed.into_iter().for_each(|(variable, value)| variable.assign(value));
    Ok(plan.report)
}

/// All that a load will do, and all that stands in its way.
#[derive(Default)]
struct Plan {
    /// Each variable's next value, and the name that it came under.
    values: HashMap<TensorId, (String, Tensor)>,
    /// From the name of a variable to the stored name of its tensor.
    sources: HashMap<String, String>,
    problems: BTreeMap<&'static str, Vec<String>>,
    report: LoadReport,
}

impl Plan {
    fn add(
        &mut self,
        stored_name: String,
        stored: Stored,
        variables: &HashMap<&str, &Variable>,
        options: &LoadOptions,
    ) -> Result<()> {
        let about = |error| about_tensor(&stored_name, error);
        let name = match &options.rename {
            Some(rename) => rename(&stored_name).map_err(about)?,
            None => Some(stored_name.clone()),
        };
        let ignorable =
            |name: &str| stored.unreadable().is_some_and(|it| it.is_note) || matches_any(&options.unexpected, name);
        let Some(name) = name.filter(|name| variables.contains_key(&name[..]) || !ignorable(name)) else {
            self.report.unused.push(stored_name);
            return Ok(());
        };

        let label = if name == stored_name { name.clone() } else { format!("{name} (stored as {stored_name})") };
        let mut refuse = |kind, detail: String| {
            self.problems.entry(kind).or_default().push(format!("{label}{detail}"));
            Ok(())
        };
        let Some(&variable) = variables.get(&name[..]) else { return refuse("unexpected", String::new()) };
        if let Some(earlier) = self.sources.insert(name.clone(), stored_name.clone()) {
            return refuse("given twice", format!(" is also given by {earlier}"));
        }
        if let Some(entry) = stored.unreadable() {
            return refuse("of a dtype that gradtape lacks", format!(" is {}{}", entry.dtype_name(), entry.cure()));
        }
        let mut tensor = stored.read()?;
        if let Some(transform) = &options.transform {
            tensor = transform(&name, tensor).map_err(about)?;
        }
        if tensor.shape() != variable.shape() {
            return refuse("of another shape", format!(" is {:?} for {:?}", tensor.shape(), variable.shape()));
        }
        if variable.dtype_for(tensor.dtype()) != variable.dtype() && !options.cast {
            let detail = format!(" is {} for {}", tensor.dtype(), variable.dtype());
            return refuse("of another dtype (see `LoadOptions::cast`)", detail);
        }
        // A transposed view would make every later update of the variable a strided one.
        tensor = tensor.fetched()?.row_major()?.into_owned();
        let value = match cast_in_range(&tensor, variable.dtype()) {
            Err(error) if error.code() == Code::OutOfRange => return refuse("out of range", format!(" has {error}")),
            value => value?,
        };
        let (other_name, other) = self.values.entry(variable.id()).or_insert_with(|| (name.clone(), value.clone()));
        if *other_name != name && other.as_bytes() != value.as_bytes() {
            return refuse("given twice", format!(" is tied to {other_name}, but their values differ"));
        }
        Ok(())
    }
}

fn matches_any(patterns: &[String], name: &str) -> bool {
    patterns.iter().any(|pattern| name_matches(pattern, name))
}
