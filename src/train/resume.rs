//! A trainer's checkpoint: writing it, and going on from it.

use std::collections::HashSet;
use std::path::Path;

use super::base::Base;
use super::checkpoint::Variables;
use super::contents::Contents;
use super::position::{Ledger, Position};
use super::session::Session;
use super::trainer::LOSS_SCALE;
use super::{Autosave, Checkpoint};
use crate::io::{LoadOptions, TensorFile};
use crate::{Code, DType, Error, Result, Tensor, Variable};

const POSITION_KEY: &str = "gradtape.trainer.position";
const DATA_KEY: &str = "gradtape.trainer.data";
const BEST_EPOCH_KEY: &str = "gradtape.trainer.best_epoch";

const OPTIMIZER_STATE: &str = "trainer.optimizer.state.";
const BEST: &str = "trainer.best";
const HISTORY: &str = "trainer.history";
const FIGURES: &str = "figures";

impl<const N: usize> Session<'_, '_, N> {
    pub(super) fn checkpoint(&self) -> Checkpoint<'_> {
        let trainable_only = self.trainer.autosave.as_ref().is_some_and(|autosave| autosave.trainable_only);
        let checkpoint = self.trainer.whole_state().trainable_only(trainable_only);
        match &self.best {
            Some(best) => checkpoint.with(BEST, &best.kept),
            None => checkpoint,
        }
    }

    pub(super) fn write(&mut self) -> Result<()> {
        let Some(autosave) = &self.trainer.autosave else { return Ok(()) };
        let (position, figures) = self.saves.ledger.store(&self.run.position);
        let history = Variables(vec![(FIGURES.into(), Variable::buffer(Tensor::from(figures)))]);
        let mut checkpoint = self.checkpoint().with(HISTORY, &history).note(POSITION_KEY, position);
        if let Some(best) = &self.best {
            checkpoint = checkpoint.note(BEST_EPOCH_KEY, best.epoch);
        }
        let base = self.saves.base.unchanged_in(self.trainer.step.model);
        checkpoint.note(DATA_KEY, self.course()).save_without(base, &autosave.path)?;
        self.saves.last_step = Some(self.run.steps());
        Ok(())
    }

    /// Loads the checkpoint or, if there is none yet, writes the first.
    pub(super) fn resume(&mut self) -> Result<()> {
        let Some(autosave) = self.trainer.autosave.clone() else { return Ok(()) };
        let file = match TensorFile::open(&autosave.path) {
            Err(error) if error.code() == Code::NotFound => None,
            opened => Some(opened?),
        };
        if let Some(file) = &file {
            let refuse = |error: Error| error.context(format_args!("cannot resume from {}", autosave.path.display()));
            self.load(file, &autosave).map_err(refuse)?;
        }
        if autosave.trainable_only {
            self.saves.base = Base::of(self.trainer.step.model, file.as_ref());
        }
        // A path that cannot be written should fail now, and not after an epoch.
        if file.is_none() { self.write() } else { Ok(()) }
    }

    fn load(&mut self, file: &TensorFile, autosave: &Autosave) -> Result<()> {
        let contents = Contents::of(file)?;
        let position = self.read_position(file, &contents)?;
        let (best_epoch, is_kept) = self.find_best(&contents, &position)?;
        let stored_best = |name: &str| file.entry(&format!("{BEST}.{name}")).is_some();
        if let Some(best) = &mut self.best {
            best.follow(|name, _| stored_best(name));
        }

        let rate = self.trainer.step.optimizer.learning_rate();
        let given_rate = rate.read();
        let checkpoint = self.checkpoint().allow_other_base(autosave.allow_other_base);
        let may_lack = self.state_of_thawed(file).into_iter().chain([BEST, LOSS_SCALE].map(|part| format!("{part}.*")));
        checkpoint.load_file(file, &contents, may_lack.fold(LoadOptions::new(), LoadOptions::allow_missing))?;
        let dropped = contents.parts.iter().filter(|part| *part != HISTORY && !checkpoint.has_part(part));
        let mut notices: Vec<_> = dropped.map(|part| dropped_part(&autosave.path, part)).collect();
        if autosave.override_learning_rate {
            rate.assign(&given_rate);
        } else if rate.read() != given_rate {
            notices.push(stored_rate_wins(&rate.read(), &given_rate));
        }

        if let Some(best) = &mut self.best {
            // What the file lacks was frozen until now, so it has not changed since the best epoch.
            best.keep(best_epoch, |name| !(is_kept && stored_best(name)));
        }
        self.saves.last_step = Some(position.steps);
        (self.run.position, self.run.notices, self.run.resumed) = (position, notices, true);
        Ok(())
    }

    /// Patterns for the optimizer's state of each parameter that has none in a file in which others do. It starts afresh.
    fn state_of_thawed(&self, file: &TensorFile) -> Vec<String> {
        let states = file.entries().iter().filter_map(|entry| entry.name().strip_prefix(OPTIMIZER_STATE));
        let trained: HashSet<_> = states.filter_map(|name| Some(name.rsplit_once('.')?.0)).collect();
        let names = self.trainer.step.model.trainable_variables().into_iter().map(|(name, _)| name);
        let thawed = names.filter(|name| !trained.is_empty() && !trained.contains(&name[..]));
        thawed.map(|name| format!("{OPTIMIZER_STATE}{name}.*")).collect()
    }

    /// All that decides which examples a step gets.
    fn course(&self) -> String {
        match self.trainer.batches_per_step {
            1 => self.data.to_string(),
            batches => format!("{}, with {batches} batches to a step", self.data),
        }
    }

    fn read_position(&self, file: &TensorFile, contents: &Contents) -> Result<Position> {
        let (Some(text), Some(data)) = (contents.notes.get(POSITION_KEY), contents.notes.get(DATA_KEY)) else {
            return Err(unfit(
                "no trainer saved it. Load it with `Checkpoint::load`, and give the trainer another path",
            ));
        };
        let position = if contents.parts.iter().any(|part| part == HISTORY) {
            let figures = file.entry(&format!("{HISTORY}.{FIGURES}")).map(|entry| entry.read()).transpose()?;
            figures.and_then(|figures| Ledger::read(text, figures.as_slice()?))
        } else {
            Position::decode(text)
        };
        let position = position.ok_or_else(|| Error::new(Code::DataLoss, "its position is corrupt"))?;
        if position.batch > 0 && *data != self.course() {
            return Err(unfit(format!("it is partway through {data}, but the data is now {}", self.course())));
        }
        Ok(position)
    }

    /// The epoch to restore by today's rule, and whether its weights are the file's best ones rather than its latest.
    fn find_best(&self, contents: &Contents, position: &Position) -> Result<(usize, bool)> {
        let Some(rule) = self.trainer.early_stopping.as_ref().filter(|_| self.best.is_some()) else {
            return Ok((0, false));
        };
        let wanted = rule.best_epoch(&mut Default::default(), &position.history)?;
        // The first version did not say which epoch it kept.
        let noted = contents.notes.get(BEST_EPOCH_KEY).map_or(Some(wanted), |epoch| epoch.parse().ok());
        let kept = noted.filter(|_| contents.parts.iter().any(|part| part == BEST));
        if kept == Some(wanted) {
            return Ok((wanted, true));
        }
        if wanted == 0 || (wanted == position.history.len() && position.batch == 0) {
            return Ok((wanted, false));
        }
        let held = kept.map_or("was saved without `restore_best`".into(), |epoch| format!("kept epoch {epoch}"));
        Err(unfit(format!(
            "the best epoch by `{}` is {wanted}, but the run {held}, so those weights are gone. Resume with the rule \
             that it had, or without `restore_best`",
            rule.metric
        )))
    }
}

fn unfit(reason: impl Into<String>) -> Error {
    Error::new(Code::FailedPrecondition, reason)
}

fn dropped_part(path: &Path, part: &str) -> String {
    format!("{} holds `{part}`, which this trainer lacks, so the next save drops it", path.display())
}

fn stored_rate_wins(stored: &Tensor, given: &Tensor) -> String {
    let [stored, given] = [stored, given].map(|rate| rate.cast(DType::F64).item::<f64>());
    format!(
        "the checkpoint's learning rate, {stored}, replaces the optimizer's {given}. To keep the optimizer's, set \
         `Autosave::override_learning_rate`"
    )
}
