# Each target installs the tools it lacks. With them present, none needs root, and none touches
# this machine's firewall: everything runs in namespaces of its own.

export PATH := $(PATH):/usr/sbin:/sbin:$(CURDIR)/target/tools
# The kernel tests spend much of their time waiting for packets that must not arrive.
export RUST_TEST_THREADS ?= $(shell echo $$(($$(nproc) * 2)))
TARGET := $(or $(CARGO_TARGET_DIR),target)
NETWORK_TOOLS := cc curl git ip mount nft ssh sshd unshare
FAULT_TOOLS := faketime strace
SOAK ?= 1000
OPTIMISED := $(foreach setting,opt-level=2 debug-assertions=false,--config profile.dev.package.fwagent.$(setting))
SHELL_SCRIPTS = $(shell git grep --untracked -lIE '^.!/(usr/)?bin/(env )?(ba)?sh' -- ':!*.md' ':!*.rs')

.PHONY: build demo test test-upgrade soak lint bench fuzz

build:
	@scripts/need cc
	cargo build --locked --release

demo:
	@scripts/need $(NETWORK_TOOLS) socat
	cargo build --locked
	scripts/demo $(TARGET)/debug/fwagent

test:
	@scripts/need $(NETWORK_TOOLS) $(FAULT_TOOLS) dnsmasq iptables-legacy promtool
	@/usr/bin/python3 -c 'import pyftpdlib' 2>/dev/null || scripts/need python3-pyftpdlib
	@scripts/unpack-firewalls
	cargo test --locked
	@scripts/test-scale

# The last release, built from history, sets hosts up, and this one takes them over.
test-upgrade:
	@scripts/need $(NETWORK_TOOLS)
	scripts/test-upgrade $(TESTS)

# The fault tests at full length: SOAK random kills, as many applies and rollbacks, and a thousand
# times as many steps of the model.
soak:
	@scripts/need $(NETWORK_TOOLS) $(FAULT_TOOLS)
	FWAGENT_TEST_SOAK=$(SOAK) cargo test --locked --test kernel faults::
	FWAGENT_TEST_STEPS=$(SOAK)000 cargo test --locked --lib $(OPTIMISED) decide::tests::histories

# Needs root, for the kernel's larger netlink buffers.
bench: build
	@scripts/need dnsmasq git ip ipset iptables-legacy nft time
	@scripts/unpack-firewalls
	benches/compare $(TARGET)/release/fwagent
	benches/daemon $(TARGET)/release/fwagent
	benches/growth $(TARGET)/release/fwagent
	benches/review $(TARGET)/release/fwagent
	benches/names $(TARGET)/release/fwagent
	benches/import $(TARGET)/release/fwagent
	cargo build --locked --release --example traffic
	benches/flows $(TARGET)/release/fwagent $(TARGET)/release/examples/traffic
	benches/packets $(TARGET)/release/fwagent $(TARGET)/release/examples/traffic

FUZZ_SECONDS ?= 600

fuzz:
	@scripts/need cc g++
	fuzz/run $(FUZZ_SECONDS) $(FUZZ_TARGETS)

lint:
	@scripts/need cc git shellcheck
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	shellcheck $(SHELL_SCRIPTS)

include packaging/targets.mk
