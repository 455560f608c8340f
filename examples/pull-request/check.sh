#!/bin/sh
# Usage: check.sh BASE [LABEL...]
# Run at the top of the rules' repository. Fails if the source is invalid on any host, or if a test
# or a guard fails. Otherwise prints, as Markdown, what merging would do to every host or, with
# labels, to the hosts that have each one.
set -eu
base=$1
shift

review() {
    # Exit code 3 says that there is a difference.
    fwagent diff "$base" HEAD --markdown "$@" || [ $? = 3 ]
}

fwagent check . >&2
[ $# -gt 0 ] || review
for label; do
    printf '\n## Hosts with %s\n\n' "$label"
    review --label "$label"
done
