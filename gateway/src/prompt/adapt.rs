//! Rewrites a conversation so that a template shows all of it. What the template can show is left as it is.
//!
//! Users' strings have been marked by now, so the markers that are written here become control tokens.

use serde_json::{Map, Value, json};

use super::habits::{Habits, ReasoningPlace, turn};
use super::python_json::dumps;
use crate::dialect::Dialect;
use crate::schema::visit;

/// For a turn that a template insists on, and the conversation lacks.
const FILLER: &str = "...";
/// A model that has never met a result would otherwise only repeat its call.
const AFTER_RESULTS: &str =
    "Now answer the user in plain text, using this result. Call a function only if something is still missing.";

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn calls(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

fn join(first: &str, second: &str) -> Value {
    [first, second].into_iter().filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n").into()
}

fn take(message: &mut Value, key: &str) -> Option<Value> {
    message.as_object_mut()?.shift_remove(key)
}

pub struct Adapter<'a> {
    pub habits: &'a Habits,
    pub dialect: &'a Dialect,
}

impl Adapter<'_> {
    pub fn messages(&self, mut messages: Vec<Value>, tools: &[Value]) -> Vec<Value> {
        let habits = self.habits;
        if !habits.takes_empty_turns {
            messages.retain(|it| it["role"] != "assistant" || !content(it).is_empty() || !calls(it).is_empty());
        }
        self.place_system(&mut messages, tools);
        let mut adapted = Vec::new();
        for turn in messages.chunk_by_mut(|_, next| next["role"] == "tool") {
            self.adapt_turn(turn, &mut adapted);
        }
        if !habits.takes_any_order {
            adapted = alternate(adapted);
        }
        self.rescue_system(&mut adapted);
        adapted.iter_mut().for_each(|message| self.place_reasoning(message));
        adapted
    }

    pub fn tools(&self, mut tools: Vec<Value>) -> Value {
        let habits = self.habits;
        tools.iter_mut().filter(|_| !habits.takes_bare_tools).for_each(describe_fully);
        tools.retain(|_| habits.shows_tools);
        if tools.is_empty() && !habits.lists_no_tools { Value::Null } else { tools.into() }
    }

    fn how_to_call(&self) -> String {
        let example = self.dialect.write([("FUNCTION_NAME", &json!({"PARAMETER_NAME": "VALUE"}))].into_iter());
        format!(
            "To call a function, reply in exactly this form:\n{example}\nYou will then be given its result. If no function is needed, or you have the results, answer in plain text."
        )
    }

    /// Gathers system messages where only a first is shown, and adds what the template will not say of the tools.
    fn place_system(&self, messages: &mut Vec<Value>, tools: &[Value]) {
        let (habits, is_system) = (self.habits, |message: &Value| message["role"] == "system");
        let add = |messages: &mut Vec<Value>, text: &str| match messages.first_mut().filter(|it| is_system(it)) {
            Some(first) => first["content"] = join(content(first), text),
            None => messages.insert(0, turn("system", text)),
        };
        if !habits.shows_later_system {
            let all: Vec<Value> = messages.extract_if(.., |message| is_system(message)).collect();
            if !all.is_empty() {
                add(messages, &all.iter().map(content).collect::<Vec<_>>().join("\n\n"));
            }
        }
        let functions = || tools.iter().map(|tool| &tool["function"]);
        match self.dialect.roles {
            _ if tools.is_empty() => {}
            _ if habits.shows_tools && habits.forgets_how_to_call && messages.first().is_some_and(is_system) => {
                add(messages, &self.how_to_call())
            }
            _ if habits.shows_tools => {}
            Some([role, _]) => {
                let after_system = messages.iter().take_while(|message| is_system(message)).count();
                messages.insert(after_system, turn(role, &dumps(&functions().cloned().collect())));
            }
            None => {
                let list = functions().map(dumps).collect::<Vec<_>>().join("\n");
                add(
                    messages,
                    &format!("You can call these functions:\n<tools>\n{list}\n</tools>\n\n{}", self.how_to_call()),
                );
            }
        }
    }

    /// Moves the system message into a user's turn, where the template would lose it.
    fn rescue_system(&self, messages: &mut Vec<Value>) {
        let is_user = |message: &Value| message["role"] == "user";
        let place = if !self.habits.shows_system {
            messages.iter().position(is_user)
        } else if !self.habits.shows_system_after_results && !messages.last().is_some_and(is_user) {
            messages.iter().rposition(is_user)
        } else {
            None
        };
        if let Some(place) = place.filter(|_| messages[0]["role"] == "system") {
            messages[place]["content"] = join(content(&messages[0]), content(&messages[place]));
            messages.remove(0);
        }
    }

    /// A message, and the results that follow it.
    fn adapt_turn(&self, turn: &mut [Value], out: &mut Vec<Value>) {
        let habits = self.habits;
        let (first, results) = turn.split_at_mut(usize::from(turn[0]["role"] != "tool"));
        let Some(message) = first.first_mut().filter(|message| !calls(message).is_empty()) else {
            out.extend_from_slice(first);
            return self.add_results(results, habits.shows_results && habits.shows_lone_results, out);
        };
        if !habits.shows_calls {
            let functions = calls(message).iter().map(|call| &call["function"]);
            let block =
                self.dialect.write(functions.map(|it| (it["name"].as_str().unwrap_or_default(), &it["arguments"])));
            message["content"] = join(content(message), &block);
            take(message, "tool_calls");
            out.push(message.take());
            return self.add_results(results, habits.shows_results, out);
        }
        self.mend_calls(message, results, out.len());
        if !habits.shows_text_beside_calls && !content(message).is_empty() {
            out.push(super::habits::turn("assistant", content(message)));
            message["content"] = "".into();
        }
        let (all, mut results) = (calls(message).to_vec(), &*results);
        let groups = all.chunks(if habits.shows_parallel_calls { all.len() } else { 1 });
        for (left, group) in (0..groups.len()).rev().zip(groups) {
            message["tool_calls"] = group.into();
            out.push(message.clone());
            take(message, "reasoning_content");
            message["content"] = "".into();
            let own;
            (own, results) = results.split_at(if left == 0 { results.len() } else { results.len().min(1) });
            self.add_results(own, habits.shows_results, out);
        }
    }

    /// `position` sets this turn's ids apart from those of others.
    fn mend_calls(&self, message: &mut Value, results: &mut [Value], position: usize) {
        for (index, call) in message["tool_calls"].as_array_mut().into_iter().flatten().enumerate() {
            let arguments = &mut call["function"]["arguments"];
            if !arguments.is_object() && !self.habits.shows_unparsed_arguments {
                *arguments = json!({"arguments": arguments});
            }
            if !self.habits.takes_any_id {
                let made_up = Value::from(format!("{position} {index}"));
                call["id"] = short_id(if call["id"].is_string() { &call["id"] } else { &made_up });
                if let Some(result) = results.get_mut(index).filter(|result| result["tool_call_id"].is_null()) {
                    result["tool_call_id"] = call["id"].clone();
                }
            }
        }
    }

    fn add_results(&self, results: &[Value], as_they_are: bool, out: &mut Vec<Value>) {
        match self.dialect.roles {
            Some([_, role]) if !self.habits.shows_calls => out.extend(results.iter().map(|it| turn(role, content(it)))),
            _ if as_they_are => out.extend(results.iter().cloned().map(|mut result| {
                if !self.habits.takes_any_id && self.habits.shows_calls {
                    result["tool_call_id"] = short_id(&result["tool_call_id"]);
                }
                result
            })),
            _ if results.is_empty() => {}
            _ => {
                let blocks = results.iter().map(|it| format!("<tool_response>\n{}\n</tool_response>", content(it)));
                let reminder = (!self.habits.shows_tools).then(|| AFTER_RESULTS.to_owned());
                out.push(turn("user", &blocks.chain(reminder).collect::<Vec<_>>().join("\n")));
            }
        }
    }

    fn place_reasoning(&self, message: &mut Value) {
        let place = self.habits.reasoning;
        let Some(reasoning) = (place != ReasoningPlace::AsItIs).then(|| take(message, "reasoning_content")).flatten()
        else {
            return;
        };
        match place {
            ReasoningPlace::ThinkingField => message["thinking"] = reasoning,
            _ => {
                message["content"] =
                    json!([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content(message)}])
            }
        }
    }
}

/// Nine letters or digits, and always the same for one id.
fn short_id(id: &Value) -> Value {
    match id.as_str().unwrap_or_default() {
        id if id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) => id.into(),
        id => blake3::hash(id.as_bytes()).to_hex()[..9].into(),
    }
}

fn describe_fully(tool: &mut Value) {
    let function = &mut tool["function"];
    if !function["description"].is_string() {
        function["description"] = "".into();
    }
    if function["parameters"].is_null() {
        function["parameters"] = json!({"type": "object"});
    }
    if function["parameters"]["properties"].is_null() {
        function["parameters"]["properties"] = json!({});
    }
}

/// Makes the turns that are neither calls nor results run user, assistant, user.
fn alternate(messages: Vec<Value>) -> Vec<Value> {
    let (mut out, mut last): (Vec<Value>, Option<usize>) = (Vec::new(), None);
    for mut message in messages {
        let role = message["role"].clone();
        if role != "user" && (role != "assistant" || !calls(&message).is_empty()) {
            out.push(message);
            continue;
        }
        match last {
            None if role == "assistant" => out.push(turn("user", FILLER)),
            Some(last) if out[last]["role"] == role && role == "user" && last + 1 < out.len() => {
                out.push(turn("assistant", FILLER))
            }
            Some(last) if out[last]["role"] == role => {
                // In place, since there may be thousands in a row.
                if let Value::String(mut text) = out.remove(last)["content"].take() {
                    text.extend([if text.is_empty() { "" } else { "\n\n" }, content(&message)]);
                    message["content"] = text.into();
                }
            }
            _ => {}
        }
        last = Some(out.len());
        out.push(message);
    }
    out
}

/// For a template that has refused these variables: says the same in forms that more templates take.
pub fn simplify(variables: &mut Map<String, Value>) {
    let tools = variables.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten();
    for parameters in tools.filter_map(|tool| tool["function"].get_mut("parameters")) {
        visit(parameters, &mut |schema| {
            // One template adds a default to a text, and another recurses without end on a list of types.
            if let Some(default) = schema.get_mut("default").filter(|it| !it.is_string()) {
                *default = default.to_string().into();
            }
            if let Some(Value::Array(types)) = schema.get("type").filter(|_| !schema.contains_key("anyOf")).cloned() {
                schema.shift_remove("type");
                schema.insert("anyOf".into(), types.into_iter().map(|kind| json!({"type": kind})).collect());
            }
        });
    }
    if let Some(effort) = variables.get_mut("reasoning_effort") {
        let nearest =
            [("minimal", "low"), ("xhigh", "high"), ("max", "high")].into_iter().find(|(rare, _)| effort == rare);
        *effort = nearest.map_or(effort.take(), |(_, usual)| usual.into());
    }
}
