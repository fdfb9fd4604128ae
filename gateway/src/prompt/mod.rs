//! From messages to tokens.

mod python_json;
mod template;
mod tokenizer;

pub use template::Template;
pub use tokenizer::Tokenizer;
