//! The Rust half of the bridge. Every call that allocates returns a `Result`, since an uncaught C++ exception
//! would end the process.
#![allow(unsafe_code)]

pub use ffi::*;

use crate::limits::on_spent;

#[cxx::bridge(namespace = "rouse")]
mod ffi {
    /// Token ids that no vocabulary has.
    #[repr(i32)]
    enum Mark {
        AnyOrder = 0x7fff_ff00,
        Required,
        Optional,
        Repeatable,
    }

    extern "Rust" {
        fn on_spent(cause: u8);
    }

    unsafe extern "C++" {
        include!("bridge.h");

        type Compiler;
        type CompiledGrammar;
        type GrammarMatcher;

        fn begin_allowance(nanoseconds: i64, bytes: i64);
        fn end_allowance() -> u8;

        fn check(structural_tag: &str) -> Result<()>;
        fn new_compiler(
            bytes: &[u8],
            lengths: &[usize],
            end_tokens: &[u32],
            cache_bytes: usize,
        ) -> Result<UniquePtr<Compiler>>;
        fn compile(compiler: &Compiler, structural_tag: &str) -> Result<UniquePtr<CompiledGrammar>>;
        fn memory_bytes(grammar: &CompiledGrammar) -> usize;
        fn new_matcher(grammar: &CompiledGrammar) -> Result<UniquePtr<GrammarMatcher>>;
        fn accept(matcher: Pin<&mut GrammarMatcher>, token: u32) -> Result<bool>;
        fn roll_back(matcher: Pin<&mut GrammarMatcher>, tokens: usize) -> Result<()>;
        fn fill_mask(matcher: Pin<&mut GrammarMatcher>, mask: &mut [u32]) -> Result<()>;
    }
}

// SAFETY: a compiler holds an immutable vocabulary and a cache that takes its own locks.
unsafe impl Send for Compiler {}
// SAFETY: as above.
unsafe impl Sync for Compiler {}
// SAFETY: a compiled grammar is immutable.
unsafe impl Send for CompiledGrammar {}
// SAFETY: as above.
unsafe impl Sync for CompiledGrammar {}
// SAFETY: a matcher owns its state, and shares only its compiled grammar, which is immutable.
unsafe impl Send for GrammarMatcher {}
