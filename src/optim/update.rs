//! One parameter's update. Half floats are updated in f32 and rounded at random, and a lazy table only in the rows that
//! have a gradient.

use crate::eager::Scope;
use crate::state::row_sums::{RowSums, TableRows};
use crate::{Attrs, Keep, Op, Result, Tensor, Variable, no_grad};

pub(super) struct Update<'a> {
    pub(super) op: &'static Op,
    pub(super) attrs: Attrs,
    pub(super) rate: Tensor,
    /// The parameter's name and the optimizer's count of steps decide how half floats are rounded.
    pub(super) name: &'a str,
    pub(super) steps: &'a Variable,
}

impl Update<'_> {
    /// `variables` are the weight and then its state, as the op takes them.
    pub(super) fn apply(&self, variables: &[&Variable], gradient: &Tensor) -> Result<()> {
        if !variables[0].has_lazy_rows() {
            return self.to_all(variables, gradient);
        }
        let is_here = !Scope::is_active() && variables.iter().all(|it| it.handle().opaque_contents().is_none());
        no_grad(|| match RowSums::of(gradient).filter(|_| is_here && gradient.spec() == variables[0].spec()) {
            Some(sums) => self.to_rows(variables, sums.rows()?),
            None => self.where_used(variables, gradient, &is_used(gradient)),
        })
    }

    fn to_all(&self, variables: &[&Variable], gradient: &Tensor) -> Result<()> {
        let weight = variables[0];
        if !weight.dtype().is_half() {
            let inputs = variables.iter().map(|variable| variable.handle()).chain([gradient, &self.rate]);
            return self.op.run(&Vec::from_iter(inputs), &self.attrs).map(drop);
        }
        no_grad(|| {
            let wide = {
                // It belongs beside the weight's state, whatever device's scope is open.
                let _unscoped = (!Scope::is_tracing()).then(|| Scope::enter(None));
                Variable::buffer(weight.read().widened())
            };
            self.to_all(&[&[&wide], &variables[1..]].concat(), &gradient.widened())?;
            weight.assign(wide.read().rounded_randomly(weight.dtype(), self.name, &self.steps.read()));
            Ok(())
        })
    }

    /// Updates every row, and puts back those that were not used.
    fn where_used(&self, variables: &[&Variable], gradient: &Tensor, is_used: &Tensor) -> Result<()> {
        let before = Vec::from_iter(variables.iter().filter(|it| has_rows(it)).map(|it| (it, it.read())));
        self.to_all(variables, gradient)?;
        before.into_iter().for_each(|(variable, before)| variable.assign(is_used.select(*variable, before)));
        Ok(())
    }

    /// Updates copies of some rows, and writes them back.
    fn to_rows(&self, variables: &[&Variable], TableRows { indices, values }: &TableRows) -> Result<()> {
        let part =
            |&it: &&Variable| if has_rows(it) { Variable::buffer(it.read().take(indices, 0)) } else { it.clone() };
        let (parts, is_used) = (Vec::from_iter(variables.iter().map(part)), is_used(values));
        match is_used.all(..).item() {
            true => self.to_all(&Vec::from_iter(&parts), values)?,
            false => self.where_used(&Vec::from_iter(&parts), values, &is_used)?,
        }
        let mut tables = variables.iter().zip(parts).filter(|(variable, _)| has_rows(variable));
        tables.try_for_each(|(table, part)| write_rows(table, indices.values(), &*part.read().row_major()?))
    }
}

/// All state does, but a count of steps.
fn has_rows(variable: &Variable) -> bool {
    !variable.shape().is_empty()
}

fn is_used(gradient: &Tensor) -> Tensor {
    gradient.ne(0.0).any(Keep(Vec::from_iter(1..gradient.rank())))
}

fn write_rows(table: &Variable, indices: &[i64], rows: &Tensor) -> Result<()> {
    let (mut table, width) = (table.cell().lock_writable()?, rows.shape()[1..].iter().product::<usize>());
    crate::tensor::with_element!(rows.dtype(), T => {
        let table = table.values_mut::<T>();
        for (&index, row) in indices.iter().zip(rows.values::<T>().chunks(width.max(1))) {
            table[index as usize * width..][..width].copy_from_slice(row);
        }
    });
    Ok(())
}
