#!/bin/sh
# The command of every job in these tests. Files in its directory tell it what to do.
item=${SENDOFF_INDEX:-0}
trap 'echo "$item" >"$SENDOFF_DIR/saved"; exit' TERM
saved=null
[ ! -e "$SENDOFF_DIR/saved" ] || saved=$(cat "$SENDOFF_DIR/saved")

echo "item $item starts"
# The parent is sendoff, so this line says which process and which build run the job.
echo "$PPID $(readlink "/proc/$PPID/exe")" >>"starts.$item"
[ ! -e "broken.$item" ] || exit 7
until [ -e gate ]; do sleep 0.2; done
echo "{\"item\": $item, \"saved\": $saved, \"word\": \"${WORD:-}\"}" >"$SENDOFF_RESULT"
