"""Readers say what is in a user's files. They decide nothing about splits."""
