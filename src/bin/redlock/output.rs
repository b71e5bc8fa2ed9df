//! Writing to a terminal. Names, labels and nodes' replies are other people's text, so everything
//! is escaped on its way out.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::exit::Outcome;

/// Writes one line to standard error, which may well be closed.
pub fn say(message: impl Display) {
    let line = format!("redlock: {}\n", escape(&message.to_string()));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Writes to standard output as it is, and says whether anyone still reads. A reader that stops
/// early, as `head` does, is no error.
pub fn write(text: &str) -> io::Result<bool> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true),
    }
}

pub fn print(text: &str) -> Outcome {
    write(text)?;
    Ok(ExitCode::SUCCESS)
}

pub fn to_text(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().fold(String::new(), |text, line| text + &escape(&line) + "\n")
}

pub fn print_lines(lines: impl IntoIterator<Item = String>) -> Outcome {
    print(&to_text(lines))
}

pub fn print_json(value: &serde_json::Value) -> Outcome {
    print_lines([value.to_string()])
}

/// Replaces what a terminal would act on with an escape that means the same inside a JSON string.
fn escape(text: &str) -> Cow<'_, str> {
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe.into()
}

/// Lines with their columns aligned.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    /// One huge name must not push every other row off the screen.
    const WIDEST: usize = 60;
    let rows = [header.map(String::from)].into_iter().chain(rows);
    let rows: Vec<_> = rows.map(|row| row.map(|cell| escape(&cell).into_owned())).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count().min(WIDEST)).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// A duration, with no more digits than a person wants.
pub fn brief(duration: Duration) -> String {
    match duration.as_millis() {
        0..100 => format!("{:.1}ms", duration.as_secs_f64() * 1000.0),
        millis @ 100..1000 => format!("{millis}ms"),
        1000..60_000 => format!("{:.1}s", duration.as_secs_f64()),
        _ => humantime::format_duration(Duration::from_secs(duration.as_secs())).to_string(),
    }
}

pub fn join(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// It draws on standard error if that is a terminal, and is wiped when dropped.
pub fn progress_bar(template: &str) -> ProgressBar {
    let bar = ProgressBar::no_length().with_style(style(template));
    let bar = bar.with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}

pub fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are constants")
}
