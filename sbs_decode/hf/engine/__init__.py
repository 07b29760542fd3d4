"""What runs a transformers model and keeps its cache."""
