"""Between a draft's tokens and those of a target with another tokenizer, by way of their text."""
