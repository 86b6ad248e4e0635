"""Clique's inner loops: CUDA sources in `cuda/`, and the extension `_host`. All of it is internal."""
