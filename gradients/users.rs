//! Gradient functions that users write.

use std::sync::Arc;

use super::reading::{Reads, Rerun};
use super::{Addition, Backward, Contribution, ContributionList, Contributions, Edge, Held, Upstream};
use crate::error::Result;
use crate::tensor::Tensor;

type Function = dyn Fn(&Backward, &mut ContributionList) -> Result<()> + Send + Sync;

pub(crate) struct UsersRule(Arc<Function>);

impl UsersRule {
    pub(crate) fn new<C: Contributions>(function: impl Fn(&Backward) -> C + Send + Sync + 'static) -> Self {
        Self(Arc::new(move |b, list| function(b).deliver(list)))
    }

    /// Calls the function, and sees to it that its results are not differentiated wrongly.
    pub(crate) fn run(&self, b: &Backward, list: &mut ContributionList) -> Result<()> {
        let reads = Reads::start();
        (self.0)(b, list)?;
        if reads.may_matter() && list.len() == b.input_count() {
            let mut gradients = take_dense(list, b.inputs)?;
            self.rerun(b).protect(&mut gradients)?;
            for (contribution, gradient) in list.iter_mut().zip(gradients).filter(|it| it.1.is_some()) {
                *contribution = gradient.into();
            }
        }
        Ok(())
    }

    fn rerun(&self, b: &Backward) -> Rerun {
        let (function, op, attrs, registry) = (self.0.clone(), b.op, b.attrs.clone(), b.registry().clone());
        let edges = [b.inputs, b.outputs].concat();
        let upstream: Vec<_> = (0..b.output_count()).map(|index| b.try_upstream(index).cloned()).collect();
        let vectors = upstream.iter().flatten().cloned().collect();
        let saved = edges.iter().filter_map(|edge| edge.held.value()).cloned().collect();
        Rerun::new(op, vectors, saved, move |other| {
            let mut edges = edges.clone();
            for edge in &mut edges {
                if let Held::Value(value) = &mut edge.held {
                    *value = other(value);
                }
            }
            let upstream = &mut upstream.iter().map(|g| Upstream::new(g.as_ref().map(other))).collect::<Vec<_>>();
            let ((inputs, outputs), mut list) = (edges.split_at(edges.len() - upstream.len()), Vec::new());
            function(&Backward { op, attrs: &attrs, inputs, outputs, upstream, registry: &registry }, &mut list)?;
            take_dense(&mut list, inputs)
        })
    }
}

/// Takes the wanted gradients that have values out of the list, as tensors.
fn take_dense(list: &mut ContributionList, inputs: &[Edge]) -> Result<Vec<Option<Tensor>>> {
    let take = |(contribution, input): (&mut Contribution, &Edge)| match std::mem::replace(
        &mut contribution.0,
        Addition::Absent,
    ) {
        Addition::Dense(gradient) if input.wanted => Ok(Some(gradient)),
        Addition::Deferred(add) if input.wanted => add(None, &input.held.header().spec).map(Some),
        other => {
            contribution.0 = other;
            Ok(None)
        }
    };
    list.iter_mut().zip(inputs).map(take).collect()
}
