#!/bin/sh
# Installs this checkout into .venv, with the CUDA packages that suit the machine's driver.
set -eu
cd "$(dirname "$0")"
cuda=$(nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA (UMD )?Version: *([0-9]+).*/\2/p' | head -n 1)
# The compute capability of the oldest GPU that Clique can use, as in 70 for 7.0.
oldest=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
    awk -F. '$1 + 0 >= 7 { print $1 $2 }' | sort -n | head -n 1)
if [ "${cuda:-0}" -lt 12 ]; then
    extras=
    echo "No NVIDIA driver for CUDA 12 or later was found: installing for the host only."
elif [ -z "$oldest" ]; then
    extras=
    echo "No GPU of compute capability 7.0 or later was found: installing for the host only."
elif [ "$cuda" -ge 13 ] && [ "$oldest" -ge 75 ]; then  # CUDA 13 compiles for none older
    extras='[cuda13]'
else
    extras='[cuda12]'
fi
python3 -m venv .venv
.venv/bin/python -m pip install ".$extras"
