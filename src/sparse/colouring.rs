//! Groups the entries of a pattern into passes.
//!
//! A full row would need a forward pass for each column, and a full column a reverse pass for each row. So the longest
//! rows are left to reverse mode and the others to forward mode, and each part is coloured greedily.

use std::cmp::Reverse;

use crate::error::Result;
use crate::tensor::Tensor;

/// The rows of a pattern, or its columns, compressed.
#[derive(PartialEq)]
pub(super) struct Lines {
    pub(super) starts: Vec<usize>,
    /// For each entry, its place within its line.
    pub(super) places: Vec<usize>,
    width: usize,
}

impl Lines {
    /// From the line and the place of each entry. Those of one line keep their order.
    pub(super) fn new<I: Iterator<Item = (usize, usize)>>([count, width]: [usize; 2], entries: impl Fn() -> I) -> Self {
        let mut starts = vec![0; count + 1];
        entries().for_each(|(line, _)| starts[line + 1] += 1);
        (0..count).for_each(|line| starts[line + 1] += starts[line]);
        let (mut places, mut next) = (vec![0; starts[count]], starts.clone());
        for (line, place) in entries() {
            places[next[line]] = place;
            next[line] += 1;
        }
        Self { starts, places, width }
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        [self.starts.len() - 1, self.width]
    }

    fn line(&self, index: usize) -> &[usize] {
        &self.places[self.starts[index]..self.starts[index + 1]]
    }

    /// The line and the place of each entry, in order.
    pub(super) fn entries(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.shape()[0]).flat_map(|line| self.line(line).iter().map(move |&place| (line, place)))
    }

    fn transposed(&self) -> Self {
        Self::new([self.width, self.shape()[0]], || self.entries().map(|(line, place)| (place, line)))
    }

    /// With no entries but in the lines that `keep` picks.
    fn filtered(&self, keep: &dyn Fn(usize) -> bool) -> Self {
        Self::new(self.shape(), || self.entries().filter(|&(line, _)| keep(line)))
    }

    /// A colour for each line that has entries, such that no two of one colour have an entry in the same place.
    fn colours(&self) -> Vec<Option<usize>> {
        let (crossing, mut colours) = (self.transposed(), vec![None; self.shape()[0]]);
        // For each colour, the last line to which it was forbidden.
        let mut forbidden_to = Vec::new();
        for line in (0..colours.len()).filter(|&line| !self.line(line).is_empty()) {
            for &place in self.line(line) {
                let earlier = crossing.line(place).iter().map_while(|&other| colours[other]);
                earlier.for_each(|colour: usize| forbidden_to[colour] = line);
            }
            let free = forbidden_to.iter().position(|&last| last != line).unwrap_or(forbidden_to.len());
            forbidden_to.resize(forbidden_to.len().max(free + 1), line);
            colours[line] = Some(free);
        }
        colours
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Forward,
    Reverse,
}

pub(super) struct Pass {
    pub(super) direction: Direction,
    /// The columns or rows that it adds up.
    pub(super) members: Tensor,
    /// The places in that sum which are entries.
    pub(super) sources: Tensor,
}

pub(super) struct Plan {
    /// The forward ones come first.
    pub(super) passes: Vec<Pass>,
    /// For each entry, its position among the sources of all the passes.
    pub(super) order: Tensor,
    /// The rows that forward passes leave alone.
    pub(super) reversed_rows: Tensor,
    pub(super) is_symmetric: bool,
}

impl Plan {
    pub(super) fn new(rows: &Lines) -> Result<Self> {
        let reversed = rows_to_reverse(rows);
        let mut is_reversed = vec![false; rows.shape()[0]];
        reversed.iter().for_each(|&row| is_reversed[row] = true);
        let of_columns = rows.filtered(&|row| !is_reversed[row]).transposed().colours();
        let of_rows = rows.filtered(&|row| is_reversed[row]).colours();
        let [forward, reverse] = [&of_columns, &of_rows].map(|it| it.iter().flatten().max().map_or(0, |last| last + 1));

        let mut members = vec![Vec::new(); forward + reverse];
        for (first, colours) in [(0, &of_columns), (forward, &of_rows)] {
            let coloured = colours.iter().enumerate().filter_map(|(line, &colour)| Some((line, colour?)));
            coloured.for_each(|(line, colour)| members[first + colour].push(line));
        }
        let source = |(row, column): (usize, usize)| match of_rows[row] {
            Some(colour) => (forward + colour, column),
            None => (of_columns[column].expect("a column with an entry has a colour"), row),
        };
        let sources = Lines::new([members.len(), 0], || rows.entries().map(source));
        let mut next = sources.starts.clone();
        let order = rows.entries().map(source).map(|(pass, _)| {
            next[pass] += 1;
            next[pass] - 1
        });
        let pass = |(index, members): (usize, &Vec<usize>)| {
            let direction = if index < forward { Direction::Forward } else { Direction::Reverse };
            let [members, sources] = [members, sources.line(index)].map(|it| indices(it.iter().copied()));
            Ok(Pass { direction, members: members?, sources: sources? })
        };
        Ok(Self {
            passes: members.iter().enumerate().map(pass).collect::<Result<_>>()?,
            order: indices(order)?,
            reversed_rows: indices(reversed.into_iter())?,
            is_symmetric: *rows == rows.transposed(),
        })
    }
}

pub(super) fn indices(positions: impl Iterator<Item = usize>) -> Result<Tensor> {
    let positions = Vec::from_iter(positions.map(|position| position as i64));
    let len = positions.len();
    Tensor::from_vec(positions, [len])
}

/// So many of the longest rows that the two parts could take the fewest passes. At a tie, reverse mode has more.
fn rows_to_reverse(rows: &Lines) -> Vec<usize> {
    let mut order = Vec::from_iter(0..rows.shape()[0]);
    order.sort_by_key(|&row| Reverse(rows.line(row).len()));
    let forward_passes = |count: usize| order.get(count).map_or(0, |&row| rows.line(row).len());
    let (mut best, mut depths, mut reverse_passes) = ((forward_passes(0), 0), vec![0; rows.width], 0);
    for (count, &row) in (1..).zip(&order) {
        for &column in rows.line(row) {
            depths[column] += 1;
            reverse_passes = depths[column].max(reverse_passes);
        }
        if reverse_passes + forward_passes(count) <= best.0 {
            best = (reverse_passes + forward_passes(count), count);
        }
    }
    order.truncate(best.1);
    order
}
