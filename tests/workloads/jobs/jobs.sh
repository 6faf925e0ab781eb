#!/bin/sh
# Starts short-lived processes without end, as cron jobs and health checks do.
while :; do
    find /usr/lib/python3.11 -name '*.py' | sort | gzip | sha256sum
    /usr/bin/python3.11 -c 'import json; print(json.dumps(list(range(1000))))'
    sleep 0.05
done >/dev/null 2>&1
