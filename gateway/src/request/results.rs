//! The results of tools that a request brings.

use serde_json::Value;

use super::Body;

/// Of one turn. Further ones are passed over.
const MAX_RESULTS: usize = 64;

pub struct ToolResult<'a> {
    pub call_id: &'a str,
    /// The call's name and arguments.
    pub function: &'a Value,
    /// Null if the client says that the tool has failed.
    pub content: &'a Value,
}

impl Body {
    /// Only those after the assistant's last message, which are new.
    pub fn results(&self) -> Vec<ToolResult<'_>> {
        let messages = self.peek("messages").as_array().map_or(&[][..], Vec::as_slice);
        let Some(last) = messages.iter().rposition(|message| message["role"] == "assistant") else { return Vec::new() };
        let calls = messages[last]["tool_calls"].as_array().map_or(&[][..], Vec::as_slice);
        let results = messages[last + 1..].iter().take(MAX_RESULTS).filter_map(|message| {
            let call_id = message["tool_call_id"].as_str()?;
            let mut own = calls.iter().take(MAX_RESULTS).filter(|call| call["id"] == call_id);
            // Of calls that share an id, none can be told from the others.
            let call = own.next().filter(|_| own.next().is_none())?;
            let content = if message["is_error"] == true { &Value::Null } else { &message["content"] };
            Some(ToolResult { call_id, function: &call["function"], content })
        });
        results.collect()
    }

    pub fn has_tools(&self) -> bool {
        self.tools.as_ref().is_some_and(|text| text.contains(&b'{'))
    }

    /// Whether a reply may hold calls, and need show no more than them.
    pub fn may_only_call(&self) -> bool {
        self.has_tools() && self.peek("tool_choice") != "none" && self.peek("logprobs") != true
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_result_is_new_until_the_assistant_has_spoken_again() {
        for (next, want) in [("user", 1), ("system", 1), ("assistant", 0)] {
            let messages = json!([
                {"role": "assistant", "tool_calls": [{"id": "a"}]},
                {"role": "tool", "tool_call_id": "a", "content": "17"},
                {"role": next, "content": "Well"},
            ]);
            let body = Body::parse(json!({"messages": messages}).to_string().as_bytes(), Default::default()).unwrap();
            assert_eq!(body.results().len(), want, "{next}");
        }
    }
}
