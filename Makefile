# The features that users can turn on, each of which must build alone.
FEATURES := $(shell sed -n '/^\[features\]/,/^\[/s/^\([a-z_-]*\) *=.*/\1/p' Cargo.toml)

# All but one of the things that `make test` runs are built with these flags, so they are built once.
ALL := --workspace --all-features
BUILT := $(or $(CARGO_TARGET_DIR),target)/debug

.PHONY: test lint lean plain demo chaos chaos-docker soak upgrade matrix package sim canaries bench redis

# Most tests wait for servers and timers, so two cores can run more than two.
export RUST_TEST_THREADS ?= 5

# Everything that CI checks.
test: redis lint lean plain
	cargo test $(ALL)
	$(BUILT)/examples/demo
	$(BUILT)/chaos --duration 18s --load 7s --failover 0s --seed 1

lint:
	cargo fmt --all --check
	cargo clippy $(ALL) --all-targets -- -D warnings
	for feature in "" $(FEATURES); do cargo check --features "$$feature" || exit; done
	RUSTDOCFLAGS="-D warnings" cargo doc $(ALL) --no-deps

# Default features must not pull in the command's, TLS's or metrics' dependencies, or Lua.
lean:
	tree=$$(cargo tree -p redlock-quorum --edges normal,build --prefix none) && \
	! echo "$$tree" | grep -E '^(clap|indicatif|nix|metrics|mlua|ring|aws-lc|openssl|native-tls|rustls|tokio-rustls)'

# The library as most users build it. Features change only how it connects, what it reports and where
# its clock comes from, so these topics are enough.
plain: redis
	cargo test --test integration -- access:: blocking:: leases:: limits:: locking:: telemetry::

demo: redis
	cargo run --example demo

# make chaos DURATION=10m SEED=7 NODES=5 LOAD=2m FAILOVER=1m
CHAOS = cargo run --release -p redlock-chaos --bin chaos -- \
	$(if $(DURATION),--duration "$(DURATION)") $(if $(SEED),--seed $(SEED)) $(if $(NODES),--nodes $(NODES))

chaos: redis
	$(CHAOS) $(if $(LOAD),--load "$(LOAD)") $(if $(FAILOVER),--failover "$(FAILOVER)")

# REDIS_IMAGE picks the image; docker/local-image.sh builds one without a registry.
chaos-docker: redis
	$(CHAOS) --docker

soak: DURATION = 30m
soak: NODES = 5
soak: redis
	$(CHAOS) --soak

# Builds the last release into target/released the first time, which is why `make test` leaves it out.
upgrade: redis
	cargo test $(ALL) --test integration -- --ignored upgrade::

# SERVERS="/path/to/redis-server ..." takes the place of the servers from conda-forge.
matrix:
	scripts/matrix.sh cargo test $(ALL) --test '*' --no-fail-fast

# Packages the last commit, and uses it from outside the checkout in every way that a user can.
package: redis
	scripts/check-package.sh

# make sim ARGS='--seeds 100000'; ARGS=--help lists the options of either.
sim canaries:
	cargo run --profile sim -p redlock-chaos --bin $@ -- $(ARGS)

# make bench ONLY="cycles contended"
bench: redis
	cargo bench --features cli --bench speed -- $(ONLY)

redis:
	@scripts/install-redis.sh
