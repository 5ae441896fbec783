//! All that a case's author needs: `use crate::author::*`.
//!
//! A case returns a [`Verdict`]. `?` and the `assert` macros fail it. [`skip`] skips it, and so does `?` on an
//! [`Unsupported`](ErrorKind::Unsupported) error.

mod context;
mod expect;
mod hold;
mod kernels;
mod task;
mod verdict;
mod words;

pub(crate) use std::time::Duration;

pub(crate) use symgpu_hal::*;
pub(crate) use symgpu_kernels::*;
pub(crate) use symgpu_team::*;

pub(crate) use self::context::Context;
pub(crate) use self::expect::{ExpectError, Mentions, expect_same};
pub(crate) use self::hold::Hold;
pub(crate) use self::kernels::{TestKernels, test_kernels};
pub(crate) use self::task::Task;
pub(crate) use self::verdict::{Stop, Verdict, skip};
pub(crate) use self::words::{Marker, queue_word_ops};
pub(crate) use crate::case::{Case, TIMEOUT};

/// `on_device!(3, body)` is a case for rule 3, named after the function `body(&Context)`.
macro_rules! on_device {
    ($rule:expr, $body:ident) => {
        $crate::Case::on_device($rule, stringify!($body), $body)
    };
}

/// `on_team!(3, body)` is a case for rule 3, named after the function `body(&Context, Team)`.
macro_rules! on_team {
    ($rule:expr, $body:ident) => {
        $crate::Case::on_team($rule, stringify!($body), $body)
    };
}

pub(crate) use {on_device, on_team};
