"""Clique's inner loops: the CUDA sources and the extension `_host`. All of it is internal."""
