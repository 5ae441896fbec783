//! Choosing the kernel for a strided copy.

use bytemuck::{Pod, Zeroable};
use symgpu_hal::{ByValue, Launch, Result, Stream, View};

use super::{FILE, THREADS};
use crate::library;

const WIDEST_WORD: usize = 16;
/// The kernels divide indices below this by multiplying.
const MOST_WORDS: usize = 1 << 31;
const WORDS_PER_BLOCK: usize = 4 * THREADS as usize;
/// A tile that is narrower than this would be mostly empty.
const NARROWEST_TILE: usize = 8;
const PACKED_WORD: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Axis {
    pub extent: usize,
    pub to: usize,
    pub from: usize,
}

const UNUSED: Axis = Axis { extent: 1, to: 0, from: 0 };

/// `Axis` in `copies.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DeviceAxis {
    to: u64,
    from: u64,
    extent: u32,
    steps: u32,
    multiplier: u32,
    shift: u32,
}

impl Axis {
    /// The axis, walked `step` elements at a time.
    fn on_device(self, step: usize) -> DeviceAxis {
        let steps = self.extent.div_ceil(step) as u32;
        let shift = 31 + steps.next_power_of_two().ilog2();
        let multiplier = (1u64 << shift).div_ceil(steps.into()) as u32;
        DeviceAxis {
            to: self.to as u64,
            from: self.from as u64,
            extent: self.extent as u32,
            steps,
            multiplier,
            shift,
        }
    }
}

/// Queues a copy that has passed its checks. The strides of `axes` count elements of `element` bytes.
pub(super) fn launch(
    stream: &Stream,
    to: View<'_, u8>,
    from: View<'_, u8>,
    element: usize,
    axes: &[Axis],
) -> Result<()> {
    if element == 0 || axes.iter().any(|axis| axis.extent == 0) {
        return Ok(());
    }
    let (word, axes) = in_words(to.address() | from.address(), element, axes);
    launch_words(stream, to, from, word, axes)
}

/// The widest word that the copy can move, and the fewest axes that describe it: the destination's fastest
/// first, with strides in bytes.
fn in_words(addresses: u64, element: usize, axes: &[Axis]) -> (usize, [Axis; 4]) {
    let mut outer: Vec<_> = axes.iter().filter(|axis| axis.extent > 1).collect();
    outer.sort_unstable_by_key(|axis| axis.to);
    let mut merged = [Axis { extent: element, to: 1, from: 1 }, UNUSED, UNUSED, UNUSED];
    let mut last = 0;
    for axis in outer {
        let (axis, inner) =
            (Axis { to: axis.to * element, from: axis.from * element, ..*axis }, &mut merged[last]);
        if axis.to == inner.to * inner.extent && axis.from == inner.from * inner.extent {
            inner.extent *= axis.extent;
        } else {
            last += 1;
            merged[last] = axis;
        }
    }
    let run = merged[0].extent;
    let sizes = merged[1..].iter().fold(addresses as usize | run, |sizes, axis| sizes | axis.to | axis.from);
    let word = 1 << (sizes | WIDEST_WORD).trailing_zeros();
    if run == word {
        return (word, [merged[1], merged[2], merged[3], UNUSED]);
    }
    merged[0] = Axis { extent: run / word, to: word, from: word };
    (word, merged)
}

fn launch_words(
    stream: &Stream,
    to: View<'_, u8>,
    from: View<'_, u8>,
    word: usize,
    mut axes: [Axis; 4],
) -> Result<()> {
    let words: usize = axes.iter().map(|axis| axis.extent).product();
    if words >= MOST_WORDS {
        let longest = (0..4).max_by_key(|&at| axes[at].extent).unwrap_or(0);
        let whole = axes[longest];
        let half = (whole.extent / 2).next_multiple_of(PACKED_WORD);
        axes[longest].extent = half;
        launch_words(stream, to, from, word, axes)?;
        axes[longest].extent = whole.extent - half;
        return launch_words(
            stream,
            to.slice(half * whole.to..)?,
            from.slice(half * whole.from..)?,
            word,
            axes,
        );
    }
    let kernel = |family: &str| library::kernel(stream.device(), FILE, &format!("{family}_{word}"));
    let is_wide = |at: usize| axes[at].extent >= NARROWEST_TILE;
    let turns = axes[0].to == word && axes[0].from != word && is_wide(0);
    let Some(source_fastest) = (1..4).find(|&at| turns && axes[at].from == word && is_wide(at)) else {
        let (launch, axes) =
            (Launch::new(words.div_ceil(WORDS_PER_BLOCK) as u32, THREADS), axes.map(|it| it.on_device(1)));
        // SAFETY: the axes stay within both views, at multiples of the word, and the caller may write `to`.
        return unsafe {
            stream.launch(&kernel("rows")?, launch, &[&to, &from, &ByValue(axes), &(words as u32)])
        };
    };
    axes[..=source_fastest].rotate_right(1);
    let [x, y, z, w] = axes;
    let sizes = [x.to, y.from, x.extent * word, y.extent * word, z.to, z.from, w.to, w.from];
    let sizes = sizes.into_iter().fold((to.address() | from.address()) as usize, |all, size| all | size);
    let (family, side) = match (word, sizes.is_multiple_of(PACKED_WORD)) {
        (1, true) => ("packed_tiles", 128),
        (2, true) => ("packed_tiles", 64),
        (..=4, _) => ("tiles", 64),
        _ => ("tiles", 32),
    };
    let axes = [x.on_device(side), y.on_device(side), z.on_device(1), w.on_device(1)];
    let launch = Launch::new(axes.iter().map(|axis| axis.steps).product(), THREADS);
    // SAFETY: as above.
    unsafe { stream.launch(&kernel(family)?, launch, &[&to, &from, &ByValue(axes)]) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn multiplying_divides_exactly_up_to_the_limit() {
        let last = MOST_WORDS as u64 - 1;
        for steps in (1..2000).chain([65_535, 65_537, (1 << 30) - 1, (1 << 30) + 1, last]) {
            let axis = Axis { extent: steps as usize, ..UNUSED }.on_device(1);
            let top = last / steps * steps;
            for index in [0, steps - 1, steps, top - 1, top, last] {
                assert_eq!(
                    (index * u64::from(axis.multiplier)) >> axis.shift,
                    index / steps,
                    "{index} / {steps}"
                );
            }
        }
    }

    #[test]
    fn dense_axes_merge_into_one_of_the_widest_word() {
        let axes =
            [(4, 48), (6, 8), (8, 1)].map(|(extent, stride)| Axis { extent, to: stride, from: stride });
        let one_axis =
            |word: usize| (word, [Axis { extent: 768 / word, to: word, from: word }, UNUSED, UNUSED, UNUSED]);
        assert_eq!(in_words(256, 4, &axes), one_axis(16));
        assert_eq!(in_words(260, 4, &axes), one_axis(4));
    }
}
