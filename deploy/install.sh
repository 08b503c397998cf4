#!/bin/sh
# Installs specserve for one image into the active Python environment. Run it in the repository root.
# usage: deploy/install.sh orchestrator|cpu|cuda
set -eu

# The dependencies that pyproject.toml lists above its line "# The model services."
light_dependencies() {
  sed -n '/^dependencies/,/# The model services/s/^ *"\(.*\)",$/\1/p' pyproject.toml
}

case "${1:-}" in
  orchestrator)
    light_dependencies | pip install --requirement /dev/stdin
    pip install --no-deps .
    ;;
  cpu)
    pip install --index-url "${TORCH_INDEX:-https://download.pytorch.org/whl/cpu}" 'torch==2.16.*'
    pip install .
    ;;
  cuda)
    pip install 'torch==2.16.*' .
    ;;
  *)
    echo "usage: $0 orchestrator|cpu|cuda" >&2
    exit 2
    ;;
esac
