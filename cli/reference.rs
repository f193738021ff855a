//! Generates `docs/commands.md` from the commands' own help, and checks that it is current.

use std::fmt::{self, Write};

use clap::{Arg, Command, CommandFactory};

use crate::{Cli, Described};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md");
const REWRITE: &str = "SBX_REWRITE=1 cargo test --bin sbx reference";

fn visible(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|sub| !sub.is_hide_set() && sub.get_name() != "help")
}

fn page(out: &mut String) -> fmt::Result {
    let mut root = Described::command();
    root.build();
    writeln!(out, "# Commands\n\n<!-- Generated from `sbx --help` by: {REWRITE} -->\n")?;
    writeln!(out, "| Command | Does |\n|---|---|")?;
    for command in visible(&root) {
        let (name, about) = (command.get_name(), command.get_about().unwrap_or_default());
        writeln!(out, "| [`{name}`](#sbx-{name}) | {} |", prose(about))?;
    }
    writeln!(out, "\n## Everywhere\n\nThese flags go before or after the command.")?;
    arguments(out, root.get_arguments().filter(|arg| arg.is_global_set()))?;
    examples(out, &root)?;
    visible(&root).try_for_each(|command| section(out, command, "##"))
}

fn section(out: &mut String, command: &Command, heading: &str) -> fmt::Result {
    let about = command.get_long_about().or(command.get_about()).unwrap_or_default();
    let usage = command.clone().render_usage().to_string();
    writeln!(out, "\n{heading} {}\n", command.get_bin_name().unwrap_or_default())?;
    writeln!(out, "```text\n{usage}\n```\n\n{}", prose(about))?;
    let own = |arg: &&Arg| !arg.is_global_set() && !arg.is_hide_set() && arg.get_id() != "help";
    arguments(out, command.get_arguments().filter(own))?;
    examples(out, command)?;
    visible(command).try_for_each(|sub| section(out, sub, "###"))
}

fn arguments<'a>(out: &mut String, all: impl Iterator<Item = &'a Arg>) -> fmt::Result {
    for (index, arg) in all.enumerate() {
        if index == 0 {
            writeln!(out, "\n| Argument | Meaning |\n|---|---|")?;
        }
        let short = arg.get_short().filter(|_| arg.get_long().is_some());
        let short = short.map(|short| format!("-{short}, ")).unwrap_or_default();
        let mut meaning = prose(arg.get_long_help().or(arg.get_help()).unwrap_or_default());
        if arg.get_action().takes_values() {
            let values = Vec::from_iter(
                arg.get_possible_values().iter().map(|value| value.get_name().to_owned()),
            );
            if !values.is_empty() {
                write!(meaning, " [one of: {}]", values.join(", "))?;
            }
            if let [default] = arg.get_default_values() {
                write!(meaning, " [default: {}]", default.display())?;
            }
        }
        let row = [format!("`{short}{arg}`"), meaning.trim().replace('\n', " ")];
        writeln!(out, "| {} |", row.map(|cell| cell.replace('|', "\\|")).join(" | "))?;
    }
    Ok(())
}

fn examples(out: &mut String, command: &Command) -> fmt::Result {
    let text = command.get_after_help().unwrap_or_default().to_string();
    for paragraph in text.split("\n\n").filter(|paragraph| !paragraph.is_empty()) {
        match paragraph.strip_prefix("Examples:\n") {
            Some(lines) => {
                let lines = Vec::from_iter(
                    lines.lines().map(|line| line.strip_prefix("  ").unwrap_or(line)),
                );
                writeln!(out, "\n```sh\n{}\n```", lines.join("\n"))?;
            }
            None => writeln!(out, "\n{}", prose(paragraph))?,
        }
    }
    Ok(())
}

/// Help text as Markdown: what is outside backticks must not read as markup.
fn prose(text: impl ToString) -> String {
    let text = text.to_string();
    let spans = text.split('`').enumerate().map(|(index, span)| match index % 2 {
        0 => span.replace('*', "\\*").replace('<', "\\<").replace('$', "\\$"),
        _ => span.to_owned(),
    });
    Vec::from_iter(spans).join("`")
}

#[test]
fn the_command_reference_is_current() {
    let mut generated = String::new();
    page(&mut generated).unwrap();
    if std::env::var_os("SBX_REWRITE").is_some() {
        std::fs::write(PAGE, &generated).unwrap();
    }
    let committed = std::fs::read_to_string(PAGE).unwrap_or_default();
    assert!(committed == generated, "docs/commands.md has drifted; run: {REWRITE}");
}

#[test]
fn every_command_is_consistent_and_has_examples() {
    <Cli>::command().debug_assert();
    for command in visible(&Described::command()) {
        let help = command.get_after_help().unwrap_or_default().to_string();
        assert!(help.contains("sbx "), "`sbx {}` has no example", command.get_name());
    }
}
