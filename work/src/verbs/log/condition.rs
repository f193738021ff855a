//! What `--where` asks of a commit's metadata and annotations.

use std::cmp::Ordering;
use std::str::FromStr;

use sbx_store::{Error, Result};

const FORMS: &str = "give K=V, K!=V, K~=TEXT, or K with <, <=, > or >= and a number";

/// A commit that lacks the key meets no condition.
#[derive(Clone, Debug)]
pub(super) struct Condition {
    pub key: String,
    test: Test,
}

#[derive(Clone, Debug)]
enum Test {
    Is(String),
    IsNot(String),
    Contains(String),
    Compares(fn(Ordering) -> bool, f64),
}

impl Condition {
    pub fn equal(key: &str, value: &str) -> Self {
        Self { key: key.into(), test: Test::Is(value.into()) }
    }

    /// The value, if only one meets it.
    pub fn only_value(&self) -> Option<&str> {
        if let Test::Is(value) = &self.test { Some(value) } else { None }
    }

    pub fn is_met_by(&self, value: &str) -> bool {
        match &self.test {
            Test::Is(wanted) => value == wanted,
            Test::IsNot(unwanted) => value != unwanted,
            Test::Contains(part) => value.contains(part),
            Test::Compares(fits, bound) => {
                value.trim().parse::<f64>().is_ok_and(|it| it.partial_cmp(bound).is_some_and(fits))
            }
        }
    }
}

impl FromStr for Condition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refusal = || Error::invalid("condition", text, FORMS);
        // No key holds a `=`, so the first one is the operator's.
        let at = text.find('=').or_else(|| text.find(['<', '>'])).ok_or_else(refusal)?;
        let key = text[..at].trim_end_matches(['!', '~', '<', '>', '^', '$', '*']);
        let end = at + if text[at..].starts_with("==") { 2 } else { 1 };
        let (operator, value) = (&text[key.len()..end], &text[end..]);
        let value = if key.ends_with(' ') { value.trim_start() } else { value };
        let compares = |fits| {
            let bound = value.trim().parse().ok().filter(|bound: &f64| bound.is_finite());
            bound.map(|bound| Test::Compares(fits, bound))
        };
        let test = match operator {
            _ if key.trim().is_empty() => None,
            "=" | "==" => Some(Test::Is(value.into())),
            "!=" => Some(Test::IsNot(value.into())),
            "~=" => Some(Test::Contains(value.into())),
            "<" => compares(Ordering::is_lt),
            "<=" => compares(Ordering::is_le),
            ">" => compares(Ordering::is_gt),
            ">=" => compares(Ordering::is_ge),
            _ => None,
        };
        Ok(Self { key: key.trim_end().into(), test: test.ok_or_else(refusal)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operator_selects_its_values() {
        let values = ["0", "1", "10", "a<b=c", ""];
        for (text, expected) in [
            ("k=0", &["0"][..]),
            ("k==0", &["0"]),
            ("k = 0", &["0"]),
            ("k=", &[""]),
            ("k=a<b=c", &["a<b=c"]),
            ("k!=0", &["1", "10", "a<b=c", ""]),
            ("k~=0", &["0", "10"]),
            ("k>1", &["10"]),
            ("k >= 1", &["1", "10"]),
            ("k<2", &["0", "1"]),
            ("k<=0.5", &["0"]),
        ] {
            let condition: Condition = text.parse().unwrap();
            assert_eq!(condition.key, "k");
            let met = values.into_iter().filter(|value| condition.is_met_by(value));
            assert_eq!(Vec::from_iter(met), expected, "{text}");
        }
        for text in ["k", "=1", "!=1", "k<>1", "k>x", "k>nan", "k^=a", "k!==0", "k!~=a", "k~a"] {
            assert!(text.parse::<Condition>().is_err(), "{text}");
        }
    }
}
