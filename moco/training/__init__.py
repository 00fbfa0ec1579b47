"""The one training loop. It knows no method and no kind of data by name."""
