//! What routing needs to know of a request: its tools, and what its conversation says of them.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::Body;
use super::toolset::MAX_TOOLS;

/// Of a tool or a message. No embedding model reads more.
const MAX_TEXT_BYTES: usize = 4096;
/// Of a longer conversation, this many of the first questions are passed over at a time, so that the choice seldom changes.
const QUESTIONS: usize = 32;

pub struct Tool {
    pub name: String,
    /// In words, for the embedding model.
    pub summary: String,
    /// If the request names it or has used it: the first question for which that had happened.
    pub mentioned_by: Option<usize>,
}

pub struct Catalogue {
    pub tools: Vec<Tool>,
    /// What the user has said, in order.
    pub questions: Vec<String>,
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn name_in(value: &Value) -> Option<&str> {
    value["function"]["name"].as_str()
}

fn texts(message: &Value) -> impl Iterator<Item = &str> {
    let content = &message["content"];
    content.as_str().into_iter().chain(items(content).filter_map(|part| part["text"].as_str()))
}

/// `getWeather`, `get_weather` and `get.weather` are two words.
fn as_words(name: &str) -> String {
    let (mut words, mut last) = (String::new(), ' ');
    for letter in name.chars() {
        words.extend((last.is_lowercase() && letter.is_uppercase()).then_some(' '));
        words.push(if letter.is_alphanumeric() { letter } else { ' ' });
        last = letter;
    }
    words
}

/// A message that pastes a long text asks its question before that or after it.
fn shortened(text: String) -> String {
    if text.len() <= MAX_TEXT_BYTES / 4 {
        return text;
    }
    let (start, end) = (MAX_TEXT_BYTES / 8, text.len() - MAX_TEXT_BYTES / 8);
    format!("{} {}", &text[..text.floor_char_boundary(start)], &text[text.ceil_char_boundary(end)..])
}

fn summary(name: &str, function: &Value) -> String {
    let about = |part: &Value| part["description"].as_str().unwrap_or_default().to_owned();
    let mut text = format!("{}: {}", as_words(name), about(function));
    for (name, schema) in function["parameters"]["properties"].as_object().into_iter().flatten() {
        text += &format!(" {}: {}", as_words(name), about(schema));
    }
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned()
}

/// What could be names. In some scripts they stand between other letters.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let in_any_script = text.split(|letter: char| !letter.is_alphanumeric() && !"_-.".contains(letter));
    let in_ascii = text.split(|letter: char| !letter.is_ascii_alphanumeric() && !"_-./:".contains(letter));
    in_any_script.chain(in_ascii).map(|word| word.trim_end_matches(['.', ':']))
}

fn mentions(message: &Value) -> impl Iterator<Item = &str> {
    let instructs = matches!(message["role"].as_str(), Some("system" | "developer" | "user"));
    let called = items(&message["tool_calls"]).filter_map(name_in).chain(message["function_call"]["name"].as_str());
    called.chain(texts(message).filter(move |_| instructs).flat_map(words))
}

impl Body {
    fn offered(&self) -> Option<Vec<Value>> {
        serde_json::from_slice(self.tools.as_ref()?).ok()
    }

    /// `None` if there is no choice to make. That is so too of tools for which the request will be refused.
    pub fn catalogue(&mut self, top_tools: usize) -> Option<Catalogue> {
        self.modernise().ok()?;
        let offered = self.offered().filter(|all| (top_tools + 1..=MAX_TOOLS).contains(&all.len()))?;
        let tool = |offered: &Value| {
            let name = name_in(offered)?;
            Some(Tool { name: name.to_owned(), summary: summary(name, &offered["function"]), mentioned_by: None })
        };
        let mut tools: Vec<Tool> = offered.iter().map(tool).collect::<Option<_>>()?;
        let places: HashMap<&str, usize> = offered.iter().filter_map(name_in).zip(0..).collect();
        let (mut questions, choice) = (Vec::new(), self.peek("tool_choice"));
        let mut note = |name: &str, question: usize| {
            places.get(name).into_iter().for_each(|place| _ = tools[*place].mentioned_by.get_or_insert(question));
        };
        for message in items(self.peek("messages")) {
            mentions(message).for_each(|name| note(name, questions.len()));
            let said = (message["role"] == "user").then(|| shortened(texts(message).collect::<Vec<_>>().join("\n")));
            questions.extend(said.filter(|text| !text.trim().is_empty()));
        }
        let chosen = [choice].into_iter().chain(items(&choice["allowed_tools"]["tools"]));
        chosen.filter_map(name_in).for_each(|name| note(name, questions.len()));

        let passed = questions.drain(..questions.len().saturating_sub(QUESTIONS) / QUESTIONS * QUESTIONS).len();
        tools.iter_mut().flat_map(|tool| &mut tool.mentioned_by).for_each(|by| *by = by.saturating_sub(passed));
        (places.len() == tools.len() && !questions.is_empty()).then_some(Catalogue { tools, questions })
    }

    /// Drops all other tools.
    pub(super) fn keep_tools(&mut self, names: &[String]) {
        let names: HashSet<&str> = names.iter().map(String::as_str).collect();
        if let Some(mut offered) = self.modernise().ok().and_then(|_| self.offered()) {
            offered.retain(|tool| name_in(tool).is_some_and(|name| names.contains(name)));
            self.tools = Some(Value::from(offered).to_string().into());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn catalogue(names: &[&str], mut body: Value) -> Option<Catalogue> {
        let parameters = json!({"properties": {"cityName": {"description": "Where."}}});
        let tool = |name| json!({"function": {"name": name, "description": "Does it.", "parameters": parameters}});
        body["tools"] = names.iter().map(tool).collect();
        Body::parse(body.to_string().as_bytes(), Default::default()).unwrap().catalogue(1)
    }

    #[test]
    fn a_tool_is_mentioned_by_its_whole_name_by_a_call_or_by_the_choice_but_not_by_a_result() {
        let messages = json!([
            {"role": "system", "content": "Prefer `a.b`, or else c_d. 请调用fs:read/all查询"},
            {"role": "user", "content": [{"type": "text", "text": "Is getTime2 late?"}]},
            {"role": "assistant", "tool_calls": [{"function": {"name": "used"}}]},
            {"role": "tool", "content": "call told"},
        ]);
        let body = json!({"messages": messages, "tool_choice": {"function": {"name": "chosen"}}});
        let found = catalogue(&["getTime", "a.b", "a", "c_d", "fs:read/all", "used", "told", "chosen"], body).unwrap();
        let mentioned: Vec<_> =
            found.tools.iter().filter_map(|it| Some((it.name.as_str(), it.mentioned_by?))).collect();
        assert_eq!(mentioned, [("a.b", 0), ("c_d", 0), ("fs:read/all", 0), ("used", 1), ("chosen", 1)]);
        assert_eq!(found.tools[0].summary, "get Time: Does it. city Name: Where.");
        assert_eq!(found.questions, ["Is getTime2 late?"]);
    }

    #[test]
    fn a_long_conversation_keeps_its_last_questions_and_a_long_question_its_ends() {
        let said = |count: usize| {
            let message = |index| json!({"role": "user", "content": format!("{index} {} end", "é".repeat(9000))});
            json!({"messages": (0..count).map(message).collect::<Value>()})
        };
        for (count, first) in [(1, "0 "), (63, "0 "), (64, "32 "), (95, "32 ")] {
            let questions = catalogue(&["a", "b"], said(count)).unwrap().questions;
            assert!(questions[0].starts_with(first) && questions[0].ends_with(" end") && questions[0].len() < 1100);
        }
        assert!(
            [(&["a"][..], 1), (&["a", "a"], 1), (&["a", "b"], 0)]
                .iter()
                .all(|it| catalogue(it.0, said(it.1)).is_none())
        );
    }
}
