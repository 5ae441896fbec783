//! The top level of a module: what it declares, and where each function's text starts.

use rustc_hash::FxHashMap;

use crate::error::{Error, ErrorKind, Result, excerpt};
use crate::image::{Image, Target};
use crate::ir::window;
use crate::syntax::declaration::{Declarator, Element};
use crate::syntax::lexer::{Lexer, Position, Token};

/// The alignment of the address at which the machine puts the variables.
const IMAGE_ALIGN: u64 = 256;

#[derive(Clone, Copy, Debug)]
pub enum Symbol {
    Function(usize),
    Global {
        offset: u64,
        size: u64,
    },
    Shared {
        size: u64,
        align: u64,
    },
    DynamicShared {
        align: u64,
    },
    /// Declared as this, and refused only in the kernels that use it.
    Unusable(&'static str),
}

#[derive(Debug)]
pub struct Function {
    pub name: Box<str>,
    pub is_kernel: bool,
    /// Where its signature starts, if it has a body.
    pub definition: Option<Position>,
}

impl Function {
    pub fn is_runnable_kernel(&self) -> bool {
        self.is_kernel && self.definition.is_some()
    }
}

#[derive(Debug, Default)]
pub struct Index {
    pub target: u32,
    pub symbols: FxHashMap<Box<str>, Symbol>,
    pub functions: Vec<Function>,
    pub image: Image,
    pub files: FxHashMap<u64, String>,
}

impl Index {
    pub fn build(text: &str) -> Result<Self> {
        let lexer = &mut Lexer::new(text, Position::START)?;
        let mut index = Self::default();
        index.header(lexer)?;
        let mut external = false;
        while lexer.token != Token::End {
            let Token::Dot(directive) = lexer.token else { return Err(lexer.expected("a directive")) };
            let line = lexer.line();
            let found = lexer.advance()?;
            match directive {
                "visible" | "weak" | "common" | "extern" => {}
                "entry" | "func" => index.function(lexer, directive == "entry")?,
                "global" | "const" | "shared" => index.variables(lexer, directive == "shared", external)?,
                "file" => index.file(lexer)?,
                "alias" => index.alias(lexer)?,
                "pragma" => lexer.skip_statement()?,
                "section" => {
                    lexer.advance()?;
                    if !lexer.at(b'{') {
                        return Err(lexer.expected("`{`"));
                    }
                    lexer.skip_braces()?;
                }
                _ => {
                    return Err(
                        Error::unsupported(format!("the directive {found} outside a function")).at(line)
                    );
                }
            }
            external = directive == "extern";
        }
        Ok(index)
    }

    fn header(&mut self, lexer: &mut Lexer<'_>) -> Result<()> {
        if lexer.token != Token::Dot("version") {
            return Err(lexer.expected("`.version`, with which PTX starts"));
        }
        lexer.advance()?;
        lexer.literal()?;
        if lexer.token != Token::Dot("target") {
            return Err(lexer.expected("`.target`"));
        }
        let line = lexer.line();
        lexer.advance()?;
        loop {
            match lexer.word()? {
                "debug" | "texmode_unified" | "texmode_independent" => {}
                name => {
                    let number =
                        name.strip_prefix("sm_").map(|rest| rest.trim_end_matches(['a', 'f']).parse());
                    let Some(Ok(number @ 20..)) = number else {
                        return Err(Error::unsupported(format!("the target `{}`", excerpt(name))).at(line));
                    };
                    self.target = number;
                }
            }
            if !lexer.eat(b',')? {
                break;
            }
        }
        let line = lexer.line();
        if lexer.advance()? != Token::Dot("address_size") || lexer.integer()? != 64 {
            return Err(Error::unsupported("32-bit addresses: the module needs `.address_size 64`").at(line));
        }
        Ok(())
    }

    fn file(&mut self, lexer: &mut Lexer<'_>) -> Result<()> {
        let number = lexer.integer()?;
        let Token::Text(name) = lexer.token else { return Err(lexer.expected("a file name")) };
        self.files.insert(number, name.to_owned());
        lexer.advance()?;
        // A time stamp and a size may follow.
        while lexer.eat(b',')? {
            lexer.integer()?;
        }
        Ok(())
    }

    fn alias(&mut self, lexer: &mut Lexer<'_>) -> Result<()> {
        let alias = lexer.word()?;
        lexer.expect(b',')?;
        let original = lexer.word()?;
        match (self.symbols.get(alias), self.symbols.get(original)) {
            (Some(&Symbol::Function(alias)), Some(&Symbol::Function(original)))
                if !self.functions[alias].is_kernel && !self.functions[original].is_kernel =>
            {
                self.functions[alias].definition = self.functions[original].definition;
                lexer.expect(b';')
            }
            _ => Err(lexer.error(ErrorKind::Malformed, "`.alias` needs two declared device functions")),
        }
    }

    /// Finds a function's name and end. Its signature is read when it is decoded, so that a parameter
    /// of an unsupported type blocks only this function.
    fn function(&mut self, lexer: &mut Lexer<'_>, is_kernel: bool) -> Result<()> {
        let start = lexer.position();
        if lexer.eat(b'(')? {
            while !lexer.eat(b')')? {
                if lexer.advance()? == Token::End {
                    return Err(lexer.expected("`)`"));
                }
            }
        }
        let name = lexer.word()?;
        let definition = loop {
            match lexer.token {
                Token::Mark(b'{') => break lexer.skip_braces().map(|()| Some(start))?,
                Token::Mark(b';') => break lexer.advance().map(|_| None)?,
                Token::Dot("pragma") => lexer.skip_statement()?,
                Token::End | Token::Dot("entry" | "func") => return Err(lexer.expected("`{` or `;`")),
                _ => drop(lexer.advance()?),
            }
        };
        match self.symbols.get(name) {
            None => {
                self.symbols.insert(name.into(), Symbol::Function(self.functions.len()));
                self.functions.push(Function { name: name.into(), is_kernel, definition });
            }
            Some(&Symbol::Function(id))
                if self.functions[id].is_kernel == is_kernel
                    && self.functions[id].definition.and(definition).is_none() =>
            {
                self.functions[id].definition = self.functions[id].definition.or(definition);
            }
            Some(_) => return Err(defined_twice(name).at(start.line())),
        }
        Ok(())
    }

    fn variables(&mut self, lexer: &mut Lexer<'_>, shared: bool, external: bool) -> Result<()> {
        if let Token::Dot("texref" | "samplerref" | "surfref") = lexer.token {
            lexer.advance()?;
            self.symbols.insert(lexer.word()?.into(), Symbol::Unusable("the texture or surface"));
            if lexer.eat(b'=')? && lexer.at(b'{') {
                lexer.skip_braces()?;
            }
            return lexer.expect(b';');
        }
        let element = Element::parse(lexer)?;
        loop {
            let line = lexer.line();
            let declarator = Declarator::parse(lexer, element)?;
            let (name, align) = (declarator.name, element.align);
            let symbol = match (shared, external) {
                (true, true) => Symbol::DynamicShared { align },
                (true, false) => Symbol::Shared { size: declarator.size, align },
                (false, true) => Symbol::Unusable("the unlinked external variable"),
                (false, false) => self.global(lexer, element, &declarator)?,
            };
            match self.symbols.insert(name.into(), symbol) {
                None | Some(Symbol::Unusable(_) | Symbol::DynamicShared { .. }) => {}
                Some(_) => return Err(defined_twice(name).at(line)),
            }
            if !lexer.eat(b',')? {
                return lexer.expect(b';');
            }
        }
    }

    fn global(
        &mut self,
        lexer: &mut Lexer<'_>,
        element: Element,
        declarator: &Declarator<'_>,
    ) -> Result<Symbol> {
        let offset = self.image.next_offset(element);
        let resolve = |name: &str| match self.symbols.get(name) {
            _ if name == declarator.name => Ok(Target::Variable(offset)),
            Some(&Symbol::Global { offset, .. }) => Ok(Target::Variable(offset)),
            Some(&Symbol::Function(id)) => Ok(Target::Absolute(window::FUNCTION + id as u64)),
            _ => Err(Error::malformed(format!(
                "`{}` is no function or variable declared above",
                excerpt(name)
            ))),
        };
        let size = self.image.add(lexer, element, declarator, &resolve)?;
        Ok(if element.align > IMAGE_ALIGN {
            Symbol::Unusable("an alignment over 256 bytes, on the variable")
        } else {
            Symbol::Global { offset, size }
        })
    }
}

pub fn defined_twice(name: &str) -> Error {
    Error::malformed(format!("`{}` is defined twice", excerpt(name)))
}
