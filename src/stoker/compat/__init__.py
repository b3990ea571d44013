"""Other tools' interfaces. Import the module that you need."""
