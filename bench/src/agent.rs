//! Conversations with an agent: several questions to one set of tools, with every call answered.

use std::collections::VecDeque;

use serde_json::{Value, json};

use crate::client::Outcome;

/// A request, and what may follow its reply.
#[derive(Debug, PartialEq)]
pub struct Conversation {
    pub body: Value,
    pub turns: usize,
    questions: VecDeque<Value>,
}

impl Conversation {
    pub fn single(body: Value) -> Self {
        Self { body, turns: 1, questions: VecDeque::new() }
    }

    /// A turn for each of these requests, with the tools of all of them.
    pub fn joining(bodies: &[Value]) -> Self {
        let mut tools: Vec<&Value> = Vec::new();
        for tool in bodies.iter().flat_map(|body| body["tools"].as_array()).flatten() {
            if tools.iter().all(|known| known["function"]["name"] != tool["function"]["name"]) {
                tools.push(tool);
            }
        }
        let question = |body: &Value| body["messages"].as_array()?.last().cloned();
        let mut body = bodies[0].clone();
        body["tools"] = json!(tools);
        Self { body, turns: bodies.len(), questions: bodies[1..].iter().filter_map(question).collect() }
    }

    /// Adds a reply, and then the results of its calls or else the next question.
    pub fn follow(&mut self, reply: &Outcome) {
        let Some(messages) = self.body.get_mut("messages").and_then(Value::as_array_mut) else { return };
        let has_calls = reply.ended_in_calls() && reply.invalid_calls == 0;
        let ids = (0..).map(|index| format!("c{:04}{index:04}", messages.len()));
        let call = |(id, (name, arguments))| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        let calls: Vec<Value> = ids.zip(reply.calls().filter(|_| has_calls)).map(call).collect();
        let mut message = json!({"role": "assistant", "content": reply.text});
        if has_calls {
            message["tool_calls"] = json!(calls);
        }
        messages.push(message);
        let result = |call: &Value| {
            let content = json!({"status": "done", "of": call["function"]["name"], "value": 42}).to_string();
            json!({"role": "tool", "tool_call_id": call["id"], "content": content})
        };
        messages.extend(calls.iter().map(result));
        messages.extend(self.questions.pop_front_if(|_| !has_calls));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_gets_its_result_and_an_answer_the_next_question() {
        let body = |question, tool| json!({"messages": [{"role": "user", "content": question}], "tools": [{"function": {"name": tool}}]});
        let mut conversation = Conversation::joining(&[body("a", "f"), body("b", "g"), body("c", "f")]);
        let mut call = Outcome::default();
        call.calls.insert(0, ("f".into(), "{}".into()));
        conversation.follow(&call);
        conversation.follow(&Outcome { text: "Done.".into(), ..Outcome::default() });
        let Value::Array(messages) = &conversation.body["messages"] else { panic!() };
        let roles: Vec<_> = messages.iter().map(|message| &message["role"]).collect();
        assert_eq!(roles, ["user", "assistant", "tool", "assistant", "user"]);
        assert_eq!(messages[1]["tool_calls"][0]["id"], messages[2]["tool_call_id"]);
        assert_eq!([&messages[3]["content"], &messages[4]["content"]], ["Done.", "b"]);
        assert_eq!(conversation.body["tools"].as_array().unwrap().len(), 2);
    }
}
