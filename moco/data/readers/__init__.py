"""From bytes to arrays and rows."""
