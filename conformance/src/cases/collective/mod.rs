//! The cases of `docs/contract/collective.md`.

mod engines;
mod failed;
mod mistakes;
mod order;
mod pairs;
mod reference;
mod results;
mod trial;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    [results::cases(), pairs::cases(), order::cases(), mistakes::cases(), engines::cases(), failed::cases()]
        .concat()
}
