#cloud-config
# A new host that closes its default at first boot, with nobody there to approve that.
# The package comes from your own repository, or is already in the image.
packages: [fwagent]

runcmd:
  - [fwagent, init, --source, "https://git.example.org/ops/firewall.git", --label, role=web]
  # Applies denies and closed defaults too. It removes nothing.
  - [fwagent, sync, --provision]
  - [systemctl, enable, --now, --no-block, fwagent]
