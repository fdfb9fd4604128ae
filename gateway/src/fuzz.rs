//! What must hold of the gateway's parsers for any input. Each function panics if it does not, and says whether the
//! input got all the way through.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use rouse_api::rpc::Description;
use serde_json::Value;

use crate::dialect::trial::{END, FORMATS, Trial};
use crate::dialect::{Parser, Piece};
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::prompt::runner::{Answer, Question, Runner};
use crate::prompt::{Recipe, Runners, Template};
use crate::protocol::Protocol;
use crate::request::{Api, Body, Toolsets};

const TOKENIZER: &[u8] = include_bytes!("../../tests/fixtures/granite/tokenizer.json");
/// The second shows so little that nearly all of a conversation is rewritten for it.
const TEMPLATES: [&str; 2] = [
    include_str!("../../tests/fixtures/granite/chat_template.jinja"),
    "{% for it in messages if it.role in ['user', 'assistant'] %}<|start|>{{ it.content }}<|end|>{% endfor %}",
];
const VOCABULARY: u32 = 341;
const CONTEXT: u32 = 4096;

fn pieces(trial: &Trial, output: &str) -> Vec<Piece> {
    let (mut parser, mut pieces) = (Parser::new(trial.syntax.clone()), Vec::new());
    parser.push(output, &mut pieces);
    parser.finish(&mut pieces);
    pieces
}

/// Two bytes choose a dialect and rules. Each further one is a token: first of a reply that obeys no mask, and then of
/// one that does.
pub fn dialects(input: &[u8]) -> bool {
    thread_local!(static TRIALS: RefCell<HashMap<(usize, usize), Trial>> = RefCell::default());
    let [format, kind, tokens @ ..] = input else { return false };
    let (format, kind) = (usize::from(*format) % FORMATS.len(), usize::from(*kind) % 12);
    TRIALS.with_borrow_mut(|trials| {
        let trial = trials.entry((format, kind)).or_insert_with(|| Trial::new(FORMATS[format], kind));
        let marker = |byte: u8| usize::from(byte - 128) % trial.longer.len();
        let spell =
            |byte: &u8| if byte.is_ascii() { char::from(*byte).into() } else { trial.longer[marker(*byte)].into() };
        let (free, mut is_in_call) = (tokens.iter().map(spell).collect::<Vec<String>>().concat(), false);
        for piece in pieces(trial, &free) {
            let belongs_in_call = matches!(piece, Piece::Arguments(_) | Piece::CallEnd);
            assert_eq!(belongs_in_call, is_in_call, "{:?} {free:?}: {piece:?}", FORMATS[format]);
            is_in_call = matches!(piece, Piece::CallStart { .. } | Piece::Arguments(_));
        }

        let mut tokens = tokens.iter();
        let output = trial.walk(|allowed| match tokens.next() {
            Some(byte) => {
                let wanted = if byte.is_ascii() { usize::from(*byte) } else { END + 1 + marker(*byte) };
                let other = usize::from(*byte).checked_rem(allowed.len())?;
                Some(if allowed.contains(&wanted) { wanted } else { allowed[other] })
            }
            None => {
                let mut closers = [END].into_iter().chain(b"}]\"".map(usize::from));
                closers.find(|token| allowed.contains(token)).or_else(|| allowed.last().copied())
            }
        });
        output.inspect(|output| trial.check(output, &pieces(trial, output))).is_some()
    })
}

impl Runners for Mutex<Runner> {
    fn ask(&self, question: &Question<'_>) -> Result<Answer, ApiError> {
        Ok(self.lock().expect("nothing has panicked").answer(question))
    }
}

/// The input is a request's body, whose length chooses a dialect and a template. It is read as Responses' if it has an
/// `input`, and as Anthropic's if it has a `system`.
pub fn requests(input: &[u8]) -> bool {
    static KNOWN: LazyLock<Toolsets> = LazyLock::new(Toolsets::new);
    static FRONTENDS: LazyLock<Vec<Arc<Frontend>>> = LazyLock::new(|| {
        let runners = Arc::new(Mutex::new(Runner::new()));
        let frontend = |(format, chat): (_, &str)| {
            let recipe = Recipe { chat: Some(chat.into()), tool: None, special_tokens: [].into(), format };
            Arc::new(
                Frontend::new(TOKENIZER, Some(VOCABULARY as usize), Template::new(recipe, runners.clone())).unwrap(),
            )
        };
        FORMATS.into_iter().flat_map(|format| TEMPLATES.map(|chat| (format, chat))).map(frontend).collect()
    });
    let parsed = Body::parse(input, Protocol::OpenAi);
    let is_object = serde_json::from_slice::<Value>(input).is_ok_and(|it| it.is_object());
    assert!(parsed.is_ok() || !is_object, "a JSON object was not read");
    let model = Description { max_context: CONTEXT, vocab_size: VOCABULARY, ..Description::default() };
    let job = parsed.and_then(|body| {
        let marks = [("input", Protocol::Responses), ("system", Protocol::Anthropic)];
        let other = marks.into_iter().find(|(field, _)| body.has(field));
        let body = other.map_or(Ok(body), |(_, protocol)| Body::parse(input, protocol))?;
        body.conversation("");
        let api = if body.has("prompt") { Api::Completion } else { Api::Chat };
        body.prepare(api, &model, FRONTENDS[input.len() % FRONTENDS.len()].clone(), &KNOWN, String::new())
    });
    match job.map(|job| job.request) {
        Ok(request) => {
            assert!((1..CONTEXT as usize).contains(&request.prompt.len()) && request.max_tokens > 0);
            assert!(request.prompt.iter().all(|token| *token < VOCABULARY));
            if let Some(grammar) = request.grammar.clone()
                && let Ok(Err(error)) = rouse_grammar::limited(move || rouse_grammar::check(&grammar))
            {
                panic!("a model would be woken for a grammar that it cannot compile: {error}");
            }
            true
        }
        Err(error) => {
            assert!(error.status.is_client_error() && error.message.len() < 2000, "{error:?}");
            false
        }
    }
}
