#!/bin/sh
# The GPU tests, then the benchmarks. Needs only torch, torchvision and pytest, not cwbench installed.
set -eu
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}

# Without this, every test would be skipped and the run would look like a pass.
"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("There is no CUDA device.")'
status=0
"$python" -m pytest --confcutdir=tests/gpu tests/gpu || status=$?
"$python" -m benchmarks layer step inference --device cuda
"$python" -m benchmarks layer step inference --device cuda --channels-last --autocast
exit $status
