//! Splits PTX into tokens.
//!
//! The loops index bytes by hand because users' tests run this crate unoptimised, where an iterator
//! costs several calls for each byte.

use std::fmt;

use crate::error::{Error, ErrorKind, Result, excerpt};
use crate::limits;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    /// An identifier or an opcode.
    Word(&'a str),
    /// A directive or a modifier, without its dot.
    Dot(&'a str),
    Number(&'a str),
    /// A string, without its quotes.
    Text(&'a str),
    Mark(u8),
    End,
}

impl fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Word(text) | Self::Number(text) => write!(f, "`{}`", excerpt(text)),
            Self::Dot(text) => write!(f, "`.{}`", excerpt(text)),
            Self::Text(_) => f.write_str("a string"),
            Self::Mark(byte) => write!(f, "`{}`", byte.escape_ascii()),
            Self::End => f.write_str("the end of the text"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Literal {
    Integer(u64),
    /// The bits of an `0f` constant, kept apart so that a NaN's payload survives.
    Single(u32),
    Double(f64),
}

/// A place from which lexing can start.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    offset: usize,
    line: u32,
}

impl Position {
    pub const START: Self = Self { offset: 0, line: 1 };

    pub fn line(self) -> u32 {
        self.line
    }
}

/// A stream of tokens with one of lookahead.
pub struct Lexer<'a> {
    text: &'a str,
    /// Where the token after `token` is looked for.
    offset: usize,
    start: Position,
    pub token: Token<'a>,
}

#[inline(always)]
fn continues_word(byte: u8) -> bool {
    matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'A'..=b'Z' | b'$')
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str, start: Position) -> Result<Self> {
        let mut lexer = Self { text, offset: start.offset, start, token: Token::End };
        lexer.advance()?;
        Ok(lexer)
    }

    /// Where the present token starts.
    pub fn position(&self) -> Position {
        self.start
    }

    pub fn line(&self) -> u32 {
        self.start.line
    }

    pub fn error(&self, kind: ErrorKind, message: impl Into<String>) -> Error {
        Error::new(kind, message).at(self.line())
    }

    pub fn expected(&self, what: &str) -> Error {
        self.error(ErrorKind::Malformed, format!("expected {what}, found {}", self.token))
    }

    /// Returns the present token and moves on.
    pub fn advance(&mut self) -> Result<Token<'a>> {
        let bytes = self.text.as_bytes();
        let end = bytes.len();
        let mut at = self.offset;
        while at < end {
            match bytes[at] {
                b' ' | b'\t' | b'\r' | 0x0b | 0x0c => at += 1,
                b'\n' => {
                    self.start.line += 1;
                    at += 1;
                }
                b'/' if matches!(bytes.get(at + 1), Some(b'/' | b'*')) => at = self.comment_end(at)?,
                _ => break,
            }
        }
        let first = at;
        self.start.offset = first;
        let previous = self.token;
        if at == end {
            (self.token, self.offset) = (Token::End, end);
            return Ok(previous);
        }
        at += 1;
        self.token = match bytes[first] {
            b'a'..=b'z' | b'%' | b'A'..=b'Z' | b'_' | b'$' => {
                while at < end && continues_word(bytes[at]) {
                    at += 1;
                }
                Token::Word(&self.text[first..at])
            }
            b'.' => loop {
                if at < end && continues_word(bytes[at]) {
                    at += 1;
                } else if at + 1 < end && bytes[at] == b':' && bytes[at + 1] == b':' {
                    at += 2;
                } else {
                    break Token::Dot(&self.text[first + 1..at]);
                }
            },
            b'0'..=b'9' => {
                let decimal = at == end || !matches!(bytes[at] | 0x20, b'x' | b'f' | b'd');
                while at < end
                    && (continues_word(bytes[at])
                        || bytes[at] == b'.'
                        || decimal && matches!(bytes[at], b'+' | b'-') && bytes[at - 1] | 0x20 == b'e')
                {
                    at += 1;
                }
                Token::Number(&self.text[first..at])
            }
            b'"' => {
                at = self.string_end(first)?;
                Token::Text(&self.text[first + 1..at - 1])
            }
            b'#' => {
                let message = "found a preprocessor line: compile the source to PTX first";
                return Err(self.error(ErrorKind::Malformed, message));
            }
            byte if byte.is_ascii_punctuation() => Token::Mark(byte),
            byte => {
                return Err(
                    self.error(ErrorKind::Malformed, format!("the byte {byte:#04x} is not part of PTX"))
                );
            }
        };
        self.offset = at;
        Ok(previous)
    }

    fn line_end(&self, from: usize) -> usize {
        self.text[from..].find('\n').map_or(self.text.len(), |length| from + length)
    }

    fn comment_end(&mut self, slash: usize) -> Result<usize> {
        if self.text.as_bytes()[slash + 1] == b'/' {
            return Ok(self.line_end(slash));
        }
        let rest = &self.text[slash + 2..];
        let length =
            rest.find("*/").ok_or_else(|| self.error(ErrorKind::Malformed, "a comment is never closed"))?;
        self.start.line += rest[..length].matches('\n').count() as u32;
        Ok(slash + length + 4)
    }

    fn string_end(&self, quote: usize) -> Result<usize> {
        let bytes = self.text.as_bytes();
        let mut at = quote + 1;
        while at < bytes.len() && bytes[at] != b'\n' {
            match bytes[at] {
                b'"' => return Ok(at + 1),
                b'\\' if matches!(bytes.get(at + 1), Some(b'"' | b'\\')) => at += 2,
                _ => at += 1,
            }
        }
        Err(self.error(ErrorKind::Malformed, "a string is never closed"))
    }

    /// Skips from the present `{` past its `}`, without making tokens.
    pub fn skip_braces(&mut self) -> Result<()> {
        let bytes = self.text.as_bytes();
        let (end, opened) = (bytes.len(), self.line());
        let (mut at, mut depth) = (self.offset, 1);
        while at < end {
            match bytes[at] {
                b'0'..=b'z' => {}
                b'\n' => self.start.line += 1,
                b'{' if depth == limits::NESTING => {
                    let message = format!("braces nest deeper than the limit of {}", limits::NESTING);
                    return Err(self.error(ErrorKind::Limit, message));
                }
                b'{' => depth += 1,
                b'}' if depth == 1 => {
                    self.offset = at + 1;
                    return self.advance().map(drop);
                }
                b'}' => depth -= 1,
                b'/' if matches!(bytes.get(at + 1), Some(b'/' | b'*')) => at = self.comment_end(at)? - 1,
                b'"' => at = self.string_end(at)? - 1,
                _ => {}
            }
            at += 1;
        }
        Err(Error::malformed("this `{` is never closed").at(opened))
    }

    /// Skips the operands of `.loc`: a place, and perhaps a function and the place where it was inlined.
    pub fn skip_location(&mut self) -> Result<()> {
        let place = |lexer: &mut Self| (0..3).try_for_each(|_| lexer.integer().map(drop));
        place(self)?;
        while self.eat(b',')? {
            if self.word()? == "inlined_at" {
                place(self)?;
            } else {
                self.advance()?;
                self.displacement()?;
            }
        }
        Ok(())
    }

    /// Skips past the next `;`.
    pub fn skip_statement(&mut self) -> Result<()> {
        while !self.eat(b';')? {
            if matches!(self.token, Token::End | Token::Mark(b'}')) {
                return Err(self.expected("`;`"));
            }
            self.advance()?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn at(&self, mark: u8) -> bool {
        matches!(self.token, Token::Mark(found) if found == mark)
    }

    pub fn eat(&mut self, mark: u8) -> Result<bool> {
        if self.at(mark) { self.advance().map(|_| true) } else { Ok(false) }
    }

    pub fn expect(&mut self, mark: u8) -> Result<()> {
        if self.eat(mark)? { Ok(()) } else { Err(self.expected(&format!("`{}`", char::from(mark)))) }
    }

    pub fn word(&mut self) -> Result<&'a str> {
        let Token::Word(word) = self.token else { return Err(self.expected("a name")) };
        self.advance()?;
        Ok(word)
    }

    pub fn integer(&mut self) -> Result<u64> {
        let line = self.line();
        match self.literal()? {
            Literal::Integer(value) => Ok(value),
            _ => Err(Error::malformed("expected an integer").at(line)),
        }
    }

    /// A number, which may be negated.
    pub fn literal(&mut self) -> Result<Literal> {
        let negative = self.eat(b'-')?;
        let literal = match self.token {
            Token::Number(text) => parse_number(text),
            Token::Word("WARP_SZ") => Some(Literal::Integer(crate::WARP_SIZE as u64)),
            _ => None,
        };
        let Some(literal) = literal else { return Err(self.expected("a number of at most 64 bits")) };
        self.advance()?;
        Ok(match literal {
            Literal::Integer(value) if negative => Literal::Integer(value.wrapping_neg()),
            Literal::Single(bits) if negative => Literal::Single(bits ^ 1 << 31),
            Literal::Double(value) if negative => Literal::Double(-value),
            literal => literal,
        })
    }

    /// The `+ 8` or `- 8` after an address, or 0.
    pub fn displacement(&mut self) -> Result<u64> {
        let mut sum = 0u64;
        while self.eat(b'+')? || self.at(b'-') {
            sum = sum.wrapping_add(self.integer()?);
        }
        Ok(sum)
    }

    /// Items separated by commas, up to and including `close`.
    pub fn list<T>(&mut self, close: u8, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        if self.eat(close)? {
            return Ok(items);
        }
        loop {
            items.push(item(self)?);
            if !self.eat(b',')? {
                self.expect(close)?;
                return Ok(items);
            }
            if items.len() == limits::LIST_LENGTH {
                return Err(Error::limit("items in a list", limits::LIST_LENGTH).at(self.line()));
            }
        }
    }
}

fn parse_number(text: &str) -> Option<Literal> {
    let integer = |digits: &str, radix| {
        u64::from_str_radix(digits.strip_suffix('U').unwrap_or(digits), radix).ok().map(Literal::Integer)
    };
    match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => integer(&text[2..], 16),
        [b'0', b'b' | b'B', ..] => integer(&text[2..], 2),
        [b'0', b'f' | b'F', digits @ ..] if digits.len() == 8 => {
            u32::from_str_radix(&text[2..], 16).ok().map(Literal::Single)
        }
        [b'0', b'd' | b'D', digits @ ..] if digits.len() == 16 => {
            u64::from_str_radix(&text[2..], 16).ok().map(|bits| Literal::Double(f64::from_bits(bits)))
        }
        bytes => integer(text, if bytes[0] == b'0' { 8 } else { 10 })
            .or_else(|| text.contains(['.', 'e', 'E']).then(|| text.parse().ok().map(Literal::Double))?),
    }
}
