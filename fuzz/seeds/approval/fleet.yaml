items: ["3fa9c1d2e4b5a6c7"]
hosts: [{ name: [web-*, { not: web-01 }] }, { env: prod }]
commits: { from: "4be1f09", to: "9c07d2a" }
not_before: 2027-01-30T22:00:00Z
expires: 2027-01-31T00:00:00Z
