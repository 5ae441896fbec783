//! Latency and bandwidth against size, as SVG.

use std::fmt::Write;

use crate::size::Size;

const WIDTH: f64 = 460.0;
const HEIGHT: f64 = 300.0;
const LEFT: f64 = 60.0;
const TOP: f64 = 60.0;
/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];

/// One line of a chart.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Series {
    /// Its name in the legend.
    pub name: String,
    /// Sizes in bytes, each with its time in microseconds.
    pub points: Vec<(u64, f64)>,
}

impl Series {
    /// A named line through `points`.
    pub fn new(name: impl Into<String>, points: impl IntoIterator<Item = (u64, f64)>) -> Self {
        Self { name: name.into(), points: points.into_iter().collect() }
    }

    /// The points that a logarithmic axis can show.
    fn shown(&self) -> impl Iterator<Item = (f64, f64)> {
        let usable = self.points.iter().filter(|(_, time)| time.is_finite() && *time > 0.0);
        usable.map(|&(bytes, time)| (bytes.max(1) as f64, time))
    }
}

/// Draws latency beside bandwidth, which is the size over the time.
pub fn plot(title: &str, series: &[Series]) -> String {
    let (width, height) = (2.0 * (WIDTH + LEFT) + 30.0, TOP + HEIGHT + 60.0 + 18.0 * series.len() as f64);
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" font-family=\"sans-serif\" \
         font-size=\"12\">\n<rect width=\"{width}\" height=\"{height}\" fill=\"white\"/>\n"
    );
    text(&mut svg, (LEFT, 22.0), "font-size=\"15\" font-weight=\"bold\"", title);
    panel(&mut svg, LEFT, "time (µs)", series, |_, time| time);
    panel(&mut svg, 2.0 * LEFT + WIDTH, "size over time (GB/s)", series, |bytes, time| bytes / time / 1e3);
    for (index, (line, colour)) in series.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let y = TOP + HEIGHT + 55.0 + 18.0 * index as f64;
        let _ = writeln!(svg, "<path d=\"M{LEFT} {}h24\" stroke=\"{colour}\" stroke-width=\"3\"/>", y - 4.0);
        text(&mut svg, (LEFT + 32.0, y), "", &line.name);
    }
    svg + "</svg>\n"
}

fn panel(svg: &mut String, left: f64, label: &str, series: &[Series], value: fn(f64, f64) -> f64) {
    let points = || series.iter().flat_map(Series::shown);
    let sizes = Axis::covering(points().map(|(bytes, _)| bytes.log2()));
    let values = Axis::covering(points().map(|(bytes, time)| value(bytes, time).log10()));
    let x = |exponent| left + WIDTH * sizes.share(exponent);
    let y = |exponent| TOP + HEIGHT * (1.0 - values.share(exponent));

    text(svg, (left, TOP - 10.0), "", label);
    text(svg, (left + WIDTH / 2.0, TOP + HEIGHT + 34.0), "text-anchor=\"middle\"", "bytes");
    for tick in sizes.ticks() {
        let at = x(tick.into());
        let _ = writeln!(svg, "<path d=\"M{at:.1} {TOP}v{HEIGHT}\" stroke=\"#ddd\"/>");
        let size = Size(2u64.saturating_pow(tick as u32));
        text(svg, (at, TOP + HEIGHT + 16.0), "text-anchor=\"middle\"", &size.to_string());
    }
    for tick in values.ticks() {
        let at = y(tick.into());
        let _ = writeln!(svg, "<path d=\"M{left} {at:.1}h{WIDTH}\" stroke=\"#ddd\"/>");
        let number = format!("{:.*}", (-tick).max(0) as usize, 10f64.powi(tick));
        text(svg, (left - 6.0, at + 4.0), "text-anchor=\"end\"", &number);
    }
    for (line, colour) in series.iter().zip(COLOURS.iter().cycle()) {
        let mut path = String::new();
        for (bytes, time) in line.shown() {
            let (x, y) = (x(bytes.log2()), y(value(bytes, time).log10()));
            let _ = write!(path, "{x:.1},{y:.1} ");
            let _ = writeln!(svg, "<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3\" fill=\"{colour}\"/>");
        }
        let _ = writeln!(
            svg,
            "<polyline points=\"{path}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"2\"/>"
        );
    }
}

/// A range of whole exponents.
struct Axis {
    low: i32,
    high: i32,
}

impl Axis {
    fn covering(exponents: impl Iterator<Item = f64>) -> Self {
        let ends = exponents.map(|exponent| (exponent.floor() as i32, exponent.ceil() as i32));
        let (low, high) = ends.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((0, 1));
        Self { low, high: high.max(low + 1) }
    }

    fn share(&self, exponent: f64) -> f64 {
        (exponent - f64::from(self.low)) / f64::from(self.high - self.low)
    }

    fn ticks(&self) -> impl Iterator<Item = i32> {
        (self.low..=self.high).step_by(((self.high - self.low) as usize).div_ceil(10))
    }
}

fn text(svg: &mut String, (x, y): (f64, f64), attributes: &str, content: &str) {
    let _ = write!(svg, "<text x=\"{x:.1}\" y=\"{y:.1}\" {attributes}>");
    for character in content.chars() {
        match character {
            '<' => svg.push_str("&lt;"),
            '>' => svg.push_str("&gt;"),
            '&' => svg.push_str("&amp;"),
            // XML cannot hold these, even escaped.
            '\0'..='\x1f' | '\u{fffe}' | '\u{ffff}' => svg.push(' '),
            other => svg.push(other),
        }
    }
    svg.push_str("</text>\n");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text() {
        let svg = plot("<script>&\0", &[Series::new("</text>", [(1024, 3.0)])]);
        assert!(svg.contains(">&lt;script&gt;&amp; </text>") && svg.contains(">&lt;/text&gt;</text>"));
    }

    #[test]
    fn points_land_on_their_ticks() {
        let svg = plot("", &[Series::new("", [(1024, 1.0), (4096, 100.0)])]);
        assert!(svg.contains("points=\"60.0,360.0 520.0,60.0 \""), "{svg}");
    }

    #[test]
    fn unusable_points_are_left_out() {
        let svg = plot("", &[Series::new("", [(0, 2.0), (8, 0.0), (8, f64::NAN)]), Series::new("", [])]);
        assert_eq!(svg.matches("<circle").count(), 2);
        assert!(!svg.contains("NaN") && !svg.contains("inf"));
    }
}
