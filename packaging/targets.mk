# Packages, and the tests that need a whole host. To try a binary that is already built:
#   make test-system BINARY=target/debug/fwagent
# `make packages ARCH=arm64` cross-builds into dist/arm64, and needs Rust's standard library for that target.

BINARY ?= $(TARGET)/release/fwagent
ARM64 := aarch64-unknown-linux-gnu
LINUX ?= 6.1
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
# For a tool whose Debian package has another name.
need_from = command -v $(1) >/dev/null || scripts/need $(2)

.PHONY: packages test-system test-old-kernel test-arm64 bench-fleet

packages bench-fleet: $(if $(filter file,$(origin BINARY)),build)

packages:
	@scripts/need lowdown
	@$(call need_from,rpmbuild,rpm)
ifeq ($(ARCH),arm64)
	@$(call need_from,aarch64-linux-gnu-gcc,gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc cargo build --locked --release --target $(ARM64)
	NATIVE=$(BINARY) packaging/build $(TARGET)/$(ARM64)/release/fwagent dist/arm64
else
	packaging/build $(BINARY) dist
endif

test-system: packages
	@scripts/need dnsmasq ip jq lintian mmdebstrap rpmlint ssh vagrant
	@$(call need_from,ansible-playbook,ansible-core)
	@$(call need_from,nc.openbsd,netcat-openbsd)
	@$(call need_from,pgrep,procps)
	@$(call need_from,systemd-nspawn,systemd-container)
	packaging/lint
	packaging/build $(BINARY) $(TARGET)/newer-packages 2
	$(AS_ROOT) tests/system/run dist $(TARGET)/newer-packages $(STORIES)

test-old-kernel:
	@scripts/need cc jq mmdebstrap promtool
	@scripts/unpack-firewalls
	cargo test --locked --release --test kernel --no-run --message-format=json >$(TARGET)/kernel-tests.json
	$(AS_ROOT) tests/system/old-kernel $(LINUX) $$(jq -rs 'map(select(.executable)) | sort_by(.profile.test)[].executable' \
		$(TARGET)/kernel-tests.json) $(TESTS)

test-arm64:
	@scripts/need debootstrap kmod mmdebstrap
	$(MAKE) packages ARCH=arm64
	$(AS_ROOT) tests/system/arm64 dist/arm64/fwagent_*.deb

bench-fleet:
	@scripts/need git ip jq nft
	benches/fleet $(BINARY) $(HOSTS)
