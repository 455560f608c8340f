# yaml-language-server: $schema=/usr/share/fwagent/schemas/source.json
# A commit that breaks one of these fails `check`, and no host follows it.
guards:
  - name: production-data-stays-private
    hosts: { role: db, env: prod }
    expect: deny
    match: { port: 5432 }
    except: { from: own-web }

  - name: staging-is-for-staff
    hosts: { env: staging }
    expect: deny
    match: { port: [80, 443] }
    except: { from: [staff, monitors] }

  - name: monitoring-gets-in
    expect: allow
    match: { port: 9100, from: monitors }
