//! A run's place in its data and its history, and the forms in which they are stored.

use serde_json::json;

use super::metrics::Totals;
use super::{EpochReport, Metrics};

#[derive(Debug, Default)]
pub(super) struct Position {
    pub(super) steps: usize,
    /// How many steps of the epoch that is under way are done.
    pub(super) batch: usize,
    /// The sums over their batches.
    pub(super) totals: Totals,
    pub(super) history: Vec<EpochReport>,
}

// Floats are stored by their bits, since a resumed run must report the same figures and JSON has no NaN.
type StoredMetrics = Vec<(String, u64)>;
type StoredEpoch = (usize, StoredMetrics, Option<StoredMetrics>);

type StoredTotals = Vec<(String, u64, usize)>;

impl Position {
    /// All of it as text, as ranks exchange it and as the first version of checkpoints held it.
    pub(super) fn encode(&self) -> String {
        let stored =
            |metrics: &Metrics| metrics.0.iter().map(|(name, value)| (name.clone(), value.to_bits())).collect();
        let epoch = |epoch: &EpochReport| (epoch.steps, stored(&epoch.train), epoch.validation.as_ref().map(stored));
        let history: Vec<StoredEpoch> = self.history.iter().map(epoch).collect();
        json!((self.steps, self.batch, self.stored_totals(), history)).to_string()
    }

    pub(super) fn decode(text: &str) -> Option<Self> {
        let (steps, batch, totals, history): (_, _, _, Vec<StoredEpoch>) = serde_json::from_str(text).ok()?;
        let metrics =
            |stored: StoredMetrics| Metrics(stored.into_iter().map(|(n, bits)| (n, f64::from_bits(bits))).collect());
        let history = history.into_iter().zip(1..).map(|((steps, train, validation), epoch): (StoredEpoch, _)| {
            EpochReport { epoch, steps, train: metrics(train), validation: validation.map(metrics) }
        });
        Self::assemble(steps, batch, totals, history.collect())
    }

    fn stored_totals(&self) -> StoredTotals {
        self.totals.0.iter().map(|(name, sum, count)| (name.clone(), sum.to_bits(), *count)).collect()
    }

    /// `None` if the counts contradict each other.
    fn assemble(steps: usize, batch: usize, totals: StoredTotals, history: Vec<EpochReport>) -> Option<Self> {
        let totals = Totals(totals.into_iter().map(|(name, sum, count)| (name, f64::from_bits(sum), count)).collect());
        let closed = history.last().map_or(0, |epoch| epoch.steps);
        let is_sound = closed.checked_add(batch) == Some(steps) && history.is_sorted_by(|a, b| a.steps < b.steps);
        is_sound.then_some(Self { steps, batch, totals, history })
    }
}

/// The names of an epoch's figures of training, and of validation.
type Columns = (Vec<String>, Option<Vec<String>>);

/// The history as numbers, to which each epoch is added once, so that a save only has to copy them.
#[derive(Default)]
pub(super) struct Ledger {
    columns: Vec<Columns>,
    /// For each epoch: which of the columns it has, its count of steps, and the bits of its figures.
    numbers: Vec<i64>,
    epochs: usize,
}

impl Ledger {
    /// A short text, and the numbers that go with it.
    pub(super) fn store(&mut self, position: &Position) -> (String, Vec<i64>) {
        position.history[self.epochs..].iter().for_each(|epoch| self.add(epoch));
        let text = json!((position.steps, position.batch, position.stored_totals(), &self.columns));
        (text.to_string(), self.numbers.clone())
    }

    fn add(&mut self, epoch: &EpochReport) {
        let names = |metrics: &Metrics| metrics.0.iter().map(|(name, _)| name.clone()).collect();
        let columns = (names(&epoch.train), epoch.validation.as_ref().map(names));
        let index = self.columns.iter().position(|known| *known == columns).unwrap_or(self.columns.len());
        if index == self.columns.len() {
            self.columns.push(columns);
        }
        let figures = epoch.train.iter().chain(epoch.validation.iter().flat_map(Metrics::iter));
        self.numbers.extend([index as i64, epoch.steps as i64]);
        self.numbers.extend(figures.map(|(_, value)| value.to_bits() as i64));
        self.epochs += 1;
    }

    pub(super) fn read(text: &str, numbers: &[i64]) -> Option<Position> {
        let (steps, batch, totals, columns): (_, _, _, Vec<Columns>) = serde_json::from_str(text).ok()?;
        let (mut numbers, mut history) = (numbers.iter().copied(), Vec::new());
        while let Some(index) = numbers.next() {
            let (train, validation) = columns.get(usize::try_from(index).ok()?)?;
            let steps = numbers.next()?.try_into().ok()?;
            let mut read = |names: &[String]| {
                let figure = |name: &String| Some((name.clone(), f64::from_bits(numbers.next()? as u64)));
                names.iter().map(figure).collect::<Option<_>>().map(Metrics)
            };
            let train = read(train)?;
            let validation = match validation {
                Some(names) => Some(read(names)?),
                None => None,
            };
            history.push(EpochReport { epoch: history.len() + 1, steps, train, validation });
        }
        Position::assemble(steps, batch, totals, history)
    }
}
