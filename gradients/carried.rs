use super::own::{CUSTOM_GRADIENT, OwnGradient, PAR_MAP, RECOMPUTE};
use super::{Rules, Saves};

pub(super) fn register(rules: &mut Rules) {
    let all = Saves::INPUTS | Saves::OUTPUTS;
    for (op, saves) in [(&CUSTOM_GRADIENT, all), (&RECOMPUTE, Saves::INPUTS), (&PAR_MAP, Saves::NOTHING)] {
        rules.add(op, saves, |b| <dyn OwnGradient>::of(b.attrs()).expect("the op carries one").contributions(b));
    }
}
