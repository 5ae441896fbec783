//! Which of the checker's races become findings.

use super::World;
use crate::findings::Finding;
use crate::race::Race;

impl World {
    /// All findings so far, with the races among them in the order in which they were found.
    ///
    /// A read of memory that nothing wrote is often the early side of a race. So it is reported only if there is no
    /// race to report, and if no suppressed race has that read in it.
    pub fn all_findings(&mut self) -> Vec<Finding> {
        let Some(checker) = &mut self.checker else { return self.findings.clone() };
        let (races, unwritten) = checker.conclude();
        let in_a_race = |read: &&Race| {
            let mut sides = races.iter().flat_map(|race| race.earlier.iter().chain([&race.access]));
            self.checks.races && sides.any(|side| side.has_place_of(&read.access))
        };
        let mut is_reported = |race: &&Race| !self.suppressions.hide_race(race, &mut self.used_suppressions);

        let mut findings = Vec::new();
        let (before, after) = races.split_at(self.races_before_findings.unwrap_or(races.len()));
        let races_of =
            |part: &[Race], is_reported: &mut dyn FnMut(&&Race) -> bool, findings: &mut Vec<Finding>| {
                part.iter()
                    .filter(|race| self.checks.races && is_reported(race))
                    .for_each(|race| merge(findings, race));
            };
        races_of(before, &mut is_reported, &mut findings);
        findings.extend(self.findings.iter().cloned());
        races_of(after, &mut is_reported, &mut findings);
        if self.checks.unwritten {
            let show = findings.len() == self.findings.len();
            let reads = unwritten.iter().filter(is_reported).filter(|read| show && !in_a_race(read));
            reads.for_each(|read| merge(&mut findings, read));
        }
        findings
    }
}

/// Adds a race, or adds its count to the one between the same two places.
fn merge(findings: &mut Vec<Finding>, race: &Race) {
    let same = findings.iter_mut().find_map(|finding| match finding {
        Finding::Race(known) if known.has_places_of(race) => Some(known),
        _ => None,
    });
    match same {
        Some(known) => known.count += race.count,
        None => findings.push(Finding::Race(Box::new(race.clone()))),
    }
}
