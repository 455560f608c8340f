# Packages, and the tests that need a whole host. To try a binary that is already built:
#   make test-system BINARY=target/debug/fwagent

BINARY ?= $(TARGET)/release/fwagent
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
# For a tool whose Debian package has another name.
need_from = command -v $(1) >/dev/null || scripts/need $(2)

.PHONY: packages test-system test-old-kernel bench-fleet

packages bench-fleet: $(if $(filter file,$(origin BINARY)),build)

packages:
	@scripts/need lowdown
	@$(call need_from,rpmbuild,rpm)
	packaging/build $(BINARY) dist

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
	$(AS_ROOT) tests/system/old-kernel $$(jq -rs 'map(select(.executable)) | sort_by(.profile.test)[].executable' \
		$(TARGET)/kernel-tests.json) $(TESTS)

bench-fleet:
	@scripts/need git ip jq nft
	benches/fleet $(BINARY) $(HOSTS)
