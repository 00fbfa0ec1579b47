"""Text: sentences, pairs, relations and captions."""
