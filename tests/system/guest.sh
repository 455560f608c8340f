#!/bin/bash
# Sourced by the tests that boot a kernel: a QEMU guest without a network.

# QEMU runs from a tree of its own, since installing it could remove a backported qemu-utils.
qemu=$(tests/system/debian-root qemu-system-x86,qemu-system-arm)
work=$(mktemp -d -p "$qemu/tmp")
trap 'rm -rf "$work"' EXIT

# Usage: boot ARCHITECTURE KERNEL OPTIONS. Boots $work/disk, and copies the console to $work/console.
# Without random addresses, QEMU need not translate a program again each time that it starts.
boot() {
    local machine=(qemu-system-x86_64 -cpu Westmere) console=ttyS0
    [ "$1" = amd64 ] || machine=(qemu-system-aarch64 -machine virt -cpu cortex-a72) console=ttyAMA0
    cp "$2" "$work/kernel"
    timeout --foreground 3h unshare --net chroot "$qemu" "${machine[@]}" -accel tcg -smp "${CORES:-2}" -m 2048 \
        -nic none -display none -serial stdio -no-reboot -kernel "${work#"$qemu"}/kernel" \
        -drive "file=${work#"$qemu"}/disk,format=raw,if=none,id=d,cache=unsafe" -device nvme,drive=d,serial=1 \
        -append "console=$console quiet panic=-1 mitigations=off norandmaps root=/dev/nvme0n1 rootwait rw $3" \
        </dev/null | tee "$work/console"
}
