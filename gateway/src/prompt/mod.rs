//! From messages to tokens.

mod adapt;
mod habits;
mod pieces;
pub mod python_json;
mod python_text;
mod template;
mod tokenizer;

pub use template::{Shown, Template};
pub use tokenizer::{Tokenizer, unmark};
