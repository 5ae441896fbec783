//! The names declared inside a function, scope by scope.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::index::defined_twice;
use crate::ir::Slot;
use crate::syntax::types::Type;

#[derive(Clone, Copy, Debug)]
pub struct Register {
    /// A `.b128` register has its upper half in the next slot.
    pub slot: Slot,
    pub bits: u8,
}

#[derive(Clone, Debug)]
pub enum Local<'a> {
    Register(Register),
    /// A `.local` variable, or a parameter of a device function or of a call.
    Frame {
        offset: u64,
        size: u64,
    },
    KernelParameter {
        offset: u64,
        size: u64,
    },
    Shared {
        offset: u64,
    },
    BranchTargets(Rc<[&'a str]>),
}

#[derive(Default)]
struct Scope<'a> {
    parent: Option<usize>,
    names: FxHashMap<&'a str, Local<'a>>,
    /// `%r<100>` by its prefix. A member gets its slot on first use.
    families: FxHashMap<&'a str, (u64, Type)>,
    labels: FxHashMap<&'a str, u32>,
}

/// All scopes of a function. Closed ones are kept, because branches are resolved at the end.
pub struct Scopes<'a> {
    scopes: Vec<Scope<'a>>,
    pub current: usize,
    /// Slots handed out so far, registers and predicates in one numbering.
    pub variables: u32,
}

impl<'a> Scopes<'a> {
    pub fn new() -> Self {
        Self { scopes: vec![Scope::default()], current: 0, variables: Slot::RESERVED }
    }

    pub fn open(&mut self) {
        self.scopes.push(Scope { parent: Some(self.current), ..Scope::default() });
        self.current = self.scopes.len() - 1;
    }

    pub fn close(&mut self) {
        self.current = self.scopes[self.current].parent.unwrap_or(0);
    }

    pub fn fresh(&mut self, ty: Type) -> Register {
        let class = if ty.is_predicate() { Slot::PREDICATE } else { 0 };
        let slot = Slot(class | self.variables);
        self.variables += u32::from(ty.bits.div_ceil(64));
        Register { slot, bits: ty.bits }
    }

    pub fn declare(&mut self, name: &'a str, local: Local<'a>) -> Result<()> {
        self.scopes[self.current].names.insert(name, local).map_or(Ok(()), |_| Err(defined_twice(name)))
    }

    pub fn declare_family(&mut self, prefix: &'a str, count: u64, ty: Type) -> Result<()> {
        self.scopes[self.current]
            .families
            .insert(prefix, (count, ty))
            .map_or(Ok(()), |_| Err(defined_twice(prefix)))
    }

    pub fn declare_label(&mut self, name: &'a str, position: u32) -> Result<()> {
        self.scopes[self.current].labels.insert(name, position).map_or(Ok(()), |_| Err(defined_twice(name)))
    }

    pub fn find(&mut self, name: &'a str) -> Option<Local<'a>> {
        let mut at = self.current;
        loop {
            let scope = &self.scopes[at];
            if let Some(local) = scope.names.get(name) {
                return Some(local.clone());
            }
            if let Some(ty) = scope.family_of(name) {
                let local = Local::Register(self.fresh(ty));
                self.scopes[at].names.insert(name, local.clone());
                return Some(local);
            }
            at = scope.parent?;
        }
    }

    pub fn find_label(&self, name: &str, mut at: usize) -> Option<u32> {
        loop {
            if let Some(&position) = self.scopes[at].labels.get(name) {
                return Some(position);
            }
            at = self.scopes[at].parent?;
        }
    }
}

impl Scope<'_> {
    fn family_of(&self, name: &str) -> Option<Type> {
        if self.families.is_empty() {
            return None;
        }
        let bytes = name.as_bytes();
        let (mut split, mut number) = (bytes.len(), 0);
        while split > 0 && bytes.len() - split < 18 && bytes[split - 1].is_ascii_digit() {
            number += u64::from(bytes[split - 1] - b'0') * 10u64.pow((bytes.len() - split) as u32);
            split -= 1;
        }
        let &(count, ty) = self.families.get(&name[..split])?;
        let padded = bytes.len() - split > 1 && bytes[split] == b'0';
        (split < bytes.len() && !padded && number < count).then_some(ty)
    }
}
