# The features that users can turn on, each of which must build alone.
FEATURES := $(shell sed -n '/^\[features\]/,/^\[/s/^\([a-z_-]*\) *=.*/\1/p' Cargo.toml)

# Everything that `make test` runs is built with these flags, so it is built once.
ALL := --workspace --all-features

.PHONY: test lint redis

# Everything that CI checks.
test: redis lint
	cargo test $(ALL)

lint:
	cargo fmt --all --check
	cargo clippy $(ALL) --all-targets -- -D warnings
	for feature in "" $(FEATURES); do cargo check --features "$$feature" || exit; done
	RUSTDOCFLAGS="-D warnings" cargo doc $(ALL) --no-deps

redis:
	@scripts/install-redis.sh
