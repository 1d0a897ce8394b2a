//! The expression grammar, by precedence climbing.

use super::value::{Arithmetic, Number, Value};
use super::{Function, Operator, Term};
use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::template::name_length;
use std::cmp::Ordering;

/// Bounds the depth of the tree, and so of every recursion over it.
const MAX_TERMS: usize = 256;
const COMPARISON: u8 = 3;

/// Longer spellings come before their prefixes.
const OPERATORS: [(&str, u8, Operator); 14] = [
    ("||", 1, Operator::Or),
    ("&&", 2, Operator::And),
    ("==", COMPARISON, Operator::Equal(true)),
    ("!=", COMPARISON, Operator::Equal(false)),
    ("<=", COMPARISON, Operator::Order(Ordering::is_le)),
    (">=", COMPARISON, Operator::Order(Ordering::is_ge)),
    ("<", COMPARISON, Operator::Order(Ordering::is_lt)),
    (">", COMPARISON, Operator::Order(Ordering::is_gt)),
    ("+", 4, Operator::Arithmetic(Arithmetic::Add)),
    ("-", 4, Operator::Arithmetic(Arithmetic::Subtract)),
    ("*", 5, Operator::Arithmetic(Arithmetic::Multiply)),
    ("//", 5, Operator::Arithmetic(Arithmetic::FloorDivide)),
    ("/", 5, Operator::Arithmetic(Arithmetic::Divide)),
    ("%", 5, Operator::Arithmetic(Arithmetic::Remainder)),
];

/// Each with its least and greatest number of arguments.
const FUNCTIONS: [(&str, Function, usize, usize); 6] = [
    ("min", Function::Min, 1, MAX_TERMS),
    ("max", Function::Max, 1, MAX_TERMS),
    ("abs", Function::Abs, 1, 1),
    ("round", Function::Round, 1, 2),
    ("floor", Function::Floor, 1, 1),
    ("ceil", Function::Ceil, 1, 1),
];

/// The `known` names are recognised whatever characters they have.
pub(super) fn parse(text: &str, span: Span, known: &[&str]) -> Result<Term> {
    let mut parser = Parser { rest: text, span, terms: 0, known };
    let term = parser.binary(0)?;
    if parser.rest.trim().is_empty() { Ok(term) } else { Err(parser.expected("an operator")) }
}

struct Parser<'a> {
    rest: &'a str,
    span: Span,
    terms: usize,
    known: &'a [&'a str],
}

impl Parser<'_> {
    fn eat(&mut self, symbol: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(symbol).map(|rest| self.rest = rest).is_some()
    }

    fn expected(&self, wanted: &str) -> Diagnostic {
        let rest = self.rest.trim();
        let Some(found) = rest.split_whitespace().next() else {
            return Diagnostic::new(self.span, format!("the expression ends where {wanted} should be"))
                .hint("complete it");
        };
        let hint = match found {
            "and" => "write `&&`",
            "or" => "write `||`",
            _ if found.starts_with('=') => "to compare, write `==`",
            _ if found.starts_with([',', '@', ':', '[']) => "put a name with such characters between backticks",
            _ if found.starts_with('$') => "in an expression, a name has no `$`",
            _ => "the operators are `+ - * / // %`, `== != < <= > >=` and `&& || !`",
        };
        Diagnostic::new(self.span, format!("expected {wanted} in the expression, but found `{found}`"))
            .focus(rest)
            .hint(hint)
    }

    fn binary(&mut self, above: u8) -> Result<Term> {
        let mut left = self.operand()?;
        let mut previous = 0;
        loop {
            self.rest = self.rest.trim_start();
            let next = OPERATORS.iter().find(|(symbol, ..)| self.rest.starts_with(symbol));
            let Some(&(symbol, level, operator)) = next.filter(|(_, level, _)| *level > above) else { return Ok(left) };
            if level == COMPARISON && previous == COMPARISON {
                return Err(Diagnostic::new(self.span, "comparisons can't be chained").hint("write `a < b && b < c`"));
            }
            self.eat(symbol);
            left = Term::Binary(operator, Box::new(left), Box::new(self.binary(level)?));
            previous = level;
        }
    }

    fn operand(&mut self) -> Result<Term> {
        self.terms += 1;
        if self.terms > MAX_TERMS {
            return Err(Diagnostic::new(self.span, format!("the expression has more than {MAX_TERMS} terms"))
                .hint("name parts of it with `derive`"));
        }
        if self.eat("(") {
            let inner = self.binary(0)?;
            return if self.eat(")") { Ok(inner) } else { Err(self.expected("`)`")) };
        }
        if self.eat("!") {
            return Ok(Term::Not(Box::new(self.operand()?)));
        }
        if self.eat("-") {
            let zero = Box::new(Term::Constant(Value::computed(Number::parse("0"))));
            return Ok(Term::Binary(Operator::Arithmetic(Arithmetic::Subtract), zero, Box::new(self.operand()?)));
        }
        if let Some(name) = self.unusual_name() {
            return Ok(Term::Name(name));
        }
        match self.rest.chars().next() {
            Some('`') => {
                let unclosed = || Diagnostic::new(self.span, "a name isn't closed").hint("add a backtick");
                let (name, rest) = self.rest[1..].split_once('`').ok_or_else(unclosed)?;
                self.rest = rest;
                Ok(Term::Name(name.to_owned()))
            }
            Some(quote @ ('"' | '\'')) => {
                let unclosed = || Diagnostic::new(self.span, "a string isn't closed").hint(format!("add a {quote}"));
                let (text, rest) = self.rest[1..].split_once(quote).ok_or_else(unclosed)?;
                self.rest = rest;
                Ok(Term::Constant(Value::text(text)))
            }
            Some('0'..='9' | '.') => self.number(),
            _ => self.name_or_call(),
        }
    }

    /// The longest known name that stands here, and that isn't a plain one or a number.
    fn unusual_name(&mut self) -> Option<String> {
        let stands_here = |name: &&&str| {
            let rest = self.rest.strip_prefix(**name);
            let ends = rest.is_some_and(|rest| !rest.starts_with(|c: char| c.is_alphanumeric() || c == '_'));
            ends && name_length(name) < name.len() && Number::parse(name).is_none()
        };
        let name = self.known.iter().filter(stands_here).max_by_key(|name| name.len())?;
        self.rest = &self.rest[name.len()..];
        Some((*name).to_owned())
    }

    fn number(&mut self) -> Result<Term> {
        let mut previous = ' ';
        let ends = |c: char| {
            let after_exponent = matches!(std::mem::replace(&mut previous, c), 'e' | 'E');
            !(c.is_ascii_alphanumeric() || c == '.' || (after_exponent && matches!(c, '+' | '-')))
        };
        let (text, rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        let number = Number::parse(text).ok_or_else(|| self.expected("a number").hint("put text in quotes"))?;
        self.rest = rest;
        Ok(Term::Constant(Value::computed(Some(number))))
    }

    fn name_or_call(&mut self) -> Result<Term> {
        if name_length(self.rest) == 0 {
            return Err(self.expected("a value"));
        }
        // The numbers in `metrics.json` have dotted paths as their names.
        let end = self.rest.find(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '_' | '.'));
        let (name, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        self.rest = rest;
        if matches!(name, "true" | "false") || (name == "inf" && !self.known.contains(&name)) {
            return Ok(Term::Constant(Value::param(name)));
        }
        if !self.eat("(") {
            return Ok(Term::Name(name.to_owned()));
        }
        let span = self.span;
        let error = |message: String| Diagnostic::new(span, message).focus(name);
        let &(_, function, least, most) = FUNCTIONS.iter().find(|(known, ..)| *known == name).ok_or_else(|| {
            error(format!("there is no function `{name}`")).suggesting(name, FUNCTIONS.map(|(known, ..)| known))
        })?;
        let mut arguments = vec![self.binary(0)?];
        while self.eat(",") {
            arguments.push(self.binary(0)?);
        }
        if !self.eat(")") {
            return Err(self.expected("`)`"));
        }
        if !(least..=most).contains(&arguments.len()) {
            return Err(error(format!("`{name}` has too many arguments")).hint(format!("give it at most {most}")));
        }
        Ok(Term::Call(function, arguments))
    }
}
