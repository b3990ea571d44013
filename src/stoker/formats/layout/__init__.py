"""Works out which of a folder's files are data, and their format, splits and classes."""
