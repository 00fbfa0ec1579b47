"""Settings: schema, parsing, recipes. Free of torch."""
