"""Between text and tokens: prompts, language tags, references and decoding."""
