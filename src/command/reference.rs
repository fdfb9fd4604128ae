//! Writes `docs/reference.md` from the commands and the CRDs, and checks that the committed one is current.

use clap::{Arg, Command, CommandFactory};
use serde_json::Value;

use super::variables::variable;
use super::{Rouse, leaves};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference.md");
const UPDATE: &str = "UPDATE_REFERENCE=1 cargo test --workspace --bin rouse reference";

fn code(text: impl std::fmt::Display) -> String {
    format!("`{text}`")
}

fn table(header: [&str; 4], rows: Vec<[String; 4]>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let line = |cells: [String; 4]| format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "));
    let rows: String = rows.into_iter().map(line).collect();
    format!("\n{}|---|---|---|---|\n{rows}", line(header.map(str::to_owned)))
}

fn flag_row(family: &str, flag: &Arg) -> [String; 4] {
    let takes_value = flag.get_action().takes_values();
    let choices = flag.get_value_parser().possible_values().filter(|_| takes_value);
    let value = match (choices, flag.get_value_names()) {
        (Some(choices), _) => choices.map(|it| it.get_name().to_owned()).collect::<Vec<_>>().join("|"),
        (None, Some([name, ..])) if takes_value => name.to_string(),
        _ => String::new(),
    };
    let names =
        flag.get_short().map(|it| format!("-{it}, ")).into_iter().chain(flag.get_long().map(|it| format!("--{it} ")));
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let (help, default) = match (flag.get_default_values(), help.split_once("[default: ")) {
        ([default, ..], _) => (&*help, code(default.display())),
        (_, Some((help, default))) => (help.trim_end(), default.trim_end_matches(']').to_owned()),
        _ => (&*help, if flag.is_required_set() { "required" } else { "" }.to_owned()),
    };
    let name = code(names.chain([value]).collect::<String>().trim_end());
    [name, variable(family, flag).map(code).unwrap_or_default(), default, help.to_owned()]
}

fn flags(family: &str, command: &Command) -> String {
    table(
        ["argument", "variable", "default", "meaning"],
        command.get_arguments().map(|it| flag_row(family, it)).collect(),
    )
}

fn section((words, command): &(Vec<String>, Command)) -> String {
    let (about, help) =
        (command.get_about().unwrap(), command.get_after_help().cloned().unwrap_or_default().to_string());
    let examples: String = help.lines().skip(1).map(|line| format!("{}\n", line.trim())).collect();
    format!("\n## `rouse {}`\n\n{about}.\n\n```sh\n{examples}```\n{}", words.join(" "), flags(&words[0], command))
}

fn kind(schema: &Value) -> String {
    if let Some(choices) = schema["enum"].as_array() {
        return choices.iter().filter_map(Value::as_str).map(code).collect::<Vec<_>>().join(", ");
    }
    let bound = |name: &str| schema[name].as_f64().filter(|bound| *bound < f64::from(i32::MAX));
    match (schema["type"].as_str().unwrap(), bound("minimum"), bound("maximum")) {
        ("array", ..) => format!("list of {}s", kind(&schema["items"])),
        ("object", ..) if schema["additionalProperties"].is_object() => "map of strings".into(),
        (kind, Some(least), Some(most)) => format!("{kind}, {least} to {most}"),
        (kind, Some(least), None) => format!("{kind}, from {least}"),
        (kind, ..) => kind.into(),
    }
}

fn field_rows(path: &str, schema: &Value) -> Vec<[String; 4]> {
    let rows = |(name, field): (&String, &Value)| {
        let is_required = schema["required"].as_array().is_some_and(|names| names.iter().any(|it| it == name));
        let default = match &field["default"] {
            Value::Null | Value::Object(_) => if is_required { "required" } else { "" }.to_owned(),
            Value::String(text) => code(text),
            other => code(other),
        };
        let (path, meaning) = (format!("{path}.{name}"), field["description"].as_str().unwrap_or_default());
        let own = [code(&path[1..]), kind(field), default, meaning.replace('\n', " ")];
        // Conditions have the fields that Kubernetes gives them everywhere.
        let items = if name == "conditions" { Vec::new() } else { field_rows(&format!("{path}[]"), &field["items"]) };
        [vec![own], field_rows(&path, field), items].concat()
    };
    schema["properties"].as_object().into_iter().flatten().flat_map(rows).collect()
}

fn resource(crd: &Value) -> String {
    let (spec, text) = (&crd["spec"], |value: &Value| value.as_str().unwrap().to_owned());
    let (version, header) = (&spec["versions"][0], |part| [part, "type", "default", "meaning"]);
    let schema = &version["schema"]["openAPIV3Schema"];
    format!(
        "\n## `{}`\n\n{} Its `apiVersion` is `{}/{}`.\n{}{}",
        text(&spec["names"]["kind"]),
        text(&schema["description"]),
        text(&spec["group"]),
        text(&version["name"]),
        table(header("field of `spec`"), field_rows("", &schema["properties"]["spec"])),
        table(header("field of `status`"), field_rows("", &schema["properties"]["status"])),
    )
}

fn reference() -> String {
    let (commands, crds) =
        (leaves(), serde_saphyr::from_str_multiple::<Value, Vec<_>>(&rouse_operator::crds()).unwrap());
    let names = commands.iter().map(|(words, _)| format!("rouse {}", words.join(" ")));
    let names = names.chain(crds.iter().map(|crd| crd["spec"]["names"]["kind"].as_str().unwrap().to_owned()));
    let links: Vec<String> = names.map(|it| format!("[`{it}`](#{})", it.to_lowercase().replace(' ', "-"))).collect();
    format!(
        "# Reference\n\n<!-- Generated from the code by `{UPDATE}`. -->\n\n\
         Every command, flag, variable and field. [Commands](commands.md) explains them, and how\n\
         [variables, sizes and times](commands.md#flags-and-variables) are written.\n\n{}\n\n## Every command\n{}{}{}",
        links.join(" ·\n"),
        flags("", &Rouse::command()),
        commands.iter().map(section).collect::<String>(),
        crds.iter().map(resource).collect::<String>(),
    )
}

#[test]
fn the_committed_reference_is_the_generated_one() {
    let generated = reference();
    if std::env::var_os("UPDATE_REFERENCE").is_some() {
        std::fs::write(PATH, &generated).unwrap();
    }
    assert!(
        std::fs::read_to_string(PATH).is_ok_and(|it| it == generated),
        "docs/reference.md is stale; run `{UPDATE}`"
    );
}
