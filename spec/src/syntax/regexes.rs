//! Compiles a job's regexes, within one budget of time and memory for all of them.

use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use regex_automata::meta::Regex;
use regex_syntax::ast::{self, Ast, ClassSetBinaryOp, ClassSetItem, Flag};
use regex_syntax::hir::translate::TranslatorBuilder;
use regex_syntax::hir::{Class, Hir, HirKind};
use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

const MAX_PATTERN_BYTES: usize = 16 << 10;
const MAX_TOTAL_PATTERN_BYTES: usize = 128 << 10;
const MAX_COMPILED_BYTES: usize = 1 << 20;
const MAX_TOTAL_COMPILED_BYTES: usize = 64 << 20;
/// To ignore case, each character of a class is looked up.
const MAX_WIDE_CLASSES: u64 = 64;
const ALL_CHARACTERS: u64 = char::MAX as u64 + 1;
/// What searches may cache in each direction: for one regex, and for all together.
const CACHE_BYTES: usize = 1 << 20;
const TOTAL_CACHE_BYTES: usize = 32 << 20;

#[derive(Debug)]
pub(crate) struct Compiled {
    pub pattern: String,
    pub regex: Regex,
    /// The number and the text of the first group that can't hold a digit.
    pub group_of_text: Option<(u32, String)>,
}

/// Equal patterns are compiled, and counted, once.
pub(crate) struct Compiler<'a> {
    known: HashMap<&'a str, Arc<Compiled>>,
    cache_bytes: usize,
    pattern_bytes: usize,
    compiled_bytes: usize,
    folded_characters: u64,
}

impl<'a> Compiler<'a> {
    /// For about `count` patterns.
    pub fn new(count: usize) -> Self {
        let cache_bytes = CACHE_BYTES.min(TOTAL_CACHE_BYTES / count.max(1));
        Compiler { known: HashMap::new(), cache_bytes, pattern_bytes: 0, compiled_bytes: 0, folded_characters: 0 }
    }

    pub fn compile(&mut self, pattern: &'a str, span: Span) -> Result<Arc<Compiled>> {
        if let Some(known) = self.known.get(pattern) {
            return Ok(known.clone());
        }
        let hir = self.parse(pattern, span)?;
        let config = Regex::config()
            .utf8_empty(false)
            .nfa_size_limit(Some(MAX_COMPILED_BYTES))
            .hybrid_cache_capacity(self.cache_bytes)
            // Its table is large, and would only speed up the last match of each search.
            .onepass(false);
        let way_out = r"repeat less, and write `[0-9]` for `\d`, `\S` for `\w`, and `(?:…)` for a mere group";
        let regex =
            Regex::builder().configure(config).build_from_hir(&hir).map_err(|error| match error.size_limit() {
                Some(_) => Diagnostic::new(span, "this regex compiles to more than the limit of 1 MiB").hint(way_out),
                None => wrong(span, error),
            })?;
        // A search keeps each group's position for each state.
        self.compiled_bytes += regex.memory_usage() * (regex.captures_len() - 1).max(1);
        if self.compiled_bytes > MAX_TOTAL_COMPILED_BYTES {
            let message = "the regexes compile to more than the limit of 64 MiB, with each counted once for each group";
            return Err(Diagnostic::new(span, message).hint(way_out));
        }
        let compiled = Arc::new(Compiled { pattern: pattern.to_owned(), regex, group_of_text: group_of_text(&hir) });
        self.known.insert(pattern, compiled.clone());
        Ok(compiled)
    }

    /// Each limit is checked before the work that it bounds.
    fn parse(&mut self, pattern: &str, span: Span) -> Result<Hir> {
        self.pattern_bytes += pattern.len();
        let too_long = |message: &str| Diagnostic::new(span, message).hint("match only the words next to the number");
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(too_long("this regex is longer than the limit of 16 KiB"));
        } else if self.pattern_bytes > MAX_TOTAL_PATTERN_BYTES {
            return Err(too_long("together, the regexes are longer than the limit of 128 KiB"));
        }
        let ast = ast::parse::Parser::new().parse(pattern).map_err(|error| wrong(span, error.kind()))?;
        let Ok(folded) = ast::visit(&ast, Folding::default());
        self.folded_characters += folded;
        if self.folded_characters / ALL_CHARACTERS > MAX_WIDE_CLASSES {
            let message = format!(
                r"the regexes ignore case in more than the limit of {MAX_WIDE_CLASSES} wide classes, such as `\pL` or `[\s\S]`"
            );
            return Err(Diagnostic::new(span, message).hint(r"remove `(?i)`, or write `(?s:.)` for any character"));
        }
        let mut translator = TranslatorBuilder::new().utf8(false).multi_line(true).build();
        translator.translate(pattern, &ast).map_err(|error| wrong(span, error.kind()))
    }
}

fn wrong(span: Span, cause: impl std::fmt::Display) -> Diagnostic {
    Diagnostic::new(span, format!("this regex is wrong: {cause}"))
        .hint("put it in single quotes, and a `\\` before any bracket that is meant as text")
}

/// Counts the characters whose other cases may be looked up. It takes `(?i)` to hold for the rest of the pattern.
#[derive(Default)]
struct Folding {
    ignores_case: bool,
    /// Each bracket and each operator around a class folds it again.
    depth: u64,
    characters: u64,
}

impl Folding {
    fn add(&mut self, characters: u64) {
        if self.ignores_case {
            self.characters += characters * (self.depth + 1);
        }
    }
}

type Visited = std::result::Result<(), Infallible>;

impl ast::Visitor for Folding {
    type Output = u64;
    type Err = Infallible;

    fn finish(self) -> std::result::Result<u64, Infallible> {
        Ok(self.characters)
    }

    fn visit_pre(&mut self, ast: &Ast) -> Visited {
        let flags = match ast {
            Ast::Flags(set) => Some(&set.flags),
            Ast::Group(group) => group.flags(),
            _ => None,
        };
        self.ignores_case |= flags.and_then(|flags| flags.flag_state(Flag::CaseInsensitive)) == Some(true);
        if let Ast::ClassUnicode(_) = ast {
            self.add(ALL_CHARACTERS);
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Visited {
        /// About how many characters of `\w` lie in ranges that have a case.
        const IN_A_PERL_CLASS: u64 = 10_000;
        self.add(match item {
            ClassSetItem::Range(range) => u64::from(range.end.c) - u64::from(range.start.c),
            ClassSetItem::Unicode(_) => ALL_CHARACTERS,
            ClassSetItem::Perl(class) if class.negated => ALL_CHARACTERS,
            ClassSetItem::Ascii(class) if class.negated => ALL_CHARACTERS,
            ClassSetItem::Bracketed(class) if class.negated => ALL_CHARACTERS,
            ClassSetItem::Perl(_) => IN_A_PERL_CLASS,
            _ => 0,
        });
        self.depth += u64::from(matches!(item, ClassSetItem::Bracketed(_)));
        Ok(())
    }

    fn visit_class_set_item_post(&mut self, item: &ClassSetItem) -> Visited {
        self.depth -= u64::from(matches!(item, ClassSetItem::Bracketed(_)));
        Ok(())
    }

    fn visit_class_set_binary_op_pre(&mut self, _: &ClassSetBinaryOp) -> Visited {
        self.depth += 1;
        Ok(())
    }

    fn visit_class_set_binary_op_post(&mut self, _: &ClassSetBinaryOp) -> Visited {
        self.depth -= 1;
        Ok(())
    }
}

fn group_of_text(part: &Hir) -> Option<(u32, String)> {
    match part.kind() {
        HirKind::Capture(group) if !can_match_a_digit(&group.sub) => Some(match group.sub.kind() {
            HirKind::Literal(literal) => (group.index, String::from_utf8_lossy(&literal.0).into_owned()),
            _ => (group.index, "…".to_owned()),
        }),
        other => other.subs().iter().find_map(group_of_text),
    }
}

fn can_match_a_digit(part: &Hir) -> bool {
    match part.kind() {
        HirKind::Literal(literal) => literal.0.iter().any(u8::is_ascii_digit),
        HirKind::Class(Class::Unicode(class)) => class.iter().any(|range| range.start() <= '9' && range.end() >= '0'),
        HirKind::Class(Class::Bytes(class)) => class.iter().any(|range| range.start() <= b'9' && range.end() >= b'0'),
        other => other.subs().iter().any(can_match_a_digit),
    }
}
