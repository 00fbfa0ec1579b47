"""Encoders: backbones, heads and grouped BatchNorm."""
