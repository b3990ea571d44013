"""Features decode encoded columns into values. They never open files themselves."""
