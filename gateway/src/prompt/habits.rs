//! What a chat template can show, found by rendering small conversations and looking for their words. Templates
//! drop what they do not know as often as they refuse it, and no list of them would stay complete.

use serde_json::{Value, json};

/// Appears in no template.
const WORD: &str = "Qzx7";
const SHORT_ID: &str = "a1b2c3d4e";

/// Where a past turn's reasoning goes.
#[derive(Clone, Copy, PartialEq)]
pub enum ReasoningPlace {
    AsItIs,
    ThinkingField,
    ContentPart,
}

pub struct Habits {
    /// Whether it wants an empty list for no tools.
    pub lists_no_tools: bool,
    pub shows_tools: bool,
    pub takes_bare_tools: bool,
    /// Whether a system message replaces its own words on how to call.
    pub forgets_how_to_call: bool,
    pub shows_system: bool,
    pub shows_system_after_results: bool,
    pub shows_later_system: bool,
    pub takes_any_order: bool,
    pub takes_empty_turns: bool,
    pub shows_calls: bool,
    pub shows_parallel_calls: bool,
    pub shows_text_beside_calls: bool,
    pub shows_unparsed_arguments: bool,
    pub takes_any_id: bool,
    pub shows_results: bool,
    pub shows_lone_results: bool,
    pub reasoning: ReasoningPlace,
}

pub fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn calling(content: &str, id: &str, arguments: &[&Value]) -> Value {
    let call =
        |arguments: &&Value| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}});
    json!({"role": "assistant", "content": content, "tool_calls": arguments.iter().map(call).collect::<Value>()})
}

fn result(content: &str, id: &str) -> Value {
    json!({"role": "tool", "content": content, "tool_call_id": id})
}

impl Habits {
    /// `render` takes messages and tools. `trigger` is what begins a call. Without it, the template's own way with
    /// tools is to be left unused.
    pub fn of(render: impl Fn(Value, Value) -> Option<String>, with_tools: bool, trigger: Option<&str>) -> Self {
        let [user, assistant, system] = ["user", "assistant", "system"].map(|role| move |text: &str| turn(role, text));
        let described = |name: &str| {
            let parameters = json!({"type": "object", "properties": {"k": {"type": "string", "description": "d"}}});
            json!([{"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}}])
        };
        let alone = |tools: Value| render(json!([user("u")]), tools);
        let lists_no_tools =
            alone(json!([])).is_some_and(|listed| alone(Value::Null).is_none_or(|null| null == listed));
        let shows_tools = trigger.is_some() && with_tools && alone(described(WORD)).is_some_and(|it| it.contains(WORD));
        let tools = if shows_tools {
            described("f")
        } else if lists_no_tools {
            json!([])
        } else {
            Value::Null
        };
        let prompt = |messages: Value| render(messages, tools.clone());
        let times = |messages: Value| prompt(messages).map_or(0, |prompt| prompt.matches(WORD).count());
        let shows = |messages: Value| times(messages) > 0;

        let (plain, marked) = (json!({"k": "v"}), json!({"k": WORD}));
        let (call, done) = (calling("", SHORT_ID, &[&plain]), result("r", SHORT_ID));
        let shows_calls = trigger.is_some() && shows(json!([user("u"), calling("", SHORT_ID, &[&marked]), done]));
        let past = if shows_calls { call.clone() } else { assistant("a") };
        let teaches =
            |messages: Value| prompt(messages).zip(trigger).is_some_and(|(prompt, trigger)| prompt.contains(trigger));
        let thinking = |key: &str, value: Value| {
            let mut message = call.clone();
            message[key] = value;
            shows(json!([user("u"), message, done]))
        };
        // A template that prints the part as it stands shows its keys too.
        let part = json!([{"type": "thinking", "thinking": WORD, "unknown": WORD}]);
        let reasoning = if !thinking("reasoning_content", WORD.into()) && thinking("thinking", WORD.into()) {
            ReasoningPlace::ThinkingField
        } else if times(json!([user("u"), {"role": "assistant", "content": part}, user("v")])) == 1 {
            ReasoningPlace::ContentPart
        } else {
            ReasoningPlace::AsItIs
        };
        Self {
            lists_no_tools,
            shows_tools,
            takes_bare_tools: alone(json!([{"type": "function", "function": {"name": "f"}}])).is_some(),
            forgets_how_to_call: teaches(json!([user("u")])) && !teaches(json!([system("s"), user("u")])),
            shows_system: shows(json!([system(WORD), user("u")])),
            shows_system_after_results: !shows_calls || shows(json!([system(WORD), user("u"), call, done])),
            shows_later_system: shows(json!([system("s"), user("u"), assistant("a"), system(WORD), user("v")])),
            takes_any_order: times(json!([user(WORD), user(&format!("{WORD}."))])) == 2,
            takes_empty_turns: prompt(json!([user("u"), assistant(""), user("v")])).is_some(),
            shows_calls,
            shows_parallel_calls: times(json!([user("u"), calling("", SHORT_ID, &[&marked, &marked]), done, done]))
                == 2,
            shows_text_beside_calls: shows(json!([
                user("u"),
                calling(WORD, SHORT_ID, &[&plain]),
                done,
                assistant("a"),
                user("v")
            ])),
            shows_unparsed_arguments: shows(json!([
                user("u"),
                calling("", SHORT_ID, &[&format!("{{{WORD}").into()]),
                done
            ])),
            takes_any_id: prompt(json!([user("u"), calling("", "call_1", &[&plain]), result("r", "call_1")])).is_some(),
            shows_results: trigger.is_some() && shows(json!([user("u"), past, result(WORD, SHORT_ID)])),
            shows_lone_results: shows(json!([user("u"), assistant("a"), result(WORD, SHORT_ID)])),
            reasoning,
        }
    }
}
