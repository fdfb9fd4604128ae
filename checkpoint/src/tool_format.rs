//! Which way of writing tool calls a chat template teaches.

use rouse_api::ToolFormat;

/// The first format of whose signs a template has all. Some templates put a marker together from its parts.
const SIGNS: [(ToolFormat, &[&str]); 14] = [
    (ToolFormat::Harmony, &["<|channel|>", "<|call|>"]),
    (ToolFormat::DeepseekV41, &["｜DSML｜", " calls>"]),
    (ToolFormat::DeepseekV32, &["｜DSML｜", "function_calls>"]),
    (ToolFormat::DeepseekV4, &["｜DSML｜", "tool_calls>"]),
    // V3 and R1 have the same markers around a fenced block, and never write a name before the separator.
    (ToolFormat::DeepseekV31, &["<｜tool▁calls▁begin｜>", "['name'] + '<｜tool▁sep｜>"]),
    (ToolFormat::MistralId, &["[TOOL_CALLS]", "[CALL_ID]"]),
    (ToolFormat::Mistral, &["[TOOL_CALLS]", "[ARGS]"]),
    (ToolFormat::MistralList, &["[TOOL_CALLS]"]),
    (ToolFormat::Internlm2, &["<|action_start|>"]),
    (ToolFormat::Granite3, &["<|tool_call|>", "<|start_of_role|>"]),
    (ToolFormat::Llama3, &["<|start_header_id|>ipython"]),
    (ToolFormat::Qwen3Xml, &["<tool_call>", "<function="]),
    // GLM has Hermes' marker around arguments of its own kind.
    (ToolFormat::Generic, &["<tool_call>", "<arg_key>"]),
    (ToolFormat::Hermes, &["<tool_call>"]),
];

pub fn taught_by(template: &str) -> Option<ToolFormat> {
    SIGNS.into_iter().find(|(_, signs)| signs.iter().all(|sign| template.contains(sign))).map(|(format, _)| format)
}
