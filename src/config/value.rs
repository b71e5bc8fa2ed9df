//! Reads one setting's value. No error repeats the value, which may be a password in the wrong place.

use std::ffi::OsStr;
use std::fmt;
use std::time::Duration;

use super::files::File;
use crate::error::{Error, Result};
use crate::limits::check_duration;

const DURATION: &str = "a duration such as 30s, 500ms, '1m 30s' or a number of seconds";

/// Reads a duration such as `30s`, `500ms` or `1m 30s`. A bare number is seconds.
///
/// # Errors
/// [`Invalid`](Error::Invalid) for anything else.
pub fn parse_duration(text: &str) -> Result<Duration> {
    // To `humantime` a capital M is months, and it can panic on a sum that has this many digits.
    let (text, digits) = (text.to_ascii_lowercase(), text.matches(char::is_numeric).count());
    let duration = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) if digits > 18 => None,
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    duration.ok_or_else(|| Error::Invalid(format!("expected {DURATION}")))
}

fn parse_switch(text: &str) -> Option<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "1" | "true" | "t" | "yes" | "y" | "on" => Some(true),
        "0" | "false" | "f" | "no" | "n" | "off" => Some(false),
        _ => None,
    }
}

/// The place of one setting in a [`Config`](super::Config).
pub(super) enum Slot<'a> {
    Nodes(&'a mut Option<Vec<String>>),
    /// It is taken as it is: a prefix that was tidied up would name other locks.
    Text(&'a mut Option<String>),
    File(&'a mut Option<File>),
    /// With the least that it may be.
    Span(&'a mut Option<Duration>, Duration),
    Number(&'a mut Option<f64>),
    Switch(&'a mut Option<bool>),
}

impl Slot<'_> {
    pub fn is_set(&self) -> bool {
        match self {
            Self::Nodes(value) => value.is_some(),
            Self::Text(value) => value.is_some(),
            Self::File(value) => value.is_some(),
            Self::Span(value, _) => value.is_some(),
            Self::Number(value) => value.is_some(),
            Self::Switch(value) => value.is_some(),
        }
    }

    /// Whether `value` is what a template leaves of a setting that has none.
    pub fn is_blank(&self, value: &OsStr) -> bool {
        match self {
            Self::Text(_) => value.is_empty(),
            _ => value.as_encoded_bytes().trim_ascii().is_empty(),
        }
    }

    /// Reads `value`. Errors call the setting `name`.
    pub fn set(self, name: &str, value: &OsStr) -> Result<()> {
        let must_be = |what: &str| Error::Invalid(format!("{name} must be {what}"));
        let text = || value.to_str().ok_or_else(|| must_be("UTF-8"));
        match self {
            Self::Nodes(nodes) => *nodes = Some(vec![text()?.into()]),
            Self::Text(own) => *own = Some(text()?.into()),
            Self::File(file) => *file = Some(File::new(name, value)),
            Self::Span(span, least) => {
                let given = parse_duration(text()?).map_err(|_| must_be(DURATION))?;
                check_duration(name, given, least)?;
                *span = Some(given);
            }
            Self::Number(number) => {
                *number = Some(text()?.trim().parse().map_err(|_| must_be("a number"))?);
            }
            Self::Switch(switch) => {
                *switch = Some(parse_switch(text()?).ok_or_else(|| must_be("true or false"))?);
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Slot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(Some(value)) => value.fmt(f),
            Self::Span(Some(value), _) => value.fmt(f),
            Self::Number(Some(value)) => value.fmt(f),
            Self::Switch(Some(value)) => value.fmt(f),
            _ => f.write_str(".."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_units_and_a_bare_number_is_seconds() {
        let good = [("30s", 30_000), ("1m 30s", 90_000), ("2", 2000), ("0.25", 250), ("5ms", 5)];
        for (text, millis) in
            good.into_iter().chain([(" 250 MS\r\n", 250), ("1.5s", 1500), ("5M", 300_000)])
        {
            assert_eq!(parse_duration(text).ok(), Some(Duration::from_millis(millis)), "{text}");
        }
        for text in
            ["", "-1", "nan", "inf", "1e99", "soon", "5 parsecs", "18446744073709551615s 1000ms"]
        {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
