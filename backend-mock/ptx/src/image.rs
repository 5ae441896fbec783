//! The initial contents of a module's `.global` and `.const` variables.

use crate::error::{Error, Result};
use crate::limits;
use crate::syntax::declaration::{Declarator, Element, Layout};
use crate::syntax::lexer::{Lexer, Literal, Token};
use crate::syntax::types::Type;

/// What a pointer in an initialiser points to.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// An offset in the image.
    Variable(u64),
    Absolute(u64),
}

#[derive(Debug)]
struct Pointer {
    offset: u64,
    target: Target,
    displacement: u64,
    /// Which bytes of the address are stored.
    bytes: std::ops::Range<usize>,
}

/// Finds a name that was declared earlier.
pub type Resolve<'r> = &'r dyn Fn(&str) -> Result<Target>;

#[derive(Debug, Default)]
pub struct Image {
    layout: Layout,
    /// Runs of initialised bytes by offset, so that a large zeroed array costs nothing here.
    runs: Vec<(u64, Vec<u8>)>,
    pointers: Vec<Pointer>,
}

impl Image {
    pub fn size(&self) -> usize {
        self.layout.size as usize
    }

    /// Where the next variable will lie.
    pub fn next_offset(&self, element: Element) -> u64 {
        self.layout.size.next_multiple_of(element.align)
    }

    /// Adds a variable, reading its initialiser if one follows. Returns its size.
    pub fn add(
        &mut self,
        lexer: &mut Lexer<'_>,
        element: Element,
        declarator: &Declarator<'_>,
        resolve: Resolve<'_>,
    ) -> Result<u64> {
        let mut size = declarator.size;
        if lexer.eat(b'=')? {
            size = self.initialise(
                lexer,
                element.ty,
                &declarator.dimensions,
                self.next_offset(element),
                resolve,
            )?;
        }
        self.layout.place(size, element.align);
        if self.layout.size > limits::VARIABLE_BYTES {
            return Err(Error::limit("bytes of module variables", limits::VARIABLE_BYTES).at(lexer.line()));
        }
        Ok(size)
    }

    fn initialise(
        &mut self,
        lexer: &mut Lexer<'_>,
        ty: Type,
        dimensions: &[u64],
        offset: u64,
        resolve: Resolve<'_>,
    ) -> Result<u64> {
        let Some((&length, inner)) = dimensions.split_first() else {
            let line = lexer.line();
            self.value(lexer, ty, offset, resolve).map_err(|error| error.at(line))?;
            return Ok(ty.bytes().into());
        };
        if inner.contains(&0) {
            return Err(lexer.expected("an array with no empty dimension"));
        }
        let stride = u64::from(ty.bytes()) * inner.iter().product::<u64>();
        lexer.expect(b'{')?;
        let mut count = 0;
        while !lexer.eat(b'}')? {
            if count > 0 {
                lexer.expect(b',')?;
            }
            if length != 0 && count == length {
                return Err(Error::malformed("an initialiser is longer than its array").at(lexer.line()));
            }
            self.initialise(lexer, ty, inner, offset + count * stride, resolve)?;
            count += 1;
        }
        Ok(stride * length.max(count))
    }

    fn value(&mut self, lexer: &mut Lexer<'_>, ty: Type, offset: u64, resolve: Resolve<'_>) -> Result<()> {
        let size = usize::from(ty.bytes());
        if matches!(lexer.token, Token::Word(_)) {
            if size != 8 {
                return Err(Error::malformed("an address needs a variable of 64 bits"));
            }
            return self.pointer(lexer, offset, 0..8, resolve);
        }
        match lexer.literal()? {
            // `0xFF00(name)` is the second byte of an address.
            Literal::Integer(mask) if lexer.eat(b'(')? => {
                let byte = (0..8).find(|byte| mask == 0xff << (8 * byte));
                let byte = byte.ok_or_else(|| Error::malformed("a mask must select one byte"))?;
                self.pointer(lexer, offset, byte..byte + 1, resolve)?;
                lexer.expect(b')')
            }
            literal => {
                let bytes = &ty.encode(literal)?.to_le_bytes()[..size];
                match self.runs.last_mut() {
                    Some((start, run)) if *start + run.len() as u64 == offset => run.extend_from_slice(bytes),
                    _ => self.runs.push((offset, bytes.to_vec())),
                }
                Ok(())
            }
        }
    }

    fn pointer(
        &mut self,
        lexer: &mut Lexer<'_>,
        offset: u64,
        bytes: std::ops::Range<usize>,
        resolve: Resolve<'_>,
    ) -> Result<()> {
        let mut name = lexer.word()?;
        if name == "generic" && lexer.eat(b'(')? {
            name = lexer.word()?;
            lexer.expect(b')')?;
        }
        self.pointers.push(Pointer {
            offset,
            target: resolve(name)?,
            displacement: lexer.displacement()?,
            bytes,
        });
        Ok(())
    }

    pub fn bytes(&self, base: u64) -> Vec<u8> {
        let mut image = vec![0; self.size()];
        let mut write =
            |offset: u64, bytes: &[u8]| image[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        for (offset, run) in &self.runs {
            write(*offset, run);
        }
        for pointer in &self.pointers {
            let address = match pointer.target {
                Target::Variable(offset) => base.wrapping_add(offset),
                Target::Absolute(address) => address,
            };
            write(
                pointer.offset,
                &address.wrapping_add(pointer.displacement).to_le_bytes()[pointer.bytes.clone()],
            );
        }
        image
    }
}
