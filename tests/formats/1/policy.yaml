sets:
  office: [198.51.100.0/24, "2001:db8:1::/48"]
rules:
  - { name: web, match: { port: [80, 443] }, limit: { rate: 100/second, per: source } }
  - { name: db, match: { port: 5432, from: office }, log: true }
