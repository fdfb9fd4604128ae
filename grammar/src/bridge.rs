//! The Rust half of the bridge. Every call returns a `Result`, since an uncaught C++ exception
//! would end the process.
#![allow(unsafe_code)]

pub use ffi::*;

#[cxx::bridge(namespace = "rouse")]
mod ffi {
    unsafe extern "C++" {
        include!("bridge.h");

        type Compilers;
        type CompiledGrammar;
        type GrammarMatcher;

        fn check(structural_tag: &str) -> Result<()>;
        fn new_compiler(
            bytes: &[u8],
            lengths: &[usize],
            end_tokens: &[u32],
            cache_bytes: i64,
        ) -> Result<UniquePtr<Compilers>>;
        fn compile(compiler: &Compilers, structural_tag: &str) -> Result<UniquePtr<CompiledGrammar>>;
        fn new_matcher(grammar: &CompiledGrammar) -> Result<UniquePtr<GrammarMatcher>>;
        fn accept(matcher: Pin<&mut GrammarMatcher>, token: u32) -> Result<bool>;
        fn fill_mask(matcher: Pin<&mut GrammarMatcher>, mask: &mut [u32]) -> Result<()>;
    }
}

// SAFETY: a compiler holds an immutable vocabulary and caches that take their own locks.
unsafe impl Send for Compilers {}
// SAFETY: as above.
unsafe impl Sync for Compilers {}
// SAFETY: a matcher owns its state, and shares only its compiled grammar, which is immutable.
unsafe impl Send for GrammarMatcher {}
