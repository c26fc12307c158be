//! A structure whose tensors have been taken out, to be filled with others.

use super::tensors::{Mark, Returned, Tensors, missing, note, outline, visit_part};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{Tensor, TensorId};

pub(super) struct Skeleton<T> {
    hollow: T,
    /// All that can be told of the structure, but for which variables its `Gradients` are.
    frame: Vec<Mark>,
    places: Vec<Place>,
}

/// Where one tensor goes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    /// How much of the frame comes before it.
    position: usize,
    /// The variable whose gradient it is.
    variable: Option<TensorId>,
    /// Whether the structure can do without it.
    is_optional: bool,
}

/// For each place of a structure, its position among the tensors of each of two others, if they have it.
type Sources = Vec<[Option<usize>; 2]>;

impl<T: Tensors> Skeleton<T> {
    pub(super) fn of(mut hollow: T) -> (Self, Vec<Tensor>) {
        let (mut tensors, start) = (Vec::new(), std::ptr::from_ref(&hollow).addr());
        let marks = outline(&mut || {
            visit_part(&mut hollow, &mut |tensor| {
                // This tells apart the fields of a user's own struct.
                let offset = std::ptr::from_ref(tensor).addr().wrapping_sub(start);
                note(|| Mark::Tensor { offset: (offset < size_of::<T>()).then_some(offset) });
                tensors.push(std::mem::replace(tensor, Tensor::absent().clone()));
            })
        });
        let (frame, places) = split(marks);
        (Self { hollow, frame, places }, tensors)
    }

    /// Takes the tensors out of `value`, which must have this structure.
    pub(super) fn take_from(&self, value: T, what: &str) -> Result<Vec<Tensor>> {
        let (other, tensors) = Self::of(value);
        let (was, now) = (self.places.len(), other.places.len());
        ensure!(was == now, "{what} changed from {was} tensors to {now}");
        ensure!(other.frame == self.frame && other.places == self.places, "{what} changed its structure: {CURE}");
        Ok(tensors)
    }

    /// The structure again, with the next tensors.
    pub(super) fn fill(&self, tensors: &mut dyn Iterator<Item = Tensor>) -> T {
        let mut value = self.hollow.clone();
        value.visit_tensors(&mut |tensor| *tensor = tensors.next().expect("there is a tensor for each place"));
        value
    }

    /// The structure that serves for either of two branches, whose `Gradients` alone may differ.
    pub(super) fn united(&self, other: &Self) -> Result<(Self, Sources)> {
        let mut hollow = self.hollow.clone();
        hollow.add_places(&other.hollow);
        let (united, _) = Self::of(hollow);
        let sources = sources_of(&united.places, [&self.places, &other.places]).filter(|_| self.frame == other.frame);
        Ok((united, sources.ok_or_else(differing_branches)?))
    }

    /// The flags of those of its `tensors` that may be absent, and that the structure can do without.
    pub(super) fn flags(&self, tensors: &[Tensor]) -> Vec<(usize, Tensor)> {
        let optional = tensors.iter().enumerate().filter(|&(at, _)| self.places[at].is_optional);
        optional.filter_map(|(at, tensor)| Some((at, tensor.presence_flag()?))).collect()
    }
}

const CURE: &str = "the same `Option`s must be `None`, and the same variants, lengths and variables appear";

fn differing_branches() -> Error {
    error!(InvalidArgument, "the branches return different structures: {CURE}")
}

fn split(marks: Vec<Mark>) -> (Vec<Mark>, Vec<Place>) {
    let (mut frame, mut places, mut variable) = (Vec::new(), Vec::new(), None);
    for mark in marks {
        match mark {
            Mark::Gradient(id) => variable = Some(id),
            Mark::Tensor { .. } => {
                let is_optional = variable.is_some() || frame.last() == Some(&Mark::Optional);
                frame.extend(variable.is_none().then_some(mark));
                places.push(Place { position: frame.len(), variable: variable.take(), is_optional });
            }
            Mark::Length(_) | Mark::Variant(_) | Mark::Optional | Mark::Gradients => frame.push(mark),
        }
    }
    (frame, places)
}

/// `None` if one of the two has a place that `united` lacks.
fn sources_of(united: &[Place], sides: [&[Place]; 2]) -> Option<Sources> {
    let positions: hashbrown::HashMap<_, _> = united.iter().zip(0..).collect();
    let mut sources = vec![[None; 2]; united.len()];
    for (side, places) in sides.into_iter().enumerate() {
        for (at, place) in places.iter().enumerate() {
            let index: usize = *positions.get(place)?;
            sources[index][side] = Some(at);
        }
    }
    Some(sources)
}

/// Takes the flags at the end of `results`, one for each of `flagged`, and marks what they say is absent.
pub(super) fn apply_flags(results: &mut Vec<Tensor>, flagged: &[usize], is_traced: bool) -> Result<()> {
    for (flag, &at) in results.split_off(results.len() - flagged.len()).into_iter().zip(flagged) {
        if is_traced && flag.is_opaque() {
            results[at] = results[at].present_if(&flag);
        } else if !flag.try_item::<bool>()? {
            results[at] = missing().clone();
        }
    }
    Ok(())
}

/// The tensors of what a closure returned. Its structure is left in `skeleton`.
pub(super) fn take_apart<R: Returned>(returned: R, skeleton: &mut Option<Skeleton<R::Value>>) -> Result<Vec<Tensor>> {
    let (structure, tensors) = Skeleton::of(returned.into_value()?);
    *skeleton = Some(structure);
    Ok(tensors)
}

/// The inverse of [`take_apart`], once the closure has run.
pub(super) fn put_together<T: Tensors>(skeleton: Option<Skeleton<T>>, tensors: Vec<Tensor>) -> T {
    skeleton.expect("the closure has run").fill(&mut tensors.into_iter())
}
