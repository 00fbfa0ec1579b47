"""Samples laid out to be looked at: beside their views, or beside their nearest neighbours."""
