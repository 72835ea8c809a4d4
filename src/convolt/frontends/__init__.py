"""The ways in besides tracing. Each translates a foreign graph into ours, and picks no kernel."""
