//! The patterns of `SCAN`.

/// Whether `text` matches a Redis glob: `*`, `?`, classes such as `[^a-z]`, and `\` escapes.
pub(super) fn matches(mut pattern: &[u8], mut text: &[u8]) -> bool {
    // What follows the last `*`, and the text from which that is being tried.
    let mut retry: Option<(&[u8], &[u8])> = None;
    while let [byte, rest @ ..] = text {
        if let [b'*', after @ ..] = pattern {
            (pattern, retry) = (after, Some((after, text)));
        } else if let Some(after) = take(pattern, *byte) {
            (pattern, text) = (after, rest);
        } else if let Some((after, [_, later @ ..])) = retry {
            (pattern, text, retry) = (after, later, Some((after, later)));
        } else {
            return false;
        }
    }
    pattern.iter().all(|&byte| byte == b'*')
}

/// The rest of `pattern`, if its first item takes `byte`.
fn take(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (takes, rest) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (has, rest) = class_has(class, byte);
            (!has, rest)
        }
        [b'[', class @ ..] => class_has(class, byte),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    };
    takes.then_some(rest)
}

/// Whether a class has `byte`, and what follows its `]`. One with no `]` ends with the pattern.
fn class_has(mut class: &[u8], byte: u8) -> (bool, &[u8]) {
    let mut has = false;
    loop {
        let (from, to, rest) = match class {
            [] => return (has, class),
            [b']', rest @ ..] => return (has, rest),
            [b'\\', only, rest @ ..] => (only, only, rest),
            [from, b'-', to, rest @ ..] => (from.min(to), from.max(to), rest),
            [only, rest @ ..] => (only, only, rest),
        };
        has |= (*from..=*to).contains(&byte);
        class = rest;
    }
}
