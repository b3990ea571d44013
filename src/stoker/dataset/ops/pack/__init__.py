"""`Dataset.pack`: rows of tokens joined into rows of one length."""
