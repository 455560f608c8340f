items: ["9b1e44d07c2af310", 3fa9c1d2e4b5a6c7]
max_removals: 12
approver: &a netops
reason: "CHG\u00e9 \"1042\"\n"
nonce: *a
expires: 2027-01-31T00:00:00.5+01:00
confirm_within: 1m 30s
cut_connections: yes
