"""`moco ablate`: a recipe beside its controls."""
