"""Scores as people read them: intervals, tables and pages."""
