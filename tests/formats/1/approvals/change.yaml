items: ["5d78eb902c877b80"]
reason: CHG-1
expires: 2999-01-01T00:00:00Z
