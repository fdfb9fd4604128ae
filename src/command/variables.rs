//! Every flag is also an environment variable.
//!
//! A flag that commands share names its variable itself. The others of `serve` and `gateway` are `ROUSE_FLAG`, and those
//! of any other command `ROUSE_COMMAND_FLAG`. So what is set for a server reaches neither its workers nor the tools
//! that are run beside it.

use clap::builder::{BoolishValueParser, TypedValueParser};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};

const UNPREFIXED: [&str; 2] = ["serve", "gateway"];

/// `family` is the word after `rouse`.
pub fn variable(family: &str, flag: &Arg) -> Option<String> {
    let prefix = if UNPREFIXED.contains(&family) { "rouse".to_owned() } else { format!("rouse-{family}") };
    let derived = || Some(format!("{prefix}-{}", flag.get_long()?).to_uppercase().replace('-', "_"));
    flag.get_env().map(|name| name.to_string_lossy().into_owned()).or_else(derived)
}

fn is_switch(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::SetTrue)
}

/// To clap, an empty variable is a value, and a switch that is off is present.
fn is_set(name: &str, command: &Command, flag: &Arg) -> bool {
    let is_off = |value: &_| BoolishValueParser::new().parse_ref(command, None, value).is_ok_and(|on| !on);
    std::env::var_os(name).is_some_and(|value| !(value.is_empty() || is_switch(flag) && is_off(&value)))
}

/// Whether the command line has the flag, or one that it cannot go with.
fn is_overruled(command: &Command, flag: &Arg, typed: &ArgMatches) -> bool {
    let excludes = |one: &Arg, other: &Arg| command.get_arg_conflicts_with(one).contains(&other);
    let is_typed = |it: &&Arg| typed.value_source(it.get_id().as_str()) == Some(ValueSource::CommandLine);
    command.get_arguments().filter(is_typed).any(|it| it == flag || excludes(it, flag) || excludes(flag, it))
}

/// The flags that take their values from variables, and those variables.
type Taken = Vec<(String, &'static str)>;

/// `typed` is what the command line has for this command, if it calls it.
fn attach(command: Command, family: &str, typed: Option<&ArgMatches>, taken: &mut Taken) -> Command {
    let counts = |name: &str, flag: &Arg| {
        typed.is_some_and(|typed| is_set(name, &command, flag) && !is_overruled(&command, flag, typed))
    };
    let counted: Vec<String> =
        command.get_arguments().filter_map(|flag| variable(family, flag).filter(|name| counts(name, flag))).collect();
    let command = command.mut_args(|flag| {
        let Some(name) = variable(family, &flag) else { return flag };
        // Clap's own note would show the value, which may be a secret.
        let help = format!("{} [env: {name}]", flag.get_help().cloned().unwrap_or_default());
        let flag = flag.help(help).hide_env(true).env(None);
        if !counted.contains(&name) {
            return flag;
        }
        let name: &str = name.leak();
        taken.extend(flag.get_long().map(|long| (format!("--{long}"), name)));
        if is_switch(&flag) { flag.value_parser(BoolishValueParser::new()) } else { flag }.env(name)
    });
    command.mut_subcommands(|child| {
        let name = child.get_name().to_owned();
        let typed = typed.and_then(|typed| typed.subcommand_matches(&name));
        attach(child, if family.is_empty() { &name } else { family }, typed, taken)
    })
}

/// After help or a mistake, it exits.
pub fn parse(command: Command) -> ArgMatches {
    let typed = command.clone().ignore_errors(true).try_get_matches().ok();
    let (typed, mut taken) = (typed.filter(|typed| typed.subcommand().is_some()), Taken::new());
    attach(command, "", typed.as_ref(), &mut taken).try_get_matches().unwrap_or_else(|error| {
        error.print().ok();
        let complaint = if error.use_stderr() { error.to_string() } else { String::new() };
        for (flag, name) in taken.iter().filter(|(flag, _)| complaint.split([' ', '\'', '\n']).any(|it| it == flag)) {
            eprintln!("note: {flag} is set by {name}; correct or unset that");
        }
        std::process::exit(error.exit_code())
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::command::leaves;

    #[test]
    fn a_variable_has_one_meaning_and_none_is_of_those_that_kubernetes_sets_for_a_service() {
        let mut meanings = HashMap::new();
        for (words, command) in leaves() {
            for flag in command.get_arguments() {
                let Some(name) = variable(&words[0], flag) else { continue };
                let is_link = name.ends_with("_PORT") || name.contains("_PORT_") || name.contains("_SERVICE_");
                assert!(!is_link, "a Service may set {name}; give its flag an `env`");
                let meaning = flag.get_value_parser().type_id();
                let is_same = *meanings.entry(name.clone()).or_insert(meaning) == meaning;
                assert!(is_same, "{name} means something else to {words:?}; give its flag an `env`");
            }
        }
    }
}
