#!/bin/sh
# Checks that the packaged crate and a git URL of the last commit each work from outside the
# checkout: as a dependency, in tests with no Redis, and with `cargo install --features cli`.
# Whatever else the package ships, its tests included, must build from it too.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$root/target/outside}"
work=$(mktemp -d)
"${REDIS_SERVER:-redis-server}" --port 0 --unixsocket "$work/redis.sock" --save "" >/dev/null &
trap 'kill $!; rm -rf "$work"' EXIT
export REDLOCK_NODES="unix://$work/redis.sock"

id=$(cd "$root" && cargo pkgid)
crate=redlock-quorum-${id##*[@#]}
(cd "$root" && cargo package --locked --color never 2>"$work/log") || { cat "$work/log"; exit 1; }
# The targets that need the harness are left out on purpose.
if grep '^warning' "$work/log" | grep -v 'is not included in the published package'; then exit 1; fi
cd "$work"
tar xzf "$CARGO_TARGET_DIR/package/$crate.crate"
(cd "$crate" && cargo check --quiet --all-features --all-targets && cargo test --quiet --all-features)

# Takes --path or --git, and its value.
check() {
    rm -rf user
    cargo new --quiet --vcs none user
    cat >user/src/main.rs <<'RUST'
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let redlock = redlock::blocking::Redlock::new([std::env::var("REDLOCK_NODES")?])?;
    Ok(redlock.lock("a", std::time::Duration::from_secs(10)).wait()?.release()?)
}

#[test]
fn with_no_redis() {
    let redlock = redlock::blocking::Redlock::in_memory();
    redlock.with_lock("a", std::time::Duration::from_secs(10), |_| ()).unwrap();
}
RUST
    (cd user && cargo add --quiet "$@" redlock-quorum && cargo run --quiet)
    (cd user && cargo add --quiet --dev --features testing "$@" redlock-quorum && cargo test --quiet)
    cargo install --quiet --debug --force --root installed --features cli "$@" redlock-quorum
    installed/bin/redlock run a -- echo "works from $2"
}
check --path "$work/$crate"
check --git "file://$root"
