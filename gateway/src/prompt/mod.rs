//! From messages to tokens.

mod adapt;
mod habits;
mod pieces;
mod places;
pub mod python_json;
mod python_text;
mod renderer;
pub mod runner;
mod sandbox;
mod shown;
mod template;
mod tokenizer;
mod words;

pub use renderer::Recipe;
pub use runner::Labelled;
pub use sandbox::{Asked, Sandbox, TEMPLATES_COMMAND, run_templates};
pub use template::{Conversation, Runners, Template};
pub use tokenizer::{Tokenizer, unmark};
