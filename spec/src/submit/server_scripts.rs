//! What the script that starts a server reads from its environment, which the job file doesn't show.

use crate::job::command::Command;
use crate::job::server::OWN_PORT;
use crate::submit::draft::{Submitter, read_script};
use crate::syntax::node::{Kind, YamlNode};
use indexmap::IndexSet;
use regex::Regex;
use std::collections::BTreeSet;
use std::sync::LazyLock;

const MAX_SCRIPTS: usize = 32;

/// `$a`, `${a}`, `environ["a"]`, `environ.get("a")` and `getenv("a")`.
static VARIABLE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?:\$\{?|(?:environ(?:\[|\.get\()|getenv\()\s*["'])(\w+)"#).expect("the pattern is constant")
});

fn variables_in(text: &str) -> impl Iterator<Item = String> {
    VARIABLE.captures_iter(text).map(|found| found[1].to_owned())
}

/// Adds to `per` the parameters that a server's scripts read, and a `ready` if they read its port.
pub(crate) fn fold_in(root: &mut YamlNode, params: &IndexSet<String>, submitter: &impl Submitter) {
    let commands = Vec::from_iter(servers_in(root).map(|server| Command::parse("", server.get("run")?).ok()));
    let read = |command: Option<Command>| command.map(|command| read_by(&command, root, submitter)).unwrap_or_default();
    let read = Vec::from_iter(commands.into_iter().map(read));
    for (server, read) in servers_in(root).zip(read) {
        add_to(server, &read, params);
    }
}

/// Gives the mapping of `server`, and that of each of `servers`.
pub(crate) fn servers_in(root: &mut YamlNode) -> impl Iterator<Item = &mut YamlNode> {
    let fields = if let Kind::Map(fields) = &mut root.kind { &mut fields[..] } else { &mut [] };
    fields.iter_mut().flat_map(|field| match (field.key.as_str(), &mut field.value) {
        ("server", server) => vec![server],
        ("servers", YamlNode { kind: Kind::Map(named), .. }) => named.iter_mut().map(|it| &mut it.value).collect(),
        _ => Vec::new(),
    })
}

fn read_by(command: &Command, root: &YamlNode, submitter: &impl Submitter) -> BTreeSet<String> {
    let mut read = BTreeSet::new();
    let mut paths: IndexSet<String> = command.script_paths().into_iter().collect();
    for position in 0..MAX_SCRIPTS {
        let Some(path) = paths.get_index(position) else { break };
        let text = read_script(root, path, submitter).unwrap_or_default();
        read.extend(variables_in(&text));
        // A shell script passes its variables on to what it starts or sources.
        if !path.ends_with(".py") {
            paths.extend(Command::Shell(text).script_paths());
        }
    }
    read
}

fn add_to(server: &mut YamlNode, read: &BTreeSet<String>, params: &IndexSet<String>) {
    if read.contains("BERTH_PORT") && server.get("ready").is_none() {
        server.set("ready", server.span, YamlNode::text_at(server.span, OWN_PORT));
    }
    let Some(per) = server.get_mut("per") else { return };
    let mut names = per.items().to_vec();
    for name in params.iter().filter(|name| read.contains(*name)) {
        if !names.iter().any(|listed| listed.text("").is_ok_and(|listed| listed == name)) {
            names.push(YamlNode::text_at(per.span, name));
        }
    }
    per.kind = Kind::List(names);
}
