"""Objectives: an encoder, a loss and perhaps a store, combined."""
