"""Runs a program with the plugin, and gathers what its workers did."""
