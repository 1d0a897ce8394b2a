//! What a new job's servers may not be, and what they are warned about.

use super::check_spelling;
use crate::job::plan::Plan;
use crate::job::server::{Ready, Server};
use crate::job::spec::Spec;
use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::field::Field;
use berth_model::text::joined;
use regex::Regex;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

const MAX_NAME_BYTES: usize = 64;
const OF_THE_NODES: &str = "BERTH_NODE_ADDRS";

static ADDRESSES: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{?(BERTH_\w+_ADDRS)\b").expect("the pattern is constant"));

impl Server {
    fn check(&self) -> Result<()> {
        let error = |message: &str| Diagnostic::new(self.span, message);
        match &self.ready {
            Some(Ready::Url(url)) if url.to_string().starts_with("https:") => {
                Err(error("`ready` can't probe an https URL")
                    .focus("https:")
                    .hint("use `http://`, or a regex on the server's log"))
            }
            Some(Ready::Regex(pattern)) if pattern.contains("$BERTH_") || pattern.contains("${BERTH_") => {
                Err(error("`ready` is taken as a regex here, in which variables aren't expanded")
                    .hint("a path on the job's port starts with `/`, and a URL starts with `http://`"))
            }
            _ if self.run.ends_in_the_background() => {
                Err(error(&format!("{} is put in the background, so it would end at once", self.in_words()))
                    .focus("&")
                    .hint("remove the `&`: Berth keeps the server running beside `run`"))
            }
            _ => Ok(()),
        }
    }
}

impl Spec {
    pub(super) fn check_servers(&self) -> Result<()> {
        self.servers.iter().try_for_each(Server::check)?;
        if !self.has_named_servers() {
            return Ok(());
        }
        for (field, way_out) in [
            ("gpus", "give each server its own; the job takes their sum"),
            ("gpu_share", "give each server whole `gpus`"),
            ("nodes", "`spread: true` lets the servers lie on several nodes"),
        ] {
            if self.field(field).is_some() {
                let message = format!("a job with `servers` has no `{field}` of its own");
                return Err(Diagnostic::new(self.span_of(field), message).hint(format!("remove it: {way_out}")));
            }
        }
        self.check_server_names()?;
        self.check_after()
    }

    fn check_server_names(&self) -> Result<()> {
        let mut variables = BTreeSet::from([OF_THE_NODES.to_owned()]);
        for server in &self.servers {
            let name = server.name.as_deref().unwrap_or_default();
            check_spelling("a server", name, server.span)?;
            let variable = server.addresses_variable().unwrap_or_default();
            if name.len() > MAX_NAME_BYTES {
                let message = format!("a server's name is longer than the limit of {MAX_NAME_BYTES} bytes");
                return Err(Diagnostic::new(server.span, message).hint("shorten it"));
            } else if !variables.insert(variable.clone()) {
                let message = format!("the server `{name}` would have the variable `{variable}`, which is taken");
                return Err(Diagnostic::new(server.span, message).hint("rename it"));
            }
        }
        let in_run = self.run.iter().flat_map(|run| run.words()).map(|text| (self.span_of("run"), text.clone()));
        let commands = self.servers.iter().flat_map(|it| it.run.words().iter().map(|text| (it.span, text.clone())));
        let env = self.env.iter().chain(self.servers.iter().flat_map(|server| &server.env));
        let in_env = env.map(|(span, field)| (*span, field.template.to_string()));
        for (span, text) in in_run.chain(commands).chain(in_env) {
            if let Some(found) = ADDRESSES.captures_iter(&text).find(|found| !variables.contains(&found[1])) {
                return Err(Diagnostic::new(span, format!("`${}` is the variable of no server", &found[1]))
                    .hint(format!("there are {}", joined(&variables, ", "))));
            }
        }
        Ok(())
    }

    fn check_after(&self) -> Result<()> {
        let by_name = BTreeMap::from_iter(self.servers.iter().filter_map(|it| Some((it.name.as_deref()?, it))));
        for server in &self.servers {
            if let Some(unknown) = server.after.iter().find(|name| !by_name.contains_key(name.as_str())) {
                return Err(Diagnostic::new(
                    server.after_span,
                    format!("`after` names `{unknown}`, which is no server"),
                )
                .focus(unknown)
                .hint(format!("the servers are {}", joined(by_name.keys(), ", ")))
                .suggesting(unknown, by_name.keys().copied()));
            }
        }
        let mut stuck = by_name;
        let next_of = |stuck: &BTreeMap<&str, &Server>, server: &Server| {
            server.after.iter().find(|name| stuck.contains_key(name.as_str())).cloned()
        };
        while let Some(free) = stuck.iter().find(|(_, it)| next_of(&stuck, it).is_none()).map(|(name, _)| *name) {
            stuck.remove(free);
        }
        let mut path = Vec::new();
        let mut next = stuck.keys().next().map(|name| (*name).to_owned());
        while let Some(name) = next {
            let server = stuck[name.as_str()];
            if let Some(start) = path.iter().position(|earlier| *earlier == name) {
                let cycle = joined(path[start..].iter().chain([&name]), " after ");
                return Err(Diagnostic::new(server.after_span, format!("`after` goes round in a cycle: {cycle}"))
                    .hint("take one of them out; every server gets all addresses, whenever it starts"));
            }
            path.push(name);
            next = next_of(&stuck, server);
        }
        Ok(())
    }
}

impl Plan {
    pub(super) fn check_each_server(&self) -> Result<Vec<Diagnostic>> {
        let spec = &self.spec;
        let lacks_a_port = !spec.has_named_servers() && self.lanes().iter().any(|lane| lane.request.ports == 0);
        let mut fixed_ports = BTreeSet::new();
        let is_any_shared = spec.servers.iter().any(|server| server.per.is_some());
        let mut warnings = Vec::new();
        for (position, server) in spec.servers.iter().enumerate() {
            let at = |message: String| Diagnostic::new(server.span, message);
            let subject = server.in_words();
            match spec.readiness(server) {
                Some(Ready::Url(url)) if url.names().contains(&"BERTH_PORT") && lacks_a_port => {
                    return Err(at("`ready` asks the job's port, but `ports` is 0".to_owned()).hint("remove `ports`"));
                }
                None if !spec.is_service() => warnings.push(
                    at(format!("nothing shows when {subject} is ready, so `run` starts at once"))
                        .hint("start it on `$BERTH_PORT`, or give it a `ready`"),
                ),
                _ => {}
            }
            let copies = self.lanes().iter().flat_map(|lane| &lane.request.copies);
            let has_several = copies.into_iter().any(|copy| copy.server == position && copy.number > 0);
            if let Some(port) = spec.shown_port(server).filter(|port| !port.contains('$'))
                && (has_several || !fixed_ports.insert(port.clone()))
            {
                return Err(at(format!("{subject} has port {port}, which another server or copy would have too"))
                    .hint("start it on `$BERTH_PORT`"));
            } else if is_any_shared && server.per.is_none() {
                let message = format!("{subject} has no `per`, so each point starts all the servers anew");
                warnings.push(at(message).hint("give it `per: []`, to share them as the others say"));
            }
        }
        Ok(warnings)
    }

    /// `per` must say all that the server names. What may reach it in other ways gets a server for each value.
    pub(super) fn check_per(&self) -> Result<Option<Diagnostic>> {
        let spec = &self.spec;
        let Some((_, span)) = spec.last_server().and_then(|last| last.per.as_ref()).filter(|_| spec.shares_servers())
        else {
            return Ok(None);
        };
        let mut stated = BTreeSet::from_iter(spec.listed_in_per());
        let named = spec.named_by_server();
        if spec.repeat > 1 && named.contains("BERTH_REPEAT") {
            return Err(Diagnostic::new(*span, "the server names `BERTH_REPEAT`, but may be shared between rounds")
                .hint("in place of `repeat`, sweep a parameter such as `seed`, and add it to `per`"));
        }
        let passes_the_round_on = |(_, entry): &&(Span, Field)| entry.template.names().contains(&"BERTH_REPEAT");
        if let Some((span, entry)) = spec.env.iter().find(passes_the_round_on).filter(|_| spec.repeat > 1) {
            let message = format!("`{}` reaches the server too, which may be shared between rounds", entry.name);
            return Err(Diagnostic::new(*span, message)
                .hint(format!("set it in `run`: `{}=$BERTH_REPEAT …`. For the server, sweep a seed", entry.name)));
        }
        let mut implied = spec.server_params().unwrap_or_default();
        implied.retain(|name| !stated.contains(name));
        if implied.is_empty() {
            return Ok(None);
        }

        stated.extend(spec.field("workdir").iter().flat_map(|field| field.template.names()));
        let requests: Vec<_> = self.lanes().iter().map(|lane| lane.request.without_settings()).collect();
        let mut first_of_group = BTreeMap::new();
        let mut warning = None;
        for (params, point) in self.first_round().zip(1..) {
            let group = (params.key(stated.iter().copied()), &requests[self.lane_of(point)]);
            let first = first_of_group.entry(group).or_insert_with(|| params.clone());
            for name in implied.iter().filter(|name| first.get(name) != params.get(name)) {
                if named.contains(name) {
                    return Err(Diagnostic::new(*span, format!("`per` leaves out `{name}`, which the server names"))
                        .hint(format!(
                            "add `{name}` to `per`, or points would share a server started with another value"
                        )));
                }
                warning.get_or_insert_with(|| {
                    let message =
                        format!("`{name}` reaches the server as a variable, so each value gets its own server");
                    Diagnostic::new(*span, message).hint(format!(
                        "add it to `per`; or if only `run` reads it, name `${name}` there and not in `env`"
                    ))
                });
            }
        }
        Ok(warning)
    }
}
