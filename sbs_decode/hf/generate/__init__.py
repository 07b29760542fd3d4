"""What borrows from transformers' `generate`, and what plugs into it."""
