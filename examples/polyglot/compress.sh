#!/bin/sh
# Bytes come and go as the paths of files in $LEVADA_FILES. Needs jq.
set -eu
text=$(jq -r .text)
gzip -9 --no-name < "$text" > "$LEVADA_FILES/archive"
jq -n --arg archive "$LEVADA_FILES/archive" --argjson lines "$(wc -l < "$text")" '{$archive, $lines}'
