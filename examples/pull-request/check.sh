#!/bin/sh
# Usage: check.sh BASE LABEL...
# Run at the top of the rules' repository. Fails if the source is invalid or one of its tests fails.
# Otherwise prints, as Markdown, what merging would do to the hosts with each label.
set -eu
base=$1
shift

fwagent check . >&2
for label; do
    printf '\n## Hosts with %s\n\n' "$label"
    # Exit code 3 says that there is a difference.
    fwagent diff "$base" HEAD --label "$label" --markdown || [ $? = 3 ]
done
