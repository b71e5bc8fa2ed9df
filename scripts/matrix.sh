#!/bin/sh
# Runs a command once for each supported server, with REDIS_SERVER set to it.
# The servers come from conda-forge into target/servers, unless SERVERS lists programs to use.
set -eu

# Prints the path of the program $1 at version $2, installing it the first time.
fetch() {
    prefix=$PWD/target/servers/$1-$2
    if [ ! -x "$prefix/bin/$1" ]; then
        conda=$(command -v micromamba || command -v mamba || command -v conda) || {
            echo "Install micromamba, mamba or conda, or set SERVERS to a list of programs." >&2
            exit 1
        }
        echo "Installing $1 $2 from conda-forge." >&2
        "$conda" create -q -y -p "$prefix" --override-channels -c conda-forge "$1=$2" >&2
    fi
    echo "$prefix/bin/$1"
}

if [ -z "${SERVERS:-}" ]; then
    SERVERS=$(for version in 6.2 7 8; do fetch redis-server $version; done; fetch valkey-server 9)
fi

summary=
status=0
for server in $SERVERS; do
    name=$("$server" --version | cut -d' ' -f1,3)
    echo "== $name"
    result=passed
    REDIS_SERVER=$server "$@" || { result=FAILED; status=1; }
    summary="$summary$name: $result\n"
done
printf '\n%b' "$summary"
exit $status
