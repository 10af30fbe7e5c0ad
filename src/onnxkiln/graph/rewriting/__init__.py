"""The matcher: rules propose replacements, and a driver decides whether they are safe."""
