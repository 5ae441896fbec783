//! Other people's figures, to draw beside a sweep.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use symgpu_benches::{Series, Size};

const MOST_BYTES: u64 = 1 << 20;

/// Reads lines of a size and a time in microseconds. Empty lines and those that start with `#` are left out.
pub fn read(path: &str) -> Result<Series, String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MOST_BYTES + 1).read_to_string(&mut text))
        .map_err(|error| format!("cannot read it as UTF-8 text: {error}"))?;
    if text.len() as u64 > MOST_BYTES {
        return Err(format!("it is larger than {}; keep one line for each size", Size(MOST_BYTES)));
    }
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
    let points =
        lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')).map(|(line, number)| {
            point(line)
                .ok_or_else(|| format!("line {number} is not a size and microseconds, such as `1K 3.05`"))
        });
    let name = Path::new(path).file_stem().unwrap_or_default().to_string_lossy();
    Ok(Series::new(name, points.collect::<Result<Vec<_>, _>>()?))
}

fn point(line: &str) -> Option<(u64, f64)> {
    let (size, time) = line.split_once([' ', '\t', ','])?;
    let time = time.trim().parse().ok().filter(|time: &f64| time.is_finite() && *time > 0.0)?;
    Some((size.parse::<Size>().ok()?.0, time))
}
