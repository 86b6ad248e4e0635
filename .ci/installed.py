"""One rank of a job that checks an installation. Its argument is the checkout."""

import sys
from pathlib import Path

import google.protobuf
import grpc
import numpy as np

import clique_client as clique
import clique_kernels

package = Path(clique_kernels.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed copy"
sources = list(Path(sys.argv[1], "kernels", "clique_kernels", "cuda").glob("*.cu*"))
missing = [source.name for source in sources if not (package / "cuda" / source.name).is_file()]
assert sources and not missing, f"kernel sources were not installed: {missing}"

with clique.init(timeout=60) as comm:
    for count in (3, 300_000):
        ramp = np.arange(count, dtype=np.float32)
        assert (comm.all_reduce(ramp + comm.rank) == 2 * ramp + 1).all()
    if comm.rank == 0:
        versions = (module.__version__ for module in (grpc, google.protobuf, np))
        print("all_reduce is exact with grpcio {}, protobuf {} and numpy {}".format(*versions))
