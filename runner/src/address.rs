//! Functions as offsets, so that another process of the same build can call them.
//!
//! # Safety argument
//!
//! A `Code` is made in two ways. `Code::of` takes two functions whose types agree, and both are
//! in the program's own file, at a distance from `ANCHOR` that is the same in every process of this
//! build. [`load`] takes bytes that a `Code` once wrote: every caller has them from a file or
//! a record whose checksum held, and `load` refuses those of any other build. Someone who forges
//! such a file can also replace the snapshot beside it, so that is no new power.
//!
//! A pool's calls come from no file. They reach the worker over TLS, which guards them as a
//! checksum would, from a peer that has proved that it holds the pool's secret, and then the call's
//! process over a socket pair. The secret is in a file that only the owner of the snapshot can read.
#![allow(unsafe_code)]

use std::{
    io::{Read, Write},
    path::Path,
};

use sendoff_job::build;
use sendoff_store::{Codec, Label, Result, bail, codec, sealed};
use serde::Serialize;

use crate::Context;

/// A rebuilt closure. It takes an encoded input, and delivers its own result.
pub type Body = Box<dyn FnMut(&Context, &[u8], Delivery<'_>) -> anyhow::Result<()>>;

/// Where a result goes.
pub enum Delivery<'a> {
    File(&'a Path),
    Buffer(&'a mut Vec<u8>),
}

impl Delivery<'_> {
    pub(crate) fn deliver<R: Serialize>(self, codec: Codec, result: &R) -> Result<()> {
        match self {
            Self::File(path) => sealed::write(path, codec, result),
            Self::Buffer(buffer) => codec::encode(codec, result, buffer)
                .map_err(|why| Label::of::<R>(codec).cannot_encode(&why)),
        }
    }
}

/// A static, since a small function can have two addresses in a release build.
static ANCHOR: u8 = 0;

/// Decodes the captures `C` and has the first argument rebuild the closure `F` from them.
pub(crate) type EntryPoint<Rebuild> = fn(Rebuild, &Label, &mut dyn Read) -> Result<Body>;

#[derive(Clone, Copy)]
pub(crate) struct Code {
    entry: usize,
    rebuild: usize,
}

fn anchor() -> usize {
    (&raw const ANCHOR).expose_provenance()
}

impl Code {
    pub fn of<C, F>(entry: EntryPoint<fn(C) -> F>, rebuild: fn(C) -> F) -> Self {
        Self { entry: entry as usize, rebuild: rebuild as usize }
    }

    pub fn write(self, to: &mut impl Write) -> Result<(), String> {
        let mut bytes = build::identity().map_err(|why| why.to_string())?.to_vec();
        for address in [self.entry, self.rebuild] {
            if !build::owns(address).map_err(|why| why.to_string())? {
                let why = "the closure is in a shared library; link its crate into the program";
                return Err(why.into());
            }
            bytes.extend((address.wrapping_sub(anchor()) as u64).to_le_bytes());
        }
        to.write_all(&bytes).map_err(|why| why.to_string())
    }
}

/// Rebuilds a closure from its code and its captures. `from` must have passed its checksum, or have
/// come over a pool's authenticated channel.
pub fn load(label: &Label, from: &mut dyn Read) -> Result<Body> {
    let (mut identity, mut offsets) = ([0; 32], [[0; 8]; 2]);
    let read =
        from.read_exact(&mut identity).and_then(|()| from.read_exact(offsets.as_flattened_mut()));
    if read.is_err() || identity != build::identity()? {
        bail!(
            Data,
            "the task is from another build than the program that was started for it; \
                       submit it again, with resume_from to keep its checkpoint"
        );
    }
    let address = |offset| anchor().wrapping_add(u64::from_le_bytes(offset) as usize);
    let [entry, rebuild] = offsets.map(address).map(std::ptr::with_exposed_provenance::<()>);
    // SAFETY: both addresses are functions of this build, as argued above. `entry` takes
    // `rebuild` at its true type, and all Rust function pointers are ABI-compatible as arguments.
    let (entry, rebuild) = unsafe {
        (
            std::mem::transmute::<*const (), EntryPoint<fn()>>(entry),
            std::mem::transmute::<*const (), fn()>(rebuild),
        )
    };
    entry(rebuild, label, from)
}
