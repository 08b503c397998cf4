#!/bin/sh
# Runs a command against SPECSERVE_ADDRESS, or if that is unset, against a small model started for it.
set -eu
if [ -z "${SPECSERVE_ADDRESS:-}" ]; then
  export SPECSERVE_ADDRESS=127.0.0.1:50070
  specserve up --target HuggingFaceTB/SmolLM2-135M-Instruct --port 50070 --http-port 8070 \
    --log-level warning &
  server=$!
  trap 'kill $server; wait $server' EXIT
  until curl --silent --fail --max-time 2 --output /dev/null http://127.0.0.1:8070/health; do
    kill -0 $server
    sleep 0.5
  done
fi
"$@"
