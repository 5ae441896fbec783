//! Kernels that start while the one ahead of them ends: CUDA's programmatic dependent launch.

use std::borrow::Cow;

use crate::api::LaunchAttribute;

/// The first target with `griddepcontrol`.
pub(crate) const TARGET: u32 = 90;
/// The first driver that captures such a launch in a graph.
pub(crate) const DRIVER: i32 = 12_030;
/// The first version of PTX that knows the target.
const PTX_VERSION: (u32, u32) = (7, 8);

/// For older targets, kernels leave `griddepcontrol` and other newer instructions behind this.
const DORMANT: &str = "// from sm_90 on: ";

/// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`, switched on.
pub(crate) const ATTRIBUTE: LaunchAttribute = LaunchAttribute { id: 6, padding: 0, value: 1, unused: [0; 7] };

/// Raises PTX with dormant instructions to sm_90 and wakes them, so that one text serves every card.
pub(crate) fn awakened(image: &[u8]) -> Cow<'_, [u8]> {
    let raised = str::from_utf8(image).ok().filter(|ptx| ptx.contains(DORMANT)).and_then(raise);
    raised.map_or(Cow::Borrowed(image), |ptx| Cow::Owned(ptx.into_bytes()))
}

fn raise(ptx: &str) -> Option<String> {
    let directive = |name| ptx.lines().find_map(|line| line.strip_prefix(name)).map(str::trim_end);
    let (major, minor) = directive(".version ")?.split_once('.')?;
    let target = directive(".target sm_")?;
    // Older targets allow instructions that newer ones refuse.
    let fits = (major.parse().ok()?, minor.parse().ok()?) >= PTX_VERSION
        && (70..=TARGET).contains(&target.parse().ok()?);
    let (old, new) = (format!("\n.target sm_{target}"), format!("\n.target sm_{TARGET}"));
    fits.then(|| ptx.replacen(&old, &new, 1).replace(DORMANT, ""))
}

#[cfg(test)]
mod tests {
    use super::awakened;

    fn module(version: &str, target: &str, body: &str) -> Vec<u8> {
        format!(".version {version}\r\n.target {target}\r\n\t{body}\r\n").into_bytes()
    }

    #[test]
    fn only_text_that_can_be_raised_is_changed() {
        let dormant = "// from sm_90 on: griddepcontrol.wait;";
        let awake = module("8.4", "sm_90", "griddepcontrol.wait;");
        assert_eq!(*awakened(&module("8.4", "sm_70", dormant)), awake);
        for left_alone in [
            module("7.7", "sm_70", dormant),
            module("8.4", "sm_60", dormant),
            module("8.4", "sm_70, debug", dormant),
            module("8.4", "sm_70", "ret;"),
            b"\x7fELF\xff".to_vec(),
        ] {
            assert_eq!(*awakened(&left_alone), left_alone);
        }
    }
}
