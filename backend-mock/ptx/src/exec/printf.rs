//! Device-side `printf` and `assert`.

use crate::exec::turn::Turn;
use crate::exec::{Step, stop};
use crate::ir::{Call, Instruction};
use crate::{FaultKind, limits};

/// One conversion of a format string.
#[derive(Debug, Default)]
struct Conversion {
    flags: String,
    width: usize,
    precision: Option<usize>,
    /// Of an integer argument.
    bits: u32,
    letter: char,
}

impl Turn<'_> {
    fn string(&mut self, instruction: &Instruction, lane: usize, address: u64, limit: usize) -> Step<String> {
        if address == 0 {
            return Ok("(null)".into());
        }
        let mut bytes = Vec::new();
        while bytes.len() < limit.min(limits::PRINTF_BYTES) {
            match self.load_generic(instruction, lane, address.wrapping_add(bytes.len() as u64), 1)? {
                0 => break,
                byte => bytes.push(byte as u8),
            }
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub(super) fn fail_assertion(&mut self, instruction: &Instruction, call: &Call, lane: usize) -> Step {
        let [condition, file, line, function] =
            [0, 1, 2, 3].map(|index| self.warp.stacks[lane].argument(call, index));
        let mut string = |address| self.string(instruction, lane, address, usize::MAX);
        let (condition, file, function) = (string(condition)?, string(file)?, string(function)?);
        stop(
            FaultKind::Assert,
            lane,
            format!("{file}:{}: {function}: assertion `{condition}` failed", line as u32),
        )
    }

    /// Returns, to the kernel, the number of arguments used.
    pub(super) fn printf(&mut self, instruction: &Instruction, call: &Call, lane: usize) -> Step {
        let [format, mut cursor] = [0, 1].map(|index| self.warp.stacks[lane].argument(call, index));
        if format == 0 {
            self.warp.stacks[lane].set_result(call, u32::MAX);
            return Ok(());
        }
        let format = self.string(instruction, lane, format, usize::MAX)?;
        let (mut rest, mut text, mut count) = (format.as_str(), String::new(), 0);
        let mut next = |turn: &mut Self, size: u8| {
            let address = cursor.wrapping_add(cursor.wrapping_neg() % u64::from(size));
            (cursor, count) = (address.wrapping_add(size.into()), count + 1);
            turn.load_generic(instruction, lane, address, size)
        };
        while let Some((plain, after)) =
            rest.split_once('%').filter(|_| text.len() < 16 * limits::PRINTF_BYTES)
        {
            text += plain;
            rest = after;
            let conversion = Conversion::parse(&mut rest, || next(self, 4))?;
            text += &match conversion.letter {
                '%' => "%".into(),
                'c' => conversion.pad("", &char::from(next(self, 4)? as u8).to_string(), false),
                's' => {
                    let address = next(self, 8)?;
                    let string =
                        self.string(instruction, lane, address, conversion.precision.unwrap_or(usize::MAX))?;
                    conversion.pad("", &string, false)
                }
                'p' => conversion.pad("0x", &format!("{:x}", next(self, 8)?), false),
                'd' | 'i' | 'u' | 'o' | 'x' | 'X' => {
                    conversion.integer(next(self, conversion.bits.max(32) as u8 / 8)?)
                }
                'f' | 'F' | 'e' | 'E' | 'g' | 'G' | 'a' | 'A' => {
                    conversion.float(f64::from_bits(next(self, 8)?))
                }
                _ => format!("%{}", &after[..after.len() - rest.len()]),
            };
        }
        self.hook.print(&(text + rest));
        self.warp.stacks[lane].set_result(call, count);
        self.wrote();
        Ok(())
    }
}

fn take_while<'t>(rest: &mut &'t str, wanted: impl Fn(char) -> bool) -> &'t str {
    let (taken, after) = rest.split_at(rest.find(|c| !wanted(c)).unwrap_or(rest.len()));
    *rest = after;
    taken
}

impl Conversion {
    /// Reads what follows a `%`. `argument` supplies the value of a `*`.
    fn parse(rest: &mut &str, mut argument: impl FnMut() -> Step<u64>) -> Step<Self> {
        let mut number = |rest: &mut &str| -> Step<i64> {
            let limit = limits::PRINTF_BYTES as i64 - 8;
            let Some(after) = rest.strip_prefix('*') else {
                let digits = take_while(rest, |c| c.is_ascii_digit()).bytes();
                return Ok(digits.fold(0, |value, digit| limit.min(value * 10 + i64::from(digit - b'0'))));
            };
            *rest = after;
            Ok(i64::from(argument()? as i32).clamp(-limit, limit))
        };
        let mut conversion =
            Self { flags: take_while(rest, |c| "-+ #0".contains(c)).into(), ..Self::default() };
        let width = number(rest)?;
        conversion.width = width.unsigned_abs() as usize;
        conversion.flags.extend((width < 0).then_some('-'));
        if let Some(after) = rest.strip_prefix('.') {
            *rest = after;
            conversion.precision = number(rest)?.try_into().ok();
        }
        conversion.bits = match take_while(rest, |c| "hlzjtL".contains(c)) {
            "" => 32,
            "h" => 16,
            "hh" => 8,
            _ => 64,
        };
        let mut characters = rest.chars();
        conversion.letter = characters.next().unwrap_or('\0');
        *rest = characters.as_str();
        Ok(conversion)
    }

    fn has(&self, flag: char) -> bool {
        self.flags.contains(flag)
    }

    fn sign(&self, negative: bool) -> &'static str {
        match (negative, self.has('+'), self.has(' ')) {
            (true, ..) => "-",
            (_, true, _) => "+",
            (.., true) => " ",
            _ => "",
        }
    }

    fn pad(&self, prefix: &str, body: &str, may_use_zeros: bool) -> String {
        let room = self.width.saturating_sub(prefix.len() + body.len());
        if self.has('-') {
            format!("{prefix}{body}{}", " ".repeat(room))
        } else if may_use_zeros && self.has('0') {
            format!("{prefix}{}{body}", "0".repeat(room))
        } else {
            format!("{}{prefix}{body}", " ".repeat(room))
        }
    }

    fn cased(&self, text: String) -> String {
        if self.letter.is_ascii_uppercase() { text.to_ascii_uppercase() } else { text }
    }

    fn integer(&self, bits: u64) -> String {
        let unused = 64 - self.bits;
        let (unsigned, signed) = (bits << unused >> unused, (bits << unused) as i64 >> unused);
        let marked = self.has('#') && unsigned != 0;
        let (prefix, digits) = match self.letter {
            'd' | 'i' => (self.sign(signed < 0), signed.unsigned_abs().to_string()),
            'u' => ("", unsigned.to_string()),
            'o' => ("", format!("{}{unsigned:o}", if marked { "0" } else { "" })),
            _ => (if marked { "0x" } else { "" }, format!("{unsigned:x}")),
        };
        let digits = match self.precision {
            Some(0) if unsigned == 0 => String::new(),
            precision => format!("{digits:0>0$}", precision.unwrap_or(0)),
        };
        self.cased(self.pad(prefix, &digits, self.precision.is_none()))
    }

    fn float(&self, value: f64) -> String {
        let (magnitude, precision) = (value.abs(), self.precision.unwrap_or(6));
        let mut prefix = self.sign(value.is_sign_negative()).to_owned();
        let scientific = |precision: usize| {
            let text = format!("{magnitude:.precision$e}");
            let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
            (digits.to_owned(), exponent.parse::<i32>().unwrap_or(0))
        };
        let (mut digits, suffix) = match self.letter.to_ascii_lowercase() {
            _ if value.is_nan() => return self.cased(self.pad(&prefix, "nan", false)),
            _ if value.is_infinite() => return self.cased(self.pad(&prefix, "inf", false)),
            'f' => (format!("{magnitude:.precision$}"), String::new()),
            'a' => {
                prefix += "0x";
                self.hexadecimal(magnitude)
            }
            letter => {
                let decimals = if letter == 'g' { precision.max(1) - 1 } else { precision };
                match scientific(decimals) {
                    (_, exponent) if letter == 'g' && (-4..=decimals as i32).contains(&exponent) => {
                        (format!("{magnitude:.0$}", (decimals as i32 - exponent) as usize), String::new())
                    }
                    (digits, exponent) => (digits, format!("e{exponent:+03}")),
                }
            }
        };
        let trims = matches!(
            (self.letter, self.precision, self.has('#')),
            ('g' | 'G', _, false) | ('a' | 'A', None, _)
        );
        if trims && digits.contains('.') {
            digits.truncate(digits.trim_end_matches('0').trim_end_matches('.').len());
        }
        if self.has('#') && !digits.contains('.') {
            digits.push('.');
        }
        self.cased(self.pad(&prefix, &(digits + &suffix), true))
    }

    fn hexadecimal(&self, magnitude: f64) -> (String, String) {
        let (significand, exponent) = crate::number::Format::F64.split(magnitude.to_bits());
        let (places, shown) = (self.precision.unwrap_or(13), self.precision.unwrap_or(13).min(13));
        let rounded = (significand as f64 / (1u64 << (4 * (13 - shown))) as f64).round_ties_even() as u64;
        let mut digits = format!("{rounded:00$x}{1}", shown + 1, "0".repeat(places - shown));
        if places > 0 {
            digits.insert(1, '.');
        }
        (digits, format!("p{:+}", if significand == 0 { 0 } else { exponent + 52 }))
    }
}
