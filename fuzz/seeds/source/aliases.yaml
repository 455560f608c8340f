---
hosts: { role: [web, "a?i"], name: "*-eu" }
rules:
  - &base
    name: 'a'
    description: |
      text
    match: &m { port: !!str 80 }
  - <<: *base
    name: "b\x41"
    hosts: { site: ams }
    except: *m
---
rules: []
