"""Steps and pullbacks as graphs that Inductor compiles."""
