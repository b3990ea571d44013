"""`stoker.blend`: several datasets mixed by weight."""
