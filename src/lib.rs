//! A distributed lock over independent Redis masters.
