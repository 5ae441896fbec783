//! PTX as text: tokens, declarations and the parts of an instruction.

pub mod declaration;
pub mod instruction;
pub mod lexer;
pub mod types;
