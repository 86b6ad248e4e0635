"""Dispatch and combine for mixture-of-experts layers."""

from clique_client._ops.experts.exchange import Dispatched, ExpertExchange

__all__ = ["Dispatched", "ExpertExchange"]
