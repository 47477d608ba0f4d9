#!/usr/bin/env bash
# ./benchmark.sh --help lists the commands. PYTHON picks the interpreter.
root=$(cd "$(dirname "$0")" && pwd)
PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python3}" -m bench "$@"
