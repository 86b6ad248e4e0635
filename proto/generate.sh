#!/bin/sh
# Regenerates the stubs. Needs grpcio-tools 1.62: stubs load only on a protobuf runtime at least as
# new as their generator, so they come from the oldest release that pyproject.toml allows.
set -eu
cd "$(dirname "$0")"
"${PYTHON:-python3}" -m grpc_tools.protoc -I. --python_out=. --pyi_out=. clique_proto/v1/*.proto
"${PYTHON:-python3}" -m grpc_tools.protoc -I. --grpc_python_out=. clique_proto/v1/clique.proto
