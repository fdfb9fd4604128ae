//! From messages to tokens.

mod adapt;
mod habits;
mod pieces;
pub mod python_json;
mod python_text;
mod shown;
mod template;
mod tokenizer;

pub use shown::Shown;
pub use template::Template;
pub use tokenizer::{Tokenizer, unmark};
