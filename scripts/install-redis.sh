#!/bin/sh
# Makes sure that there is a redis-server to start, installing one if need be.
set -eu

command -v "${REDIS_SERVER:-redis-server}" >/dev/null && exit 0

if [ -n "${REDIS_SERVER:-}" ]; then
    echo "REDIS_SERVER is $REDIS_SERVER, which is not a program." >&2
    exit 1
elif command -v apt-get >/dev/null; then
    echo "redis-server is missing: installing it with apt."
    sudo=
    [ "$(id -u)" -eq 0 ] || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server
elif command -v brew >/dev/null; then
    echo "redis-server is missing: installing it with Homebrew."
    brew install redis
else
    echo "redis-server is missing. Install it, or set REDIS_SERVER to its path." >&2
    exit 1
fi
