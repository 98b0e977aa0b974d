"""Consensus, the default method."""

from sfda.methods.consensus.method import METHOD as METHOD
