"""Lines of text in and out: files, tokenizers and the loading of text models."""
