"""Turns stored results into the tables and the chart of the manual's performance pages."""
