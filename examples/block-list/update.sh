#!/bin/sh
# Usage: update.sh URL FILE
# Run at the top of a checkout of the rules. Downloads a published list to FILE, and commits it if it
# has changed and the source is still valid. Otherwise the checkout stays as it was.
set -eu
url=$1 file=$2

trap 'git checkout --quiet HEAD -- "$file"' EXIT
curl --fail --silent --show-error --location --max-time 120 --max-filesize 64M --output "$file" "$url"
if [ ! -s "$file" ]; then
    echo "$url is empty" >&2
    exit 1
fi
git diff --quiet HEAD -- "$file" && exit
fwagent check .
git commit --quiet --message "Update $file" --message "From $url" -- "$file"
